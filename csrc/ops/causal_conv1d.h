#pragma once

#include "ops/common.h"

namespace pypto_ops::causal_conv1d {

constexpr int64_t kMostTaps = 128;

// The kernel of causal_conv1d_update.
Tensor update(const Tensor& x, Tensor& state, const Tensor& weight, const OptionalTensor& bias,
              bool silu);

}  // namespace pypto_ops::causal_conv1d
