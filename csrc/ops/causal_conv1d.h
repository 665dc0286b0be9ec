#pragma once

#include "ops/common.h"

namespace pypto_ops::causal_conv1d {

constexpr int64_t kMostTaps = 128;

}  // namespace pypto_ops::causal_conv1d
