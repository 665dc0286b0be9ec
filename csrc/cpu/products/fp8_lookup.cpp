// A few rows of bf16 against FP8 weights, which a table lookup turns into bf16. That takes under
// half the instructions of converting them to floats. Compiled only for AVX-512 BF16 with VBMI.
#include "cpu/products/few_rows_fp8.h"

namespace pypto_ops::cpu {
namespace {

// The bits of the bf16 that equals a positive FP8 code divided by kFp8Factor. That brings the codes
// near real weights, so that a sum overflows or underflows about where it would with those.
static_assert(kFp8Factor == 0x1p8f);
constexpr uint16_t bf16_of(int code) {
  if (code == 127) return 0x7fc0;  // NaN
  if (code >= 8) return (code << 4) + ((127 - 7 - 8) << 7);
  return __builtin_bit_cast(uint32_t, code * 0x1p-9f / kFp8Factor) >> 16;
}

// Byte number Byte of the bf16 for each code, whose sign is ignored.
template <int Byte>
PYPTO_INLINE __m512i look_up_byte(__m512i codes) {
  using Bytes = uint8_t __attribute__((vector_size(kBytes)));
  return [&]<size_t... I>(std::index_sequence<I...>) __attribute__((always_inline)) {
    constexpr Bytes kFirst{uint8_t(bf16_of(I) >> 8 * Byte)...};
    constexpr Bytes kSecond{uint8_t(bf16_of(kBytes + I) >> 8 * Byte)...};
    return _mm512_permutex2var_epi8(__m512i(kFirst), codes, __m512i(kSecond));
  }(std::make_index_sequence<kBytes>{});
}

struct Fp8ToBF16 {
  using Word = BF16x2;
  static constexpr int64_t L = kLanes<float>;

  // Interleaving the weights' bytes leaves their even runs of eight in one register and their odd
  // runs in another, so x is reordered to match.
  static void read_x(BF16x2* to, const Product& product, int64_t row) {
    const BF16* const x = typed<const BF16>(product.x)[row];
    for_each_step<kFp8Step>(product.depth, [&](int64_t i, int64_t n) {
      const F32 a = load_words<BF16x2>(x + i, n);
      const F32 b = load_words<BF16x2>(x + i + 2 * L, std::max<int64_t>(n - 2 * L, 0));
      store(to + i / 2, shuffle(a, b, [](int k) { return k / 4 * 8 + k % 4; }));
      store(to + i / 2 + L, shuffle(a, b, [](int k) { return k / 4 * 8 + k % 4 + 4; }));
    });
  }

  PYPTO_INLINE Fp8ToBF16(const char* from, int64_t count) {
    const __m512i codes = read_bytes<__m512i>(from, count);
    const __m512i low = look_up_byte<0>(codes);
    const __m512i high = look_up_byte<1>(codes) | (codes & _mm512_set1_epi8(INT8_MIN));
    even = F32(_mm512_unpacklo_epi8(low, high)), odd = F32(_mm512_unpackhi_epi8(low, high));
  }

  PYPTO_INLINE F32 times(const BF16x2* x) const {
    return add_products<BF16x2>(add_products<BF16x2>(F32{}, even, load(x)), odd, load(x + L));
  }

  F32 even, odd;
};

}  // namespace

void product_of_fp8_by_lookup(const Product& product, Range rows, Range features) {
  few_rows_fp8<Fp8ToBF16>(product, rows, features);
}

}  // namespace pypto_ops::cpu
