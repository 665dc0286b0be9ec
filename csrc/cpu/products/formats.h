// Reads the formats of quantised weights.
#pragma once

#include <array>

#include "cpu/products/products.h"
#include "cpu/products/words.h"

namespace pypto_ops::cpu {
namespace {

constexpr int bits_of(Format format) {
  return format == Format::packed4 ? 4 : 8;
}

// The bytes that `count` elements of a row take.
inline int64_t bytes_of(const Weight& weight, int64_t count) {
  if (weight.format != Format::plain) return count * bits_of(weight.format) / 8;
  const DType dtype = weight.rows.dtype;
  return count * (dtype == DType::f64 ? 8 : dtype == DType::f32 ? 4 : 2);
}

inline const char* row_of(Rows rows, int64_t row) {
  return rows.data + row * rows.stride;
}

// `count` numbers of any floating dtype, as fp32. Fills whole registers.
[[maybe_unused]] PYPTO_SHARED void read_floats(float* to, const char* from, DType dtype,
                                               int64_t count) {
  with_float(dtype, [&]<class T>(T) {
    const T* const numbers = reinterpret_cast<const T*>(from);
    if constexpr (std::is_same_v<T, double>) {
      std::copy_n(numbers, count, to);
      std::fill(to + count, to + round_up(count, kLanes<float>), 0);
    } else {
      for_each_vec<T>(count, [&](int64_t i, int64_t n) { store(to + i, load(numbers + i, n)); });
    }
  });
}

// One number of any floating dtype.
template <class A>
PYPTO_INLINE A number_at(Rows numbers, int64_t row, int64_t column) {
  A number;
  with_float(numbers.dtype, [&]<class T>(T) __attribute__((always_inline)) {
    number = load(reinterpret_cast<const T*>(row_of(numbers, row)) + column, 1)[0];
  });
  return number;
}

// What the results of `load_fp8` must be multiplied by.
constexpr float kFp8Factor = 256;

// Two registers from at most `count` FP8 numbers. Shifted into an fp16, a code keeps its meaning
// but for the exponent's bias, even if it is subnormal. Only NaN needs a further bit.
PYPTO_INLINE std::array<F32, 2> load_fp8(const char* from, int64_t count) {
  using Halves = uint16_t __attribute__((vector_size(kBytes)));
  const Halves codes = Halves(load_words<I16x2>(reinterpret_cast<const int8_t*>(from), count)) << 7;
  const Halves halves = codes ^ ((codes + 0x80) & 0x4000);
#if __has_builtin(__builtin_shufflevector)
  const auto from_lane = [&]<int First, size_t... I>(std::index_sequence<I...>) {
    return from_f16(__builtin_shufflevector(halves, halves, (First + I)...));
  };
  constexpr auto kHalf = std::make_index_sequence<kLanes<float>>{};
  return {from_lane.operator()<0>(kHalf), from_lane.operator()<kLanes<float>>(kHalf)};
#else  // g++ 11
  U16 parts[2];
  std::memcpy(parts, &halves, sizeof parts);
  return {from_f16(parts[0]), from_f16(parts[1])};
#endif
}

// A code is q plus half of its range, so that it is never negative. This one stands for zero.
PYPTO_INLINE int zero_code(const Weight& weight, int64_t row, int64_t group) {
  const Rows& zeros = weight.zero_points;
  if (!zeros.data) return 1 << (bits_of(weight.format) - 1);
  if (weight.format == Format::int8) return static_cast<int8_t>(row_of(zeros, row)[group]) + 128;
  if (weight.format == Format::packed8) {
    return static_cast<uint8_t>(row_of(zeros, row / 4)[4 * group + row % 4]);
  }
  return row_of(zeros, row / 8)[4 * group + row % 8 / 2] >> row % 2 * 4 & 15;
}

// What turns a stored byte into codes, by an exclusive or.
constexpr uint8_t flip_of(Format format) {
  return format == Format::int8 ? 128 : 0;
}

// `count` stored fields from `index` on, one in each lane. For 4 bits, both are even.
template <int Bits>
PYPTO_INLINE I32 load_fields(const char* row, uint64_t index, int64_t count) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Bytes bytes{};
  if (count == kLanes<float>) {
    uint64_t halves[2] = {};
    std::memcpy(halves, row + index * Bits / 8, kLanes<float> * Bits / 8);
    using Halves = uint64_t __attribute__((vector_size(16)));
    bytes = Bytes(Halves{halves[0], halves[1]});
  } else {
    bytes = read_bytes<Bytes>(row + index * Bits / 8, count * Bits / 8);
  }
#if defined(__AVX512F__)
  if constexpr (Bits == 8) return I32(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(bytes)));
  const auto spread = _mm512_maskz_cvtepu8_epi64(0xff, __m128i(bytes));
  return I32(spread | spread << 28) & 15;
#elif defined(__AVX2__)
  if constexpr (Bits == 8) return I32(_mm256_cvtepu8_epi32(__m128i(bytes)));
  const auto spread = _mm256_cvtepu8_epi64(__m128i(bytes));
  return I32(spread | spread << 28) & 15;
#else
  const U32 word = U32{} + U32(bytes)[0];
  return I32(word >> U32{0, Bits, 2 * Bits, 3 * Bits} & ((1 << Bits) - 1));
#endif
}

