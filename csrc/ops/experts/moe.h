#pragma once

#include "ops/shared/common.h"

namespace pypto_ops::moe {

// `experts` as a contiguous tensor, after checking that each is one of `count`.
Tensor checked_experts(const Tensor& experts, int64_t count);

}  // namespace pypto_ops::moe
