// One register of floats or doubles, on the compiler's vector extensions: + - * /, comparisons,
// `mask ? a : b` and v[lane] all work, scalars broadcast, and a * b + c becomes an FMA.
// Only for sources in csrc/cpu. The unnamed namespace keeps each instruction set's copy apart.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu/shared/types.h"

#define PYPTO_INLINE inline __attribute__((always_inline))

namespace pypto_ops::cpu {
namespace {

constexpr Isa kIsa = Isa::PYPTO_ISA;
constexpr int kBytes = kIsa == Isa::avx512 ? 64 : kIsa == Isa::avx2 ? 32 : 16;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

struct BF16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};

// The type that arithmetic on a stored T is done in.
template <class T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls body(T{}) with the storage type of a floating dtype.
template <class Body>
PYPTO_INLINE void with_float(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::bf16:
      return body(BF16{});
    case DType::f16:
      return body(F16{});
    case DType::f64:
      return body(double{});
    default:
      return body(float{});
  }
}

using F32 = float __attribute__((vector_size(kBytes)));
using F64 = double __attribute__((vector_size(kBytes)));
using I32 = int32_t __attribute__((vector_size(kBytes)));
using U32 = uint32_t __attribute__((vector_size(kBytes)));
using U16 = uint16_t __attribute__((vector_size(kBytes / 2)));

// The register that values stored as T are widened into, and how many it holds.
template <class T>
using Vec = std::conditional_t<std::is_same_v<T, double>, F64, F32>;
template <class T>
constexpr int64_t kLanes = kBytes / sizeof(Acc<T>);

template <class V>
concept Register = std::is_same_v<V, F32> || std::is_same_v<V, F64>;
template <Register V>
using Lane = std::conditional_t<std::is_same_v<V, F64>, double, float>;

template <class T>
PYPTO_INLINE Vec<T> splat(Acc<T> value) {
  return value - Vec<T>{};
}

// ---- Conversions

PYPTO_INLINE U32 zero_extend(U16 v) {
#if defined(__AVX512F__)
  return U32(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(v)));
#elif defined(__AVX2__)
  return U32(_mm256_cvtepu16_epi32(__m128i(v)));
#else
  return __builtin_convertvector(v, U32);
#endif
}

// Every lane must be below 65536.
PYPTO_INLINE U16 truncate(U32 v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return U16(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)),
                              _mm256_extracti128_si256(__m256i(v), 1)));
#else
  return __builtin_convertvector(v, U16);
#endif
}

// Rounds to nearest even, and leaves the bf16 in the upper half of each lane.
PYPTO_INLINE U32 round_bf16(F32 v) {
  const U32 bits = U32(v);
  return v == v ? bits + 0x7fff + ((bits >> 16) & 1) : U32{} + 0x7fc00000;
}

PYPTO_INLINE F32 from_f16(U16 v) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(v));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(v));
#elif defined(__aarch64__)
  return F32(vcvt_f32_f16(float16x4_t(v)));
#else
  const U32 bits = zero_extend(v), size = bits & 0x7fff;
  const U32 normal = (size << 13) + (112 << 23);
  const U32 tiny = U32(__builtin_convertvector(I32(size), F32) * 0x1p-24f);
  const U32 wide = size < 0x400 ? tiny : size < 0x7c00 ? normal : normal | 0x7f800000;
  return F32(wide | (bits & 0x8000) << 16);
#endif
}

