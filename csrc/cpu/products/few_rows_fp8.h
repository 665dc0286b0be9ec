// A few rows against FP8 weights, which are decoded in registers.
#pragma once

#include "cpu/products/few_rows.h"
#include "cpu/products/routines.h"

namespace pypto_ops::cpu {
namespace {

struct Fp8Stream {
  using Word = float;
  static constexpr int64_t L = kLanes<float>, kStep = 4 * L, kStepBytes = kStep;
  static constexpr int kMostRows = kRegisters == 32 ? 4 : 2;

  const char* data;
  const float* scales;  // One for each step.

  template <int Count>
  PYPTO_INLINE void add_to(F32 (&sums)[Count], View<const float> x, uint64_t index, int64_t count,
                           const Fp8Stream&) const {
    const auto first = load_fp8(data + index, count);
    const auto second = load_fp8(data + index + 2 * L, std::max<int64_t>(count - 2 * L, 0));
#pragma GCC unroll 4
    for (int row = 0; row < Count; ++row) {
      const float* const own = x[row] + index;
      const F32 unscaled = first[0] * load(own) + first[1] * load(own + L) +
                           second[0] * load(own + 2 * L) + second[1] * load(own + 3 * L);
      sums[row] += unscaled * scales[index / kStep];
    }
  }
};

// Keeps the scales of the block of rows that each stream is in.
class Fp8Source {
 public:
  static constexpr int64_t kAhead = 1536;

  Fp8Source(const Weight& weight, int64_t depth)
      : weight(weight), steps(divide_up(depth, Fp8Stream::kStep)), scales(kStreams, steps) {}

  void fetch(Range) const {}
  void start(int, Range) const {}

  Fp8Stream stream(int s, int64_t, int64_t feature) const {
    if (feature >= block_ends[s]) read_scales(s, feature / weight.block_rows);
    return {row_of(weight.rows, feature), scales[s]};
  }

 private:
  [[gnu::noinline]] void read_scales(int s, int64_t block) const {
    const int64_t each = divide_up(weight.group, Fp8Stream::kStep);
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

// Whether no step straddles two blocks, and there are too few rows to repay a decoded copy.
inline bool suits_few_rows_fp8(const Product& product) {
  const Weight& weight = product.weight;
  return weight.format == Format::fp8 && !weight.transposed && product.rows <= 8 &&
         (weight.group % Fp8Stream::kStep == 0 || weight.group >= product.depth);
}

inline void few_rows_fp8(const Product& product, Range rows, Range features) {
  const Zeros<float> x(rows.size(), round_up(product.depth, Fp8Stream::kStep));
  for (int64_t row = 0; row < rows.size(); ++row) {
    read_floats(x[row], row_of(product.x, rows.begin + row), product.x.dtype, product.depth);
  }
  few_rows(product, x.read_only(), rows.size(), features, Fp8Source(product.weight, product.depth),
           [&](View<float> sums, Range run) {
             finish_product<kIsa>(product, untyped(sums), rows, run);
           });
}

}  // namespace
}  // namespace pypto_ops::cpu
