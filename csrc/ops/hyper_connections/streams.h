// Shared by the ops whose last axis holds several residual streams.
#pragma once

#include "ops/shared/common.h"

namespace pypto_ops::streams {

// Checks that the last axis of the argument called `name` holds `count` streams. Returns their
// width.
int64_t checked_width(const Tensor& streams, const char* name, int64_t count);

}  // namespace pypto_ops::streams
