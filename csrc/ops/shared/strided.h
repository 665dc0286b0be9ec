#pragma once

#include "cpu/shared/strided.h"
#include "ops/shared/common.h"

namespace pypto_ops {

// Describes the floating argument called `name`, which has at most four axes, to an inner loop.
inline cpu::Strided strided(const Tensor& tensor, const char* name) {
  cpu::Strided result{.data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())),
                      .dtype = float_dtype(tensor, name)};
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    result.strides[axis] = tensor.stride(axis) * tensor.element_size();
  }
  return result;
}

}  // namespace pypto_ops
