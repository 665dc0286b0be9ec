// A few rows against FP8 weights, which are decoded in registers.
#pragma once

#include "cpu/products/few_rows.h"

namespace pypto_ops::cpu {
namespace {

constexpr int64_t kFp8Step = 4 * kLanes<float>;

// A decoder holds one step of weights, divided by kFp8Factor. `times` multiplies them by a step of
// x that `read_x` has converted. fp8_lookup.cpp has another decoder.
struct Fp8ToFloats {
  using Word = float;
  static constexpr int64_t L = kLanes<float>;

  static void read_x(float* to, const Product& product, int64_t row) {
    read_floats(to, row_of(product.x, row), product.x.dtype, product.depth);
    std::fill(to + product.depth, to + round_up(product.depth, kFp8Step), 0);
  }

  PYPTO_INLINE Fp8ToFloats(const char* from, int64_t count)
      : first(load_fp8(from, count)),
        second(load_fp8(from + 2 * L, std::max<int64_t>(count - 2 * L, 0))) {}

  PYPTO_INLINE F32 times(const float* x) const {
    return first[0] * load(x) + first[1] * load(x + L) + second[0] * load(x + 2 * L) +
           second[1] * load(x + 3 * L);
  }

  std::array<F32, 2> first, second;
};

template <class Decoder>
struct Fp8Stream {
  using Word = typename Decoder::Word;
  static constexpr int64_t kStep = kFp8Step, kStepBytes = kStep;
  static constexpr int kMostRows = kRegisters == 32 ? 4 : 2;

  const char* data;
  const float* scales;  // One for each step.

  template <int Count>
  PYPTO_INLINE void add_to(F32 (&sums)[Count], View<const Word> x, uint64_t index, int64_t count,
                           const Fp8Stream&) const {
    const Decoder weights(data + index, count);
#pragma GCC unroll 4
    for (int row = 0; row < Count; ++row) {
      sums[row] += weights.times(x[row] + index / kPerWord<Word>) * scales[index / kStep];
    }
  }
};

// Keeps the scales of the block of rows that each stream is in.
template <class Decoder>
class Fp8Source {
 public:
  static constexpr int64_t kAhead = 1536;

  Fp8Source(const Weight& weight, int64_t depth)
      : weight(weight), steps(divide_up(depth, kFp8Step)), scales(kStreams, steps) {}

  void fetch(Range) const {}
  void start(int, Range) const {}

  Fp8Stream<Decoder> stream(int s, int64_t, int64_t feature) const {
    if (feature >= block_ends[s]) read_scales(s, feature / weight.block_rows);
    return {row_of(weight.rows, feature), scales[s]};
  }

 private:
  [[gnu::noinline]] void read_scales(int s, int64_t block) const {
    const int64_t each = divide_up(weight.group, kFp8Step);
    for (int64_t step = 0, group = 0; step < steps; step += each, ++group) {
      std::fill_n(scales[s] + step, std::min(each, steps - step),
                  kFp8Factor * number_at<float>(weight.scales, block, group));
    }
    block_ends[s] = (block + 1) * weight.block_rows;
  }

  const Weight weight;
  const int64_t steps;
  const Scratch<float> scales;
  mutable int64_t block_ends[kStreams] = {};
};

// Whether no step straddles two blocks, and there are too few rows for a decoded copy to pay off.
inline bool suits_few_rows_fp8(const Product& product) {
  const Weight& weight = product.weight;
  return weight.format == Format::fp8 && !weight.transposed && product.rows <= 8 &&
         (weight.group % kFp8Step == 0 || weight.group >= product.depth);
}

template <class Decoder>
void few_rows_fp8(const Product& product, Range rows, Range features) {
  few_rows(
      product, rows, features, Fp8Source<Decoder>(product.weight, product.depth),
      [&](auto* to, int64_t row) { Decoder::read_x(to, product, row); }, epilogue_of(product));
}

}  // namespace
}  // namespace pypto_ops::cpu