PYPTO_INLINE U16 to_f16(F32 v) {
#if defined(__AVX512F__)
  return U16(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
#elif defined(__AVX2__)
  return U16(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
#elif defined(__aarch64__)
  return U16(vcvt_f16_f32(float32x4_t(v)));
#else
  const U32 size = U32(v) & 0x7fffffff;
  const U32 normal = (size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  // A float near 0.5 has the spacing of fp16's subnormals, so the addition rounds for us.
  const U32 tiny = U32(F32(size) + 0.5f) - 0x3f000000;
  const U32 huge = size > 0x7f800000 ? U32{} + 0x7e00 : U32{} + 0x7c00;
  const U32 half = size < (113 << 23) ? tiny : size < (143 << 23) ? normal : huge;
  return truncate(half | (U32(v) >> 16 & 0x8000));
#endif
}

// The value that storing as T and loading again would give.
template <class T>
PYPTO_INLINE Vec<T> round_to(Vec<T> v) {
  if constexpr (std::is_same_v<T, BF16>) return F32(round_bf16(v) & 0xffff0000);
  if constexpr (std::is_same_v<T, F16>) return from_f16(to_f16(v));
  return v;
}

// ---- Memory. With a count, only that many elements are touched; other lanes load as zero.

template <class Raw, class T>
PYPTO_INLINE Raw read_raw(const T* from, int64_t count) {
  Raw raw{};
  if (count >= kLanes<T>) {
    std::memcpy(&raw, from, sizeof raw);
    return raw;
  }
#if defined(__AVX512F__)
  const uint64_t bytes = (uint64_t{1} << count * sizeof(T)) - 1;
  if constexpr (sizeof raw == 64) raw = Raw(_mm512_maskz_loadu_epi8(bytes, from));
  if constexpr (sizeof raw == 32) raw = Raw(_mm256_maskz_loadu_epi8(bytes, from));
#else
  std::memcpy(&raw, from, count * sizeof(T));
#endif
  return raw;
}

template <class Raw, class T>
PYPTO_INLINE void write_raw(T* to, Raw raw, int64_t count) {
  if (count >= kLanes<T>) {
    std::memcpy(to, &raw, sizeof raw);
    return;
  }
#if defined(__AVX512F__)
  const uint64_t bytes = (uint64_t{1} << count * sizeof(T)) - 1;
  if constexpr (sizeof raw == 64) _mm512_mask_storeu_epi8(to, bytes, __m512i(raw));
  if constexpr (sizeof raw == 32) _mm256_mask_storeu_epi8(to, bytes, __m256i(raw));
#else
  std::memcpy(to, &raw, count * sizeof(T));
#endif
}

template <class T>
PYPTO_INLINE Vec<T> load(const T* from, int64_t count = kLanes<T>) {
  if constexpr (std::is_same_v<T, BF16>) {
    return F32(zero_extend(read_raw<U16>(from, count)) << 16);
  } else if constexpr (std::is_same_v<T, F16>) {
    return from_f16(read_raw<U16>(from, count));
  } else {
    return read_raw<Vec<T>>(from, count);
  }
}

template <class T>
PYPTO_INLINE void store(T* to, Vec<T> v, int64_t count = kLanes<T>) {
  if constexpr (std::is_same_v<T, BF16>) {
    write_raw(to, truncate(round_bf16(v) >> 16), count);
  } else if constexpr (std::is_same_v<T, F16>) {
    write_raw(to, to_f16(v), count);
  } else {
    write_raw(to, v, count);
  }
}

// Calls body(index, count) along `size` elements. count is the constant kLanes<T> but for the tail.
template <class T, class Body>
PYPTO_INLINE void for_each_vec(int64_t size, Body&& body) {
  int64_t index = 0;
  for (; index + kLanes<T> <= size; index += kLanes<T>) body(index, kLanes<T>);
  if (index < size) body(index, size - index);
}

template <class T>
PYPTO_INLINE Acc<T> widen(T value) {
  if constexpr (std::is_floating_point_v<T>) return value;
  return load(&value, 1)[0];
}

// ---- Lanes

// A register whose lane i is lane pick(i) of a followed by b. pick is a constexpr lambda.
template <Register V, class Pick>
PYPTO_INLINE V shuffle(V a, V b, Pick) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Pick{}(I)...);
#else
    using Index = decltype(a < b);
    return __builtin_shuffle(a, b, Index{Pick{}(I)...});
#endif
  }(std::make_index_sequence<kLanes<Lane<V>>>{});
}

// The first `count` lanes of v, and `rest` in the others.
template <Register V>
PYPTO_INLINE V first_lanes(V v, int64_t count, Lane<V> rest = 0) {
  if (count >= kLanes<Lane<V>>) return v;
  V index;
  for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) index[lane] = lane;
  return index < Lane<V>(count) ? v : splat<Lane<V>>(rest);
}

template <int Step, Register V, class Combine>
PYPTO_INLINE Lane<V> fold(V v, Combine combine) {
  if constexpr (Step == 0) {
    return v[0];
  } else {
    return fold<Step / 2>(combine(v, shuffle(v, v, [](int i) { return i ^ Step; })), combine);
  }
}

// Gives b where either is NaN, as the x86 instructions do.
template <class V>
PYPTO_INLINE V max(V a, V b) {
  return a > b ? a : b;
}
template <class V>
PYPTO_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <Register V>
PYPTO_INLINE Lane<V> reduce_sum(V v) {
  return fold<kLanes<Lane<V>> / 2>(v, [](V a, V b) { return a + b; });
}
template <Register V>
PYPTO_INLINE Lane<V> reduce_max(V v) {
  return fold<kLanes<Lane<V>> / 2>(v, [](V a, V b) { return max(a, b); });
}

// ---- Functions

// Within an ulp or so, with subnormal results, infinities and NaN.
PYPTO_INLINE F32 exp(F32 x) {
  // Lanes that would underflow to zero are not computed: arithmetic that underflows is slow on x86.
  const I32 vanishes = x < -104.f;
  x = vanishes ? F32{} : min(splat<float>(89.f), x);
  constexpr float kRounder = 0x1.8p23f;
  const F32 shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const F32 r = (x - n * 0x1.62e4p-1f) - n * 1.42860682e-6f;  // ln 2, in two parts
  F32 p = splat<float>(1.f / 5040);
  for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    p = p * r + term;
  }
#if defined(__AVX512F__)
  p = _mm512_maskz_scalef_ps(0xffff, p, n);
#else
  const I32 power = I32(U32(shifted) - 0x4b400000), half = power >> 1;
  p = p * F32(U32(half + 127) << 23) * F32(U32(power - half + 127) << 23);
#endif
  return vanishes ? F32{} : p;
}

PYPTO_INLINE F64 exp(F64 x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = std::exp(x[lane]);
  return x;
}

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

PYPTO_INLINE F64 sigmoid(F64 x) {
  return 1 / (1 + exp(-x));
}

template <Register V>
PYPTO_INLINE V silu(V x) {
  return x * sigmoid(x);
}

}  // namespace
}  // namespace pypto_ops::cpu
