// Multiplies bf16 x by 4-bit weights in 8-bit integer arithmetic, for x86 processors without the
// bf16 instructions. That takes half the instructions of decoding each weight to a float.
//
// The eight elements of x that multiply one 32-bit word of weights share a power of two. Each is
// then a whole number of three digits in base 128, unless it is over 8,192 times smaller than a
// neighbour. A step with such an element stays in floats, so x is never rounded.
#pragma once

#include "cpu/products/decoders.h"

#if defined(__AVX2__)
namespace pypto_ops::cpu {
namespace {

template <bool HasZeroPoints>
struct NibblesInFixedPoint {
  using Word = float;
  using Floats = ToFloats<4>;
  static constexpr int kBits = 4, kParts = 8;
  static constexpr bool kReadsZeros = HasZeroPoints;

  // Each digit has a register for the even fields and one for the odd. These two follow them.
  enum Part { kUnits = 6, kTotals };

  static PYPTO_INLINE U32 zero_words(U32 codes) { return codes; }

  static void store_step(float* to, const F32* by_field) {
    I32 peak = I32{} + (21 << 23);
    for (int f = 0; f < kParts; ++f) peak = max(peak, I32(by_field[f]) & 0x7f800000);
    const F32 units = F32(peak - (20 << 23)), inverses = F32((254 << 23) - I32(units));
    U32 digits[kUnits] = {};
    I32 totals{}, is_inexact{};
    for (int f = 0; f < kParts; ++f) {
      constexpr float kRounder = 0x1.8p23f;
      const F32 shifted = by_field[f] * inverses + kRounder;
      is_inexact |= by_field[f] - (shifted - kRounder) * units != 0;  // NaN and infinities too.
      const I32 whole = I32(shifted) - I32(splat<float>(kRounder)), above = (whole >> 7) + 1;
      // The lowest digit is from -128 to -1. So its byte is never zero, as a widened bf16's is.
      const I32 own[] = {whole | -128, above & 127, above >> 7};
      for (int d = 0; d < 3; ++d) digits[2 * d + f % 2] |= U32(own[d] & 255) << f / 2 * 8;
      totals += whole;
    }
    if (reduce_sum(as_floats(is_inexact)) != 0) return Floats::store_step(to, by_field);
    for (int p = 0; p < kUnits; ++p) store(to + p * kLanes<float>, F32(digits[p]));
    store(to + kUnits * kLanes<float>, units);
    store(to + kTotals * kLanes<float>, F32(HasZeroPoints ? totals : 8 * totals));
  }

  template <int Count>
  static PYPTO_INLINE void multiply(F32 (&sums)[Count], U32 codes, U32 zeros, View<const float> x) {
    const U32 even = codes & 0x0f0f0f0f, odd = codes >> 4 & 0x0f0f0f0f;
#pragma GCC unroll 4
    for (int row = 0; row < Count; ++row) {
      const auto part = [&](int p) { return load(x[row] + p * kLanes<float>); };
      if (uint8_t(__builtin_bit_cast(uint32_t, x[row][0])) != 0) [[likely]] {
        const I32 excess = HasZeroPoints ? I32(zeros) * I32(part(kTotals)) : I32(part(kTotals));
        I32 sum{};
#pragma GCC unroll 3
        for (int d = 0; d < 3; ++d) {
          const I16 pairs = add_pairs(even, part(2 * d)) + add_pairs(odd, part(2 * d + 1));
          sum = add_products<I16x2>(sum, F32(pairs), F32(I16{} + int16_t(1 << 7 * d)));
        }
        sums[row] = as_floats(sum - excess) * part(kUnits);
      } else {
        const U32 zero = Floats::zero_words(HasZeroPoints ? zeros : U32{} + 8);
#pragma GCC unroll 8
        for (int p = 0; p < kParts; ++p) sums[row] += Floats::part(codes, zero, p) * part(p);
      }
    }
  }

 private:
  using I16 = int16_t __attribute__((vector_size(kBytes)));

  static PYPTO_INLINE F32 as_floats(I32 v) { return __builtin_convertvector(v, F32); }

  // Multiplies unsigned bytes by signed ones, and adds neighbouring products.
  static PYPTO_INLINE I16 add_pairs(U32 a, F32 b) {
#if defined(__AVX512F__)
    return I16(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
#else
    return I16(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#endif
  }
};

}  // namespace
}  // namespace pypto_ops::cpu
#endif
