#pragma once

#include "ops/common.h"

namespace pypto_ops::moe {

// `experts` as a contiguous tensor, after checking that each is one of `count`.
Tensor checked_experts(const Tensor& experts, int64_t count);

// The shape of `tensor` with another last size.
at::DimVector with_last_size(const Tensor& tensor, int64_t size);

}  // namespace pypto_ops::moe
