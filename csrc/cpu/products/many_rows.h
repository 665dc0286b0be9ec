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
// From here on, oneDNN is as fast as our tiles on weights that need a copy, even without AMX. With
// fewer rows or plain weights ours are mostly faster, since they prefetch the next weights.
constexpr int64_t kOnednnRows = 256;

// The size of the fewest equal blocks of at most `largest` that cover `size`.
constexpr int64_t block_size(int64_t size, int64_t largest, int64_t multiple) {
  return round_up(divide_up(size, divide_up(size, largest)), multiple);
}

// `operands` gives the arithmetic: its Word, read_x(to, row), read_weight(to, feature, depth) and
// finish(sums, rows, features). Its stored_words() are the weights, if they need no converting.
template <class Operands>
class ManyRows {
  using W = typename Operands::Word;
  static constexpr int64_t L = kLanes<W>, kPanel = kTileVectors * L;

 public:
  ManyRows(const Product& product, const Operands& operands, int64_t rows)
      : product(product),
        operands(operands),
        // AMX's tiles and smaller caches need the odd pitch of a copy.
        stored(kIsa == Isa::avx512 && !onednn_has_amx ? operands.stored_words() : View<const W>{}),
        words(words_in<W>(product.depth)),
        // Plain weights are usually read in place, which leaves cache for deeper blocks. The depth
        // is the same if they are copied, so that their layout changes no sum.
        block_words(kIsa == Isa::avx512 && product.weight.format == Format::plain ? 2 * kBlockWords
                                                                                  : kBlockWords),
        block_rows(block_size(rows, most_rows(words), kPanel)),
        // With few rows, the next block is due sooner, and must fit the cache beside this one.
        block_features(rows <= 128 ? kBlockFeatures / 2 : kBlockFeatures),
        staged(L, words),
        panels(block_rows / kPanel, round_up(words, L) * kPanel),
        weights(stored.data ? 0 : kBlockFeatures, std::min(words, block_words)),
        by_feature(kBlockFeatures, words > block_words ? block_rows : kPanel),
        by_row(L, kBlockFeatures) {}

  void run(Range rows, Range features) const {
    for (int64_t m = rows.begin; m < rows.end; m += block_rows) {
      const Range block{m, std::min(rows.end, m + block_rows)};
      pack_x(block);
      for (int64_t n = features.begin; n < features.end; n += block_features) {
        const Range part{n, std::min(features.end, n + block_features)};
        multiply(block, part, part.end < features.end ? part.end : features.begin);
      }
    }
  }

 private:
  static int64_t most_rows(int64_t words) {
    const int64_t fitting = kMostPackedBytes / (kPanel * (words + 1) * sizeof(W));
    return std::clamp(fitting * kPanel, kPanel, kBlockRows);
  }

  // The packed words of kPanel rows from `row` on, as [depth, kPanel].
  View<W> panel(int64_t row) const { return {panels[row / kPanel] + row % kPanel, kPanel}; }

  void pack_x(Range rows) const {
    for (int64_t row = 0; row < rows.size(); row += L) {
      const int64_t count = std::min(L, rows.size() - row);
      for (int64_t i = 0; i < count; ++i) operands.read_x(staged[i], rows.begin + row + i);
      pack_transposed(panel(row), staged.read_only(), count, words);
    }
  }

  // The words of these features from word `k` on, as far as a block is deep.
  Factors<W> weights_of(Range features, int64_t k) const {
    if (stored.data) return {stored[features.begin] + k, stored.pitch, 1};
    const Range depth{k * kPerWord<W>, std::min(product.depth, (k + block_words) * kPerWord<W>)};
    for (int64_t i = 0; i < features.size(); ++i) {
      operands.read_weight(weights[i], features.begin + i, depth);
    }
    return plain<W>(weights);
  }

  // Meanwhile prefetches the block of weights that begins with feature `next`.
  void multiply(Range rows, Range features, int64_t next) const {
    const Weight& weight = product.weight;
    const bool on_onednn = onednn_has_amx || (product.rows >= kOnednnRows && !stored.data);
    Ahead ahead =
        spread<W>(row_of(weight.rows, next), block_features * bytes_of(weight, product.depth),
                  features.size(), words, rows.size());
    for (int64_t k = 0; k == 0 || k < words; k += block_words) {
      const Factors<W> factors = weights_of(features, k);
      for (int64_t row = 0; row < rows.size(); row += kPanel) {
        const Range part{rows.begin + row, std::min(rows.end, rows.begin + row + kPanel)};
        const View<Sum<W>> sums = by_feature.from(0, words > block_words ? row : 0);
        multiply_block(on_onednn, sums, k == 0 ? Write::assign : Write::add, factors,
                       panel(row).from(k).read_only(), features.size(),
                       std::min(block_words, words - k), part.size(), ahead);
        // A panel's sums are still in the first-level cache.
        if (k + block_words >= words) finish(sums, part, features);
      }
    }
  }

  void finish(View<Sum<W>> sums, Range rows, Range features) const {
    for (int64_t row = 0; row < rows.size(); row += L) {
      pack_transposed<Sum<W>>(by_row, sums.from(0, row).read_only(), features.size(), L);
      const int64_t first = rows.begin + row;
      operands.finish(by_row, {first, std::min(rows.end, first + L)}, features);
    }
  }

  const Product& product;
  const Operands& operands;
  const View<const W> stored;
  const int64_t words, block_words, block_rows, block_features;
  const Scratch<W> staged, panels, weights;
  const Scratch<Sum<W>> by_feature, by_row;
};

}  // namespace
}  // namespace pypto_ops::cpu
