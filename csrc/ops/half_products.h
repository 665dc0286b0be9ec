#pragma once

#include <c10/core/ScalarType.h>

namespace pypto_ops {

// Whether `dtype` is bf16 or fp16, and this processor has instructions that multiply it. ATen's
// matrix products then beat any that compute in fp32; without them they are emulated, and slow.
bool has_half_products(c10::ScalarType dtype);

}  // namespace pypto_ops
