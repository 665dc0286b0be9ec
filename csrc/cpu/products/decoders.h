// How `few_rows_grouped` multiplies a register of quantised weights. A step of x is the elements
// that one such register multiplies.
//
// `store_step` takes a step of x as one register of floats for each field of the weights, and
// stores it as kParts registers of words. `multiply` finds each row's sums of that step, less the
// zero points, which come as `zero_words` made them.
#pragma once

#include "cpu/products/words.h"

namespace pypto_ops::cpu {
namespace {

// For a decoder that turns the weights into words, one `part` at a time.
template <class Decoder>
struct InParts {
  template <class W>
  static PYPTO_INLINE void store_step(W* to, const F32* by_field) {
    for (int part = 0; part < Decoder::kParts; ++part) {
      store(to + part * kLanes<W>, Decoder::x_part(by_field, part));
    }
  }

  template <int Count, class W>
  static PYPTO_INLINE void multiply(F32 (&sums)[Count], U32 codes, U32 zeros, View<const W> x) {
#pragma GCC unroll 8
    for (int part = 0; part < Decoder::kParts; ++part) {
      const F32 w = Decoder::part(codes, zeros, part);
#pragma GCC unroll 4
      for (int row = 0; row < Count; ++row) {
        sums[row] = add_products<W>(sums[row], w, load(x[row] + part * kLanes<W>));
      }
    }
  }
};

// In the lowest bits of this float's mantissa, an integer adds its own value.
constexpr uint32_t kTwoToThe23 = 0x4b000000;

template <int Bits>
struct ToFloats : InParts<ToFloats<Bits>> {
  using Word = float;
  static constexpr int kBits = Bits, kParts = 32 / Bits;
  static constexpr bool kReadsZeros = true;

  static PYPTO_INLINE U32 zero_words(U32 codes) { return codes | kTwoToThe23; }
  static PYPTO_INLINE F32 x_part(const F32* by_field, int part) { return by_field[part]; }
  static PYPTO_INLINE F32 part(U32 codes, U32 zeros, int part) {
    return F32((codes >> part * Bits & ((1 << Bits) - 1)) | kTwoToThe23) - F32(zeros);
  }
};

#if defined(__AVX512BF16__)
// Looks up both halves of each lane in a table of 32 bf16, by their lowest five bits.
template <bool HasZeroPoints>
struct NibblesToBF16 : InParts<NibblesToBF16<HasZeroPoints>> {
  using Word = BF16x2;
  static constexpr int kBits = 4, kParts = 4;
  static constexpr bool kReadsZeros = HasZeroPoints;

  static PYPTO_INLINE U32 zero_words(U32 codes) { return codes * 0x01010101; }
  static PYPTO_INLINE F32 x_part(const F32* by_field, int part) {
    return F32(U32(by_field[part]) >> 16 | U32(by_field[part + 4]));
  }
  static PYPTO_INLINE F32 part(U32 codes, U32 zeros, int part) {
    U32 index = codes >> 4 * part;
    if constexpr (HasZeroPoints) {
      const U32 bytes = codes >> part % 2 * 4 & 0x0f0f0f0f;
      index = U32(_mm512_sub_epi8(__m512i(bytes), __m512i(zeros))) >> part / 2 * 8;
    }
    return F32(_mm512_permutexvar_epi16(__m512i(index), table(std::make_index_sequence<32>{})));
  }

 private:
  template <size_t... I>
  static PYPTO_INLINE __m512i table(std::index_sequence<I...>) {
    using Halves = uint16_t __attribute__((vector_size(kBytes)));
    constexpr auto entry = [](int i) -> uint16_t {
      const float value = HasZeroPoints ? (i ^ 16) - 16 : i % 16 - 8;
      return __builtin_bit_cast(uint32_t, value) >> 16;
    };
    return __m512i(Halves{entry(I)...});
  }
};
#endif

}  // namespace
}  // namespace pypto_ops::cpu