// zero_code for `count` groups of weights that have zero points.
template <int Bits>
PYPTO_INLINE U32 zero_codes(const Weight& weight, int64_t row, int64_t group, int64_t count) {
  if (weight.format == Format::int8) {
    return U32(load_fields<8>(row_of(weight.zero_points, row), group, count) ^ 128);
  }
  constexpr int kFields = 32 / Bits;
  const U32 words =
      read_bytes<U32>(row_of(weight.zero_points, row / kFields) + 4 * group, 4 * count);
  return words >> row % kFields * Bits & ((1 << Bits) - 1);
}

// As `store`, but with the instruction that rounds to bf16 if there is one.
template <class T>
PYPTO_INLINE void store_natively(T* to, Vec<T> v, int64_t count) {
#if defined(__AVX512BF16__)
  if constexpr (std::is_same_v<T, BF16>) return write_raw(to, U16(_mm512_cvtneps_pbh(v)), count);
#endif
  store(to, v, count);
}

template <int Bits, class T>
PYPTO_INLINE void decode_group(T* to, const char* row, Range columns, int flip, int zero,
                               Acc<T> scale) {
  if constexpr (std::is_same_v<T, double>) {
    for (int64_t i = columns.begin; i < columns.end; ++i) {
      const int field = row[i * Bits / 8] >> i * Bits % 8 & ((1 << Bits) - 1);
      *to++ = ((field ^ flip) - zero) * scale;
    }
#if defined(__AVX512BF16__)
  } else if constexpr (Bits == 4 && std::is_same_v<T, BF16>) {
    // The group's 16 values stand twice in the table, so that an index's fifth bit may be anything.
    const I32 codes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const F32 values = __builtin_convertvector(codes - zero, F32) * scale;
    const auto table = __m512i(_mm512_cvtne2ps_pbh(values, values));
    for_each_step<32>(columns.size(), [&](int64_t i, int64_t n) __attribute__((always_inline)) {
      const I32 pairs = load_fields<8>(row, (columns.begin + i) / 2, n / 2);
      const __m512i found = _mm512_permutexvar_epi16(__m512i(pairs | pairs << 12), table);
      write_raw(reinterpret_cast<float*>(to + i), F32(found), n / 2);
    });
#endif
  } else {
    for_each_vec<T>(columns.size(), [&](int64_t i, int64_t n) __attribute__((always_inline)) {
      const I32 fields = load_fields<Bits>(row, columns.begin + i, n);
      const I32 codes = Bits == 8 ? fields ^ flip : fields;
      store_natively(to + i, __builtin_convertvector(codes - zero, F32) * scale, n);
    });
  }
}

template <class T>
PYPTO_INLINE void decode_fp8(T* to, const char* from, int64_t size, Acc<T> scale) {
  constexpr int64_t L = kLanes<float>;
  scale *= kFp8Factor;
  for_each_step<2 * L>(size, [&](int64_t i, int64_t n) __attribute__((always_inline)) {
    const auto values = load_fp8(from + i, n);
    if constexpr (std::is_same_v<T, double>) {
      for (int64_t k = 0; k < n; ++k) to[i + k] = values[k / L][k % L] * scale;
    } else {
      store_natively(to + i, values[0] * scale, std::min(n, L));
      if (n > L) store_natively(to + i + L, values[1] * scale, n - L);
    }
  });
}

// Writes the numbers that some columns of a quantised row stand for.
template <class T>
PYPTO_SHARED void decode_row(T* to, const Weight& given, int64_t row, Range columns) {
  const Weight weight = given;  // Stores cannot change a copy.
  const char* const stored = row_of(weight.rows, row);
  const int64_t block = weight.block_rows == 1 ? row : row / weight.block_rows;
  int64_t begin = columns.begin;
  for (int64_t group = begin / weight.group; begin < columns.end; ++group) {
    const Range part{begin, std::min(columns.end, (group + 1) * weight.group)};
    const int zero = zero_code(weight, row, group);
    const auto scale = number_at<Acc<T>>(weight.scales, block, group);
    if (weight.format == Format::fp8) {
      decode_fp8(to, stored + begin, part.size(), scale);
    } else if (weight.format == Format::packed4) {
      decode_group<4>(to, stored, part, 0, zero, scale);
    } else {
      decode_group<8>(to, stored, part, flip_of(weight.format), zero, scale);
    }
    to += part.size();
    begin = part.end;
  }
}

}  // namespace
}  // namespace pypto_ops::cpu
