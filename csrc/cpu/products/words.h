// The operands of the multiply instructions. A "word" is what fills one lane of a register: a
// float, a double, or 32 bits of narrow numbers (two bf16, two int16 or four int8) that are
// neighbours along the depth. One instruction multiplies two such words and adds up the products.
#pragma once

#include "cpu/shared/scratch.h"

// For loops with many callers: a copy in each would only lengthen the build.
#define PYPTO_SHARED __attribute__((noinline))

namespace pypto_ops::cpu {

struct BF16x2 {
  uint32_t bits;
};
struct I16x2 {
  uint32_t bits;
};
struct I8x4 {
  uint32_t bits;
};

template <class W>
constexpr bool kIsInteger = std::is_same_v<W, I16x2> || std::is_same_v<W, I8x4>;

// What products of words add up to.
template <class W>
using Sum = std::conditional_t<kIsInteger<W>, int32_t,
                               std::conditional_t<std::is_same_v<W, double>, double, float>>;

namespace {

// The numbers in a word. A register of any words is a Vec<W>, whose bits `load` and `store` keep.
template <class W>
constexpr int64_t kPerWord = std::is_floating_point_v<W> ? 1
                             : std::is_same_v<W, I8x4>   ? 4
                                                         : 2;

template <class W>
using Sums = std::conditional_t<kIsInteger<W>, I32, Vec<W>>;

template <class W>
constexpr int64_t words_in(int64_t size) {
  return divide_up(size, kPerWord<W>);
}

// The registers that `size` elements take.
template <class T>
constexpr int64_t vectors_in(int64_t size) {
  return divide_up(size, kLanes<T>);
}

template <class W>
PYPTO_INLINE Vec<W> broadcast(W word) {
  if constexpr (std::is_floating_point_v<W>) {
    return splat<W>(word);
  } else {
    return F32(U32{} + word.bits);
  }
}

// sums + a b in each lane. On x86, the bytes of an I8x4 `a` are unsigned.
template <class W>
PYPTO_INLINE Sums<W> add_products(Sums<W> sums, Vec<W> a, Vec<W> b) {
  return sums + a * b;
}

#if defined(__AVX512BF16__)
// Subnormal numbers count as zero.
template <>
PYPTO_INLINE F32 add_products<BF16x2>(F32 sums, F32 a, F32 b) {
  return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
}
#endif

template <>
PYPTO_INLINE I32 add_products<I16x2>(I32 sums, F32 a, F32 b) {
#if defined(__AVX512F__)
  return sums + I32(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return sums + I32(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__x86_64__)
  return sums + I32(_mm_madd_epi16(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
  // The numbers came from int8, so their products fit 16 bits.
  return I32(vpadalq_s16(int32x4_t(sums), int16x8_t(a) * int16x8_t(b)));
#else
  const auto low = [](F32 v) { return I32(U32(v) << 16) >> 16; };
  return sums + low(a) * low(b) + (I32(a) >> 16) * (I32(b) >> 16);
#endif
}

#if defined(PYPTO_INT8_DOTS)
template <>
PYPTO_INLINE I32 add_products<I8x4>(I32 sums, F32 a, F32 b) {
#if defined(__AVX512F__)
  return I32(_mm512_dpbusd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return I32(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
#else
  return I32(vdotq_s32(int32x4_t(sums), int8x16_t(a), int8x16_t(b)));
#endif
}
#endif

// A register or half of one, of which at most `count` bytes are read. The rest are zeros.
template <class Raw>
PYPTO_INLINE Raw read_bytes(const void* from, int64_t count) {
  Raw raw{};
  if (count >= int64_t{sizeof raw}) {
    std::memcpy(&raw, from, sizeof raw);
    return raw;
  }
#if defined(__AVX512F__)
  const uint64_t bytes = (uint64_t{1} << count) - 1;
  if constexpr (sizeof raw == 64) return Raw(_mm512_maskz_loadu_epi8(bytes, from));
  if constexpr (sizeof raw == 32) return Raw(_mm256_maskz_loadu_epi8(bytes, from));
#endif
  std::memcpy(&raw, from, count);
  return raw;
}

// The elements that make a register of words.
template <class W>
constexpr int64_t kPerRegister = kLanes<W> * kPerWord<W>;

#if defined(__x86_64__)
constexpr int kInt8Offset = 128;  // What makes weights unsigned.
#else
constexpr int kInt8Offset = 0;
#endif

// A register of words from `count` elements. Those past it are zeros. int8 elements are weights,
// which I8x4 holds with kInt8Offset added.
template <class W, class T>
PYPTO_INLINE Vec<W> load_words(const T* from, int64_t count) {
  if constexpr (std::is_floating_point_v<W>) {
    return load(from, count);
  } else if constexpr (std::is_same_v<W, BF16x2>) {
    static_assert(std::is_same_v<T, BF16>);
    return read_bytes<F32>(from, count * sizeof(T));
  } else if constexpr (std::is_same_v<W, I8x4>) {
    return F32(read_bytes<U32>(from, count) ^ kInt8Offset * 0x01010101u);
  } else {
    using Bytes = int8_t __attribute__((vector_size(kBytes / 2)));
    const Bytes bytes = read_bytes<Bytes>(from, count);
#if defined(__AVX512F__)
    return F32(_mm512_cvtepi8_epi16(__m256i(bytes)));
#elif defined(__AVX2__)
    return F32(_mm256_cvtepi8_epi16(__m128i(bytes)));
#else
    using Halves = int16_t __attribute__((vector_size(kBytes)));
    return F32(__builtin_convertvector(bytes, Halves));
#endif
  }
}

// Calls body(index, count) along `size` elements. count is the constant Step but for the tail.
template <int64_t Step, class Body>
PYPTO_INLINE void for_each_step(int64_t size, Body&& body) {
  int64_t index = 0;
  for (; index + Step <= size; index += Step) body(index, Step);
  if (index < size) body(index, size - index);
}

// Covers `count` items with calls of body<Size>(first), using the largest of Sizes that fits.
template <int... Sizes, class Body>
PYPTO_INLINE void for_each_tile(int64_t count, Body&& body) {
  int64_t first = 0;
  const auto cover = [&]<int Size>() __attribute__((always_inline)) {
    for (; first + Size <= count; first += Size) body.template operator()<Size>(first);
  };
  (cover.template operator()<Sizes>(), ...);
}

}  // namespace
}  // namespace pypto_ops::cpu
