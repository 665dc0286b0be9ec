// fp32 sigmoid and SiLU in half the steps of going through `exp`, for loops that they dominate.
#pragma once

#include "cpu/vec.h"

namespace pypto_ops::cpu {
namespace {

// exp(-x) = 2^n (even - odd) / (even + odd), a Padé form whose division merges with the sigmoid's.
// Within two ulps or so. Results below 2^-127.5 are zero.
PYPTO_INLINE F32 sigmoid(F32 x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // Against a constant, GCC would compare and blend.
  x = _mm256_max_ps(splat<float>(-89.f), _mm256_min_ps(splat<float>(40.f), x));
#else
  x = max(splat<float>(-89.f), min(splat<float>(40.f), x));
#endif
  // Leaves n in the lowest bits, with the bias of an exponent. At n = 128 that makes an infinity.
  constexpr float kRounder = 0x1.8p23f + 127;
  const F32 shifted = kRounder - x * 1.44269504f, n = shifted - kRounder;
  const F32 r = (x + n * 0x1.62e4p-1f) + n * 1.42860682e-6f;  // ln 2, in two parts
  const F32 square = r * r, even = 1 + square * 0.1f, odd = r * (0.5f + square * (1.f / 120));
  return (even + odd) / ((even + odd) + F32(U32(shifted) << 23) * (even - odd));
}

PYPTO_INLINE F32 silu(F32 x) {
  return x * sigmoid(x);
}

}  // namespace
}  // namespace pypto_ops::cpu
