#pragma once

#include "ops/shared/common.h"

namespace pypto_ops::linear {

// Checks the operands of the op. `bias` may be undefined.
void check(const Tensor& x, const Tensor& weight, const Tensor& bias);

// Whether the processor has matrix units that make ATen's product of so many rows the faster.
bool is_left_to_aten(const Tensor& x, int64_t rows);

Tensor forward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias);

}  // namespace pypto_ops::linear
