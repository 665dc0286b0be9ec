#pragma once

#include "cpu/shared/types.h"

namespace pypto_ops::cpu {

// Both compute y + alpha * x over contiguous runs, and `out` may be `y`.

template <Isa>
void axpy_float(void* out, const void* y, const void* x, int64_t size, double alpha, DType dtype);

// Wrapping arithmetic is the same for signed and unsigned integers, so only the width matters.
template <Isa>
void axpy_integer(void* out, const void* y, const void* x, int64_t size, uint64_t alpha,
                  int64_t element_size);

// Zeroes the elements whose mask is false.
template <Isa>
void keep_masked(void* data, const uint8_t* mask, int64_t size, int64_t element_size);

}  // namespace pypto_ops::cpu
