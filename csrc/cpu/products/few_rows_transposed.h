// A few rows against plain transposed weights, which are read once and never copied.
#pragma once

#include "cpu/products/floating.h"

namespace pypto_ops::cpu {
namespace {

inline bool suits_few_rows_transposed(const Product& product) {
  const Weight& weight = product.weight;
  return weight.format == Format::plain && weight.transposed && !product.x_transposed &&
         product.rows <= 8;
}

// Adds Depth rows of the weights, each times its element of x, and prefetches as many more.
template <int Count, int Depth, class T>
PYPTO_SHARED void add_rows(View<float> sums, View<const float> x, View<const T> weights,
                           int64_t features) {
  for_each_vec<float>(features, [&](int64_t i, int64_t n) __attribute__((always_inline)) {
    F32 totals[Count];
#pragma GCC unroll 4
    for (int row = 0; row < Count; ++row) totals[row] = load(sums[row] + i);
#pragma GCC unroll 8
    for (int k = 0; k < Depth; ++k) {
      __builtin_prefetch(weights[k + Depth] + i, 0, 2);
      const F32 w = load(weights[k] + i, n);
#pragma GCC unroll 4
      for (int row = 0; row < Count; ++row) totals[row] += w * x[row][k];
    }
#pragma GCC unroll 4
    for (int row = 0; row < Count; ++row) store(sums[row] + i, totals[row]);
  });
}

inline void few_rows_transposed(const Product& product, Range rows, Range features) {
  constexpr int64_t kWidest = 4096;  // So that the sums stay in the cache.
  const FloatingOperands<float> operands(product);
  const int64_t width = block_size(features.size(), kWidest, kFeatureStep);
  const Scratch<float> x(rows.size(), product.depth), sums(rows.size(), width);
  for (int64_t row = 0; row < rows.size(); ++row) operands.read_x(x[row], rows.begin + row);
  for (int64_t first = features.begin; first < features.end; first += width) {
    const Range part{first, std::min(features.end, first + width)};
    sums.clear(rows.size());
    operands.with_stored(product.weight.rows.dtype, [&]<class T>(T) {
      const View<const T> weights = typed<const T>(product.weight.rows).from(0, first);
      for_each_tile<4, 1>(product.depth, [&]<int Depth>(int64_t k) {
        for_each_tile<4, 2, 1>(rows.size(), [&]<int Count>(int64_t row) {
          add_rows<Count, Depth>(sums.from(row), x.from(row, k).read_only(), weights.from(k),
                                 part.size());
        });
      });
    });
    operands.finish(sums, rows, part);
  }
}

}  // namespace
}  // namespace pypto_ops::cpu
