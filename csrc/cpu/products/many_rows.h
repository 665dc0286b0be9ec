// The routine for many rows. The lanes run over the rows of x, so only x and the sums are ever
// transposed: the weights are used in the order in which they are stored.
#pragma once

#include "cpu/products/formats.h"
#include "cpu/products/packing.h"
#include "cpu/products/tiles.h"

namespace pypto_ops::cpu {
namespace {

// A block of weights is turned into words once for this many rows, or fewer if they are very deep.
constexpr int64_t kBlockRows = 512, kMostPackedBytes = 4 << 20;
constexpr int64_t kBlockFeatures = 96, kBlockWords = 256;
// From here on, prefetching gains little, and oneDNN is as fast as our tiles even without AMX.
constexpr int64_t kLibraryRows = 256;

// The size of the fewest equal blocks of at most `largest` that cover `size`.
constexpr int64_t block_size(int64_t size, int64_t largest, int64_t multiple) {
  return round_up(divide_up(size, divide_up(size, largest)), multiple);
}

// `operands` gives the arithmetic: its Word, read_x(to, row), read_weight(to, feature, depth) and
// finish(sums, rows, features).
template <class Operands>
class ManyRows {
  using W = typename Operands::Word;
  static constexpr int64_t L = kLanes<W>, kPanel = kTileVectors * L;

 public:
  ManyRows(const Product& product, const Operands& operands, int64_t rows)
      : product(product),
        operands(operands),
        words(words_in<W>(product.depth)),
        block_rows(block_size(rows, most_rows(words), kPanel)),
        // With few rows, the next block is due sooner, and must fit the cache beside this one.
        block_features(rows <= 128 ? kBlockFeatures / 2 : kBlockFeatures),
        staged(L, words),
        panels(block_rows / kPanel, round_up(words, L) * kPanel),
        weights(kBlockFeatures, std::min(words, kBlockWords)),
        by_feature(kBlockFeatures, block_rows),
        by_row(L, kBlockFeatures) {}

  void run(Range rows, Range features) const {
    for (int64_t m = rows.begin; m < rows.end; m += block_rows) {
      const Range block{m, std::min(rows.end, m + block_rows)};
      pack_x(block);
      for (int64_t n = features.begin; n < features.end; n += block_features) {
        const Range part{n, std::min(features.end, n + block_features)};
        add_up(block.size(), part, part.end < features.end ? part.end : features.begin);
        finish(block, part);
      }
    }
  }

 private:
  static int64_t most_rows(int64_t words) {
    const int64_t fitting = kMostPackedBytes / (kPanel * (words + 1) * sizeof(W));
    return std::clamp(fitting * kPanel, kPanel, kBlockRows);
  }

  // The words of kPanel rows from `row` on, a step of the depth after another.
  View<W> panel(int64_t row) const { return {panels[row / kPanel] + row % kPanel, kPanel}; }

  void pack_x(Range rows) const {
    for (int64_t row = 0; row < rows.size(); row += L) {
      const int64_t count = std::min(L, rows.size() - row);
      for (int64_t i = 0; i < count; ++i) operands.read_x(staged[i], rows.begin + row + i);
      pack_transposed(panel(row), staged.read_only(), count, words);
    }
  }

  // Meanwhile prefetches the block of weights that begins with feature `next`.
  void add_up(int64_t rows, Range features, int64_t next) const {
    const Weight& weight = product.weight;
    Ahead ahead =
        spread<W>(row_of(weight.rows, next), block_features * bytes_of(weight, product.depth),
                  features.size(), words, rows);
    for (int64_t k = 0; k == 0 || k < words; k += kBlockWords) {
      const Range depth{k * kPerWord<W>, std::min(product.depth, (k + kBlockWords) * kPerWord<W>)};
      for (int64_t i = 0; i < features.size(); ++i) {
        operands.read_weight(weights[i], features.begin + i, depth);
      }
      for (int64_t row = 0; row < rows; row += kPanel) {
        multiply_block(library_has_amx || product.rows >= kLibraryRows, by_feature.from(0, row),
                       k == 0 ? Write::assign : Write::add, plain<W>(weights),
                       panel(row).from(k).read_only(), features.size(), words_in<W>(depth.size()),
                       std::min(kPanel, rows - row), ahead);
      }
    }
  }

  void finish(Range rows, Range features) const {
    for (int64_t row = 0; row < rows.size(); row += L) {
      pack_transposed<Sum<W>>(by_row, by_feature.from(0, row).read_only(), features.size(), L);
      const int64_t first = rows.begin + row;
      operands.finish(by_row, {first, std::min(rows.end, first + L)}, features);
    }
  }

  const Product& product;
  const Operands& operands;
  const int64_t words, block_rows, block_features;
  const Scratch<W> staged, panels, weights;
  const Scratch<Sum<W>> by_feature, by_row;
};

}  // namespace
}  // namespace pypto_ops::cpu
