// Several registers of a row at once, which lets bf16 be widened and rounded without shuffles.
#pragma once

#include "cpu/shared/vec.h"

namespace pypto_ops::cpu {
namespace {

// Rounds to nearest even and interleaves, in half the steps of two `round_bf16`s. A NaN must have
// a lower half of zeros, as those that come from bf16 or from arithmetic do.
PYPTO_INLINE U32 interleave_bf16(F32 even, F32 odd) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // The same, in 9 instructions where the compiler takes 13.
  const __m256i one = _mm256_set1_epi16(1);
  const __m256i kept = _mm256_blend_epi16(__m256i(U32(even) >> 16), __m256i(odd), 0xaa);
  const __m256i dropped = _mm256_blend_epi16(__m256i(even), __m256i(U32(odd) << 16), 0xaa);
  const __m256i excess = _mm256_subs_epu16(dropped | (kept & one), _mm256_set1_epi16(INT16_MIN));
  return U32(_mm256_add_epi16(kept, _mm256_sign_epi16(one, excess)));
#else
  using Halves = uint16_t __attribute__((vector_size(kBytes)));
  const Halves kept = Halves(U32(even) >> 16 | (U32(odd) & 0xffff0000));
  const Halves dropped = Halves((U32(even) & 0xffff) | U32(odd) << 16);
  return U32((dropped | (kept & 1)) > 0x8000 ? kept + 1 : kept);
#endif
}

// Width registers of consecutive elements, or one register of `count`. Two registers of bf16 hold
// the even and the odd elements, which takes no shuffle; only `write` knows the order.
template <int Width, class T>
struct Strip {
  static constexpr bool kEvenOdd = std::is_same_v<T, BF16> && Width % 2 == 0;
  Vec<T> part[Width];

  PYPTO_INLINE void read(const T* from, int64_t count) {
    if constexpr (kEvenOdd) {
      for (int v = 0; v < Width; v += 2) {
        const U32 bits = read_raw<U32>(from + v * kLanes<T>, kLanes<T>);
        part[v] = F32(bits << 16);
        part[v + 1] = F32(bits & 0xffff0000);
      }
    } else {
      for (int v = 0; v < Width; ++v) part[v] = load(from + v * kLanes<T>, count);
    }
  }

  PYPTO_INLINE void write(T* to, int64_t count) const {
    if constexpr (kEvenOdd) {
      for (int v = 0; v < Width; v += 2) {
        write_raw(to + v * kLanes<T>, interleave_bf16(part[v], part[v + 1]), kLanes<T>);
      }
    } else {
      for (int v = 0; v < Width; ++v) store(to + v * kLanes<T>, part[v], count);
    }
  }
};

}  // namespace
}  // namespace pypto_ops::cpu
