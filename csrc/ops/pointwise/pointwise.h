// Keeps a pointwise op on its vector loop whatever the strides and broadcasts of its operands.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/shared/common.h"

namespace pypto_ops {

// Calls body(data, size), on several threads, on runs that are contiguous in every operand: data[0]
// is in `out`, the rest in `inputs`, which broadcast to it. An operand that is not contiguous
// passes through a buffer of a few KB, so nothing is expanded in memory. `out` may be an input.
// At most four inputs.
void for_each_run(const Tensor& out, c10::ArrayRef<Tensor> inputs,
                  c10::function_ref<void(char* const* data, int64_t size)> body);

// Whether two elements of the tensor might share an address.
bool may_overlap_itself(const Tensor& tensor);

// The bytes of one element.
struct alignas(16) Element {
  char bytes[16];
};

// The argument called `name` as an element of `dtype`. Refuses what would overflow, as ATen does.
Element to_element(const at::Scalar& scalar, const char* name, at::ScalarType dtype);

}  // namespace pypto_ops
