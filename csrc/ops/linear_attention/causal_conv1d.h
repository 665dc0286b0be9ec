#pragma once

#include "ops/shared/common.h"

namespace pypto_ops::causal_conv1d {

constexpr int64_t kMostTaps = 128;

}  // namespace pypto_ops::causal_conv1d
