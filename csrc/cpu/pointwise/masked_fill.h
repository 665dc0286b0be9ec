#pragma once

#include "cpu/shared/types.h"

namespace pypto_ops::cpu {

// Both loops take contiguous runs, and `out` may be `in`. `value` and `threshold` point at one
// element each.

template <Isa>
void masked_fill(void* out, const void* in, const uint8_t* mask, int64_t size, const void* value,
                 int64_t element_size);

template <Isa>
void masked_fill_gt(void* out, const void* in, int64_t size, const void* threshold,
                    const void* value, DType dtype);

}  // namespace pypto_ops::cpu
