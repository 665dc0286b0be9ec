// Two chained products with something between them: sums += f(rows columns^T) columns, for a block
// of rows that is packed once and a long matrix of columns that goes by a block at a time.
#pragma once

#include "cpu/products/many_rows.h"

namespace pypto_ops::cpu {
namespace {

template <class W>
class Sweep {
  using A = Sum<W>;
  using Element = std::conditional_t<std::is_same_v<W, BF16x2>, BF16, W>;
  // A strip of the columns stays in the second-level cache while all rows are multiplied by it.
  static constexpr int64_t kStrip = kTileVectors * kLanes<W>, kStripWords = 512;

 public:
  static constexpr int64_t kColumns = 512;

  // `columns` has `count` rows of `depth` elements. There may be more sums than rows, or none.
  Sweep(Rows columns, int64_t count, int64_t depth, int64_t most_rows, int64_t most_sums)
      : scores(most_rows, std::min(count, kColumns)),
        sums(most_sums, depth),
        columns(columns),
        count(count),
        depth(depth),
        rows(most_rows, words_in<W>(depth)),
        factors(most_sums, words_in<W>(std::min(count, kColumns))),
        room(1, kStripWords * kStrip) {}

  // The rows have the dtype of the columns.
  void read_rows(Rows from, Range range) const {
    with_stored([&]<class T>(T) {
      for (int64_t i = 0; i < range.size(); ++i) {
        pack_row(rows[i], typed<const T>(from)[range.begin + i], depth);
      }
    });
  }

  // Fills `scores` for at most kColumns columns. The rest of each last register is arbitrary.
  void score(int64_t row_count, Range block) const {
    for (int64_t first = block.begin; first < block.end; first += kStrip) {
      const int64_t width = std::min(kStrip, block.end - first);
      Ahead ahead = spread<W>(row_of(columns, first + width),
                              std::min(kStrip, count - first - width) * columns.stride, row_count,
                              words_in<W>(depth), width);
      for (int64_t k = 0; k == 0 || k < depth; k += kStripWords * kPerWord<W>) {
        const int64_t size = std::min(kStripWords * kPerWord<W>, depth - k);
        with_stored([&]<class T>(T) {
          pack_transposed(strip(), typed<const T>(columns).from(first, k), width, size);
        });
        multiply_block<W>(library_has_amx, scores.from(0, first - block.begin),
                          k == 0 ? Write::assign : Write::add,
                          plain<W>(rows.from(0, k / kPerWord<W>)), strip().read_only(), row_count,
                          words_in<W>(size), width, ahead);
      }
    }
  }

  // Sets a register of a row's factors. Those past the last column must be zeros.
  PYPTO_INLINE void set_factors(int64_t row, int64_t column, Vec<A> values) const {
    store_natively(reinterpret_cast<Element*>(factors[row]) + column, values, kLanes<A>);
  }

  // sums += factors columns, or for `Write::assign`, the first such term.
  void add_up(int64_t sum_count, Range block, Write write) const {
    for (int64_t k = 0; k < depth; k += kStrip) {
      const int64_t width = std::min(kStrip, depth - k);
      with_stored([&]<class T>(T) {
        pack_columns(strip(), typed<const T>(columns).from(block.begin, k), block.size(), width);
      });
      Ahead nothing{reinterpret_cast<const char*>(room.data), 0};
      multiply_block<W>(library_has_amx, sums.from(0, k), write, plain<W>(factors),
                        strip().read_only(), sum_count, words_in<W>(block.size()), width, nothing);
    }
  }

  const Scratch<A> scores, sums;

 private:
  template <class Body>
  PYPTO_INLINE void with_stored(Body&& body) const {
    if constexpr (std::is_same_v<W, float>) {
      if (columns.dtype == DType::bf16) return body(BF16{});
      if (columns.dtype == DType::f16) return body(F16{});
    }
    body(Element{});
  }

  View<W> strip() const { return {room.data, kStrip}; }

  const Rows columns;
  const int64_t count, depth;
  const Scratch<W> rows, factors, room;
};

}  // namespace
}  // namespace pypto_ops::cpu
