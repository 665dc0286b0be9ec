#pragma once

#include "cpu/linear_attention/gated_delta_rule.h"
#include "ops/shared/common.h"

namespace pypto_ops::gated_delta_rule {

constexpr int64_t kLargestHead = 1024;

}  // namespace pypto_ops::gated_delta_rule
