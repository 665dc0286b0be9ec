// Tensors of any floating dtype and strides, for loops that work on a widened copy of each row.
#pragma once

#include "cpu/shared/types.h"

namespace pypto_ops::cpu {

// Strides are in bytes.
struct Row {
  char* data;
  int64_t stride;
  DType dtype;
};

// At most four axes. `data` is null for an optional argument that was left out.
struct Strided {
  char* data = nullptr;
  int64_t strides[4] = {};
  DType dtype = DType::f32;

  // The elements along `axis`, from this index on.
  Row along(int axis, int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return {data + i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3], strides[axis],
            dtype};
  }
};

}  // namespace pypto_ops::cpu
