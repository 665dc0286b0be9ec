// A few rows against quantised weights, which are decoded in registers.
//
// A lane holds one 32-bit word of the weights, and so 4 or 8 fields of one group. Each field is
// taken from all lanes at once, so x is reordered to match. The scale multiplies the lane's sum.
#pragma once

#include "cpu/products/decoders.h"
#include "cpu/products/few_rows.h"
#include "cpu/shared/transpose.h"

namespace pypto_ops::cpu {
namespace {

// Lane i is table[index[i]]. Each index is below the number of lanes.
template <class T>
PYPTO_INLINE U32 look_up(const T* table, I32 index) {
#if defined(__AVX512F__)
  return U32(_mm512_maskz_permutexvar_epi32(0xffff, __m512i(index), __m512i(load(table))));
#elif defined(__AVX2__)
  return U32(_mm256_permutevar8x32_ps(load(table), __m256i(index)));
#elif defined(__aarch64__)
  return U32(vqtbl1q_u8(uint8x16_t(load(table)), uint8x16_t(index * 0x04040404 + 0x03020100)));
#else
  U32 found;
  for (int i = 0; i < kLanes<float>; ++i) found[i] = __builtin_bit_cast(uint32_t, table[index[i]]);
  return found;
#endif
}

template <class Decoder>
struct GroupedStream {
  using Word = typename Decoder::Word;
  static constexpr int kFields = 32 / Decoder::kBits;
  static constexpr int64_t kStep = kLanes<float> * kFields, kStepBytes = kBytes;
  static constexpr int kMostRows = kRegisters == 32 ? 4 : 2;

  const char* data;
  const float* scales;
  const uint32_t* zeros;
  const int32_t *firsts, *offsets;  // The first group of each step, and each word's after that.
  uint32_t flip;

  template <int Count>
  PYPTO_INLINE void add_to(F32 (&sums)[Count], View<const Word> x, uint64_t index, int64_t count,
                           const GroupedStream& common) const {
    const auto for_lanes = [&](const auto* table) __attribute__((always_inline)) {
      return look_up(table + common.firsts[index / kStep],
                     I32(load(common.offsets + index / kFields)));
    };
    U32 codes = read_bytes<U32>(data + index / (8 / Decoder::kBits), count * Decoder::kBits / 8);
    if constexpr (Decoder::kBits == 8) codes ^= common.flip;
#if defined(__x86_64__)
    asm("" : "+v"(codes));  // GCC would load it again for every part.
#endif
    const U32 zero = Decoder::kReadsZeros ? for_lanes(zeros) : U32{};
    F32 unscaled[Count] = {};
    Decoder::multiply(unscaled, codes, zero, x.from(0, index / kPerWord<Word>));
    const F32 scale = F32(for_lanes(scales));
#pragma GCC unroll 4
    for (int row = 0; row < Count; ++row) sums[row] += unscaled[row] * scale;
  }
};

// Keeps the scales and zero points of each stream's run of features, ready to be looked up.
template <class Decoder>
class GroupedSource {
  using S = GroupedStream<Decoder>;

 public:
  static constexpr int64_t kAhead = 2048;

  GroupedSource(const Weight& weight, int64_t depth)
      : weight(weight),
        count(depth / weight.group),
        scale_bytes(bytes_of({.rows = weight.scales}, count)),
        firsts(1, divide_up(depth, S::kStep)),
        offsets(1, round_up(depth, S::kStep) / S::kFields),
        scales(kStreams, kRun * count + kLanes<float>),
        zeros(kStreams, kRun * count + kLanes<float>) {
    const int64_t words = divide_up(weight.group, S::kFields);
    for (int64_t g = 0; g < count; ++g) std::fill_n(offsets[0] + g * words, words, g);
    std::fill(offsets[0] + count * words, offsets[1], count - 1);
    for (int64_t step = 0; step * S::kStep < depth; ++step) {
      int32_t* const own = offsets[0] + step * kLanes<float>;
      firsts[0][step] = *own;
      store(own, F32(I32(load(own)) - *own));
    }
    if (Decoder::kReadsZeros && !weight.zero_points.data) {
      std::fill_n(zeros[0], count, Decoder::zero_words(U32{} + zero_code(weight, 0, 0))[0]);
    }
  }

  void fetch(Range features) const {
    prefetch(row_of(weight.scales, features.begin), features.size() * scale_bytes);
  }

  void start(int s, Range features) const {
    const Rows& from = weight.scales;
    const bool is_dense = from.stride == scale_bytes;
    for (int64_t i = 0; i < (is_dense ? 1 : features.size()); ++i) {
      read_floats(scales[s] + i * count, row_of(from, features.begin + i), from.dtype,
                  is_dense ? features.size() * count : count);
    }
    for (int64_t i = 0; weight.zero_points.data && i < features.size(); ++i) {
      for_each_vec<float>(count, [&](int64_t g, int64_t n) {
        const U32 codes = zero_codes<Decoder::kBits>(weight, features.begin + i, g, n);
        store(zeros[s] + i * count + g, F32(Decoder::zero_words(codes)));
      });
    }
  }

  S stream(int s, int64_t step, int64_t feature) const {
    return {row_of(weight.rows, feature),
            scales[s] + step * count,
            weight.zero_points.data ? zeros[s] + step * count : zeros[0],
            firsts[0],
            offsets[0],
            flip_of(weight.format) * 0x01010101u};
  }

 private:
  const Weight weight;
  const int64_t count;        // Of the groups in a row.
  const int64_t scale_bytes;  // Of their scales.
  const Scratch<int32_t> firsts, offsets;
  const Scratch<float> scales;
  const Scratch<uint32_t> zeros;
};

// Whether the weights are integers, no word of them straddles two groups, and there are too few
// rows for a decoded copy of each block to pay off.
inline bool suits_few_rows_grouped(const Product& product) {
  const Weight& weight = product.weight;
  if (weight.format == Format::plain || weight.format == Format::fp8 || weight.transposed)
    return false;
  return product.rows <= 24 && (weight.group % 4 == 0 || weight.group == product.depth);
}

template <class Decoder>
void few_rows_grouped(const Product& product, Range rows, Range features) {
  using S = GroupedStream<Decoder>;
  using W = typename Decoder::Word;
  constexpr int L = kLanes<float>;
  const int64_t padded = round_up(product.depth, S::kStep);
  const Zeros<float> wide(1, padded);
  const auto read_x = [&](W* to, int64_t row) {
    read_floats(wide[0], row_of(product.x, row), product.x.dtype, product.depth);
    for (int64_t i = 0; i < padded; i += S::kStep) {
      F32 by_field[S::kFields];
      for (int v = 0; v < S::kFields; ++v) by_field[v] = load(wide[0] + i + v * L);
      transpose<S::kFields, true>(by_field);
      Decoder::store_step(to + words_in<W>(i), by_field);
    }
  };
  few_rows(product, rows, features, GroupedSource<Decoder>(product.weight, product.depth), read_x,
           epilogue_of(product));
}

}  // namespace
}  // namespace pypto_ops::cpu
