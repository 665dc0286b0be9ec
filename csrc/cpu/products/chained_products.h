// Two chained products with a function between them: sums += f(rows columns^T) columns. The rows
// are packed once, and the long matrix of columns is read a block at a time.
#pragma once

#include "cpu/products/floating.h"

namespace pypto_ops::cpu {
namespace {

template <class W>
class ChainedProducts {
  using A = Sum<W>;
  using Element = std::conditional_t<std::is_same_v<W, BF16x2>, BF16, W>;
  // A panel of the columns is packed in strips, and stays in the second-level cache. The other
  // operands are read a group of rows at a time, in memory order.
  static constexpr int64_t kStrip = kTileVectors * kLanes<W>, kGroup = 24, kAmxGroup = 128,
                           kPackedRows = 8;
  static constexpr int64_t kPanelWords = (512 << 10) / sizeof(W);

 public:
  static constexpr int64_t kColumns = 256;
  static constexpr int64_t kPanelDepth = kPanelWords / kColumns * kPerWord<W>;

  // `columns` has `count` rows of `depth` elements. There may be more sums than rows, or none.
  ChainedProducts(Rows columns, int64_t count, int64_t depth, int64_t most_rows, int64_t most_sums)
      : sums(most_sums, depth),
        columns(columns),
        depth(depth),
        scores(most_rows, std::min(count, kColumns)),
        rows(most_rows, words_in<W>(depth)),
        factors(most_sums, words_in<W>(std::min(count, kColumns))),
        panel(1, kPanelWords) {}

  // The rows have the dtype of the columns.
  void read_rows(Rows from, Range range) const {
    with_stored([&]<class T>(T) {
      for (int64_t i = 0; i < range.size(); ++i) {
        pack_row(rows[i], typed<const T>(from)[range.begin + i], depth);
      }
    });
  }

  // Calls body(row, scores) with each row's products with at most kColumns columns, while they are
  // in the cache. The rest of their last register is arbitrary.
  template <class Body>
  void score(int64_t row_count, Range block, const Body& body) const {
    for (int64_t k = 0; k == 0 || k < depth; k += kPanelDepth) {
      const int64_t size = std::min(kPanelDepth, depth - k), words = words_in<W>(size);
      for (int64_t j = 0; j < block.size(); j += kStrip) {
        with_stored([&]<class T>(T) {
          pack_transposed(strip(j, words), typed<const T>(columns).from(block.begin + j, k),
                          std::min(kStrip, block.size() - j), size);
        });
      }
      for (int64_t row = 0; row < row_count; row += group) {
        const int64_t height = std::min(group, row_count - row);
        const View<A> to = scores.from(depth <= kPanelDepth ? 0 : row);
        multiply(to, k == 0 ? Write::assign : Write::add, rows.from(row, k / kPerWord<W>), height,
                 words, block.size(), next_group(rows, row, words, block.size()));
        for (int64_t i = 0; k + size == depth && i < height; ++i) body(row + i, to[i]);
      }
    }
  }

  // Sets a register of a row's factors, which are the results of f. Those past the last column must
  // be zeros.
  PYPTO_INLINE void set_factors(int64_t row, int64_t column, Vec<A> values) const {
    store_natively(reinterpret_cast<Element*>(factors[row]) + column, values, kLanes<A>);
  }

  // sums += factors columns, or for `Write::assign`, the first such term.
  void accumulate(int64_t sum_count, Range block, Write write) const {
    const int64_t words = words_in<W>(block.size());
    for (int64_t k = 0; k < depth; k += kPanelDepth) {
      const int64_t width = std::min(kPanelDepth, depth - k);
      // A few rows at a time, so that they are read in the order of memory.
      for (int64_t i = 0; i < block.size(); i += kPackedRows) {
        for (int64_t j = 0; j < width; j += kStrip) {
          with_stored([&]<class T>(T) {
            pack_columns(strip(j, words).from(i / kPerWord<W>),
                         typed<const T>(columns).from(block.begin + i, k + j),
                         std::min(kPackedRows, block.size() - i), std::min(kStrip, width - j));
          });
        }
      }
      for (int64_t row = 0; row < sum_count; row += group) {
        multiply(sums.from(row, k), write, factors.from(row), std::min(group, sum_count - row),
                 words, width, next_group(sums, row, words, width));
      }
    }
  }

  const Scratch<A> sums;

 private:
  template <class Body>
  PYPTO_INLINE void with_stored(Body&& body) const {
    FloatingOperands<W>::with_stored(columns.dtype, body);
  }

  // The strip that begins at this column, in a panel that is `words` deep.
  View<W> strip(int64_t column, int64_t words) const {
    return {panel.data + column * round_up(words, kLanes<W>), kStrip};
  }

  // c = a panel, or c += a panel.
  void multiply(View<A> c, Write write, View<W> a, int64_t height, int64_t words, int64_t width,
                Ahead ahead) const {
    for (int64_t j = 0; j < width; j += kStrip) {
      multiply_block<W>(onednn_has_amx, c.from(0, j), write, plain(a), strip(j, words).read_only(),
                        height, words, std::min(kStrip, width - j), ahead);
    }
  }

  // Prefetches the group after the one at `row`, if a panel uses the whole of each row.
  template <class E>
  Ahead next_group(View<E> matrix, int64_t row, int64_t words, int64_t width) const {
    const int64_t bytes = depth <= kPanelDepth ? group * matrix.pitch * sizeof(E) : 0;
    return spread<W>(reinterpret_cast<const char*>(matrix[row + group]), bytes, group, words,
                     width);
  }

  const Rows columns;
  const int64_t depth, group = onednn_has_amx ? kAmxGroup : kGroup;
  const Scratch<A> scores;
  const Scratch<W> rows, factors, panel;
};

}  // namespace
}  // namespace pypto_ops::cpu
