// Products of floating x, with words of float, double or BF16x2.
#pragma once

#include "cpu/products/few_rows.h"
#include "cpu/products/many_rows.h"
#include "cpu/products/routines.h"

namespace pypto_ops::cpu {
namespace {

template <class W>
class FloatingOperands {
  using Element = std::conditional_t<std::is_same_v<W, BF16x2>, BF16, W>;

 public:
  using Word = W;

  explicit FloatingOperands(const Product& product) : product(product) {}

  // Calls body(T{}) with the storage type of a dtype that these words can be made from.
  template <class Body>
  static PYPTO_INLINE void with_stored(DType dtype, Body&& body) {
    if constexpr (std::is_same_v<W, float>) {
      if (dtype == DType::bf16) return body(BF16{});
      if (dtype == DType::f16) return body(F16{});
    }
    body(Element{});
  }

  void read_x(W* to, int64_t row) const { read_x(to, row, {0, product.depth}); }
  void read_x(W* to, int64_t row, Range depth) const { read_row(to, product.x, row, depth); }

  void read_weight(W* to, int64_t feature, Range depth) const {
    const Weight& weight = product.weight;
    if (weight.format == Format::plain) return read_row(to, weight.rows, feature, depth);
    if (depth.size() % kPerWord<W>) to[depth.size() / kPerWord<W>] = {};
    decode_row(reinterpret_cast<Element*>(to), weight, feature, depth);
  }

  View<const W> stored_words() const {
    const Weight& weight = product.weight;
    const bool is_plain =
        weight.format == Format::plain && weight.rows.dtype == untyped(View<Element>{}).dtype;
    const bool is_aligned =
        (reinterpret_cast<intptr_t>(weight.rows.data) | weight.rows.stride) % sizeof(W) == 0;
    const bool are_words = is_plain && is_aligned && product.depth % kPerWord<W> == 0;
    return are_words ? typed<const W>(weight.rows) : View<const W>{};
  }

  // These two read operands that are stored transposed, as pack_columns does.

  void read_x_columns(View<W> to, Range depth, Range rows) const {
    read_columns(to, product.x, depth, rows);
  }

  void read_weight_columns(View<W> to, Range depth, Range features) const {
    const Weight& weight = product.weight;
    if (weight.format == Format::plain) return read_columns(to, weight.rows, depth, features);
    const Scratch<Element> decoded(kPerWord<W>, features.size());
    for (int64_t k = 0; k < depth.size(); k += kPerWord<W>) {
      const int64_t count = std::min(kPerWord<W>, depth.size() - k);
      for (int64_t i = 0; i < count; ++i) {
        decode_row(decoded[i], weight, depth.begin + k + i, features);
      }
      pack_columns(to.from(k / kPerWord<W>), decoded.read_only(), count, features.size());
    }
  }

  void finish(View<Sum<W>> sums, Range rows, Range features) const {
    const Epilogue& e = product.epilogue;
    if (e.scale != 1 || e.bias.data || e.residual.data || e.low_rank.rank ||
        product.out.dtype != product.x.dtype) {
      return finish_product<kIsa>(product, untyped(sums), rows, features);
    }
    // A shallow product, such as a weight's gradient over a few tokens, spends its time here.
    with_stored(product.out.dtype, [&]<class T>(T) {
      const View<T> out = typed<T>(product.out).from(rows.begin, features.begin);
      for (int64_t row = 0; row < rows.size(); ++row) {
        T* const to = out[row];
        const Sum<W>* const from = sums[row];
        for_each_vec<T>(features.size(), [=](int64_t i, int64_t n) __attribute__((always_inline)) {
          store_natively(to + i, load(from + i), n);
        });
      }
    });
  }

 private:
  static void read_row(W* to, Rows from, int64_t row, Range depth) {
    with_stored(from.dtype, [&]<class T>(T) {
      pack_row(to, typed<const T>(from)[row] + depth.begin, depth.size());
    });
  }

  static void read_columns(View<W> to, Rows from, Range depth, Range columns) {
    with_stored(from.dtype, [&]<class T>(T) {
      pack_columns(to, typed<const T>(from).from(depth.begin, columns.begin), depth.size(),
                   columns.size());
    });
  }

  const Product& product;
};

// The routine for transposed weights, as in gradients. The lanes run over the features. With few
// rows, blocks are wide and shallow, so that the weights are read in the order of memory.
template <class W>
void transposed_product(const Product& product, Range rows, Range features) {
  const FloatingOperands<W> operands(product);
  const bool is_few = product.rows <= 48, is_shallow = product.depth <= 64;
  const int64_t words = words_in<W>(product.depth);
  const int64_t block_words = std::min<int64_t>(words, is_few ? 64 : 128);
  const int64_t block_rows = block_size(rows.size(), is_shallow ? kTileRows : 768, kTileRows);
  const int64_t block_features =
      block_size(features.size(), is_few || is_shallow ? 2048 : 256, kTileVectors * kLanes<W>);
  const Scratch<W> weights(block_words, block_features);
  const Scratch<W> x = product.x_transposed ? Scratch<W>(block_words, block_rows)
                                            : Scratch<W>(block_rows, block_words);
  const Scratch<Sum<W>> sums(block_rows, block_features);
  for (int64_t n = features.begin; n < features.end; n += block_features) {
    const Range part{n, std::min(features.end, n + block_features)};
    for (int64_t m = rows.begin; m < rows.end; m += block_rows) {
      const Range block{m, std::min(rows.end, m + block_rows)};
      int64_t k = 0;
      do {
        const Range depth{k, std::min(product.depth, k + block_words * kPerWord<W>)};
        if (m == rows.begin || block_words < words) {
          operands.read_weight_columns(weights, depth, part);
        }
        if (product.x_transposed) {
          operands.read_x_columns(x, depth, block);
        } else {
          for (int64_t i = 0; i < block.size(); ++i) operands.read_x(x[i], m + i, depth);
        }
        const Weight& weight = product.weight;
        const bool streams = part.size() == product.features && depth.end < product.depth;
        Ahead ahead = spread<W>(row_of(weight.rows, streams ? depth.end : k),
                                streams ? depth.size() * bytes_of(weight, part.size()) : 0,
                                block.size(), block_words, part.size());
        multiply_block<W>(onednn_has_amx, sums, k == 0 ? Write::assign : Write::add,
                          product.x_transposed ? transposed<W>(x) : plain<W>(x),
                          weights.read_only(), block.size(), words_in<W>(depth.size()), part.size(),
                          ahead);
        k = depth.end;
      } while (k < product.depth);
      operands.finish(sums, block, part);
    }
  }
}

// Serves every format, but a few rows of quantised weights have faster ways.
template <class W>
void floating_product(const Product& product, Range rows, Range features) {
  const Weight& weight = product.weight;
  if (weight.transposed) return transposed_product<W>(product, rows, features);
  const FloatingOperands<W> operands(product);
  if (weight.format != Format::plain || !has_few_rows<W>(product)) {
    return ManyRows(product, operands, rows.size()).run(rows, features);
  }
  operands.with_stored(weight.rows.dtype, [&]<class T>(T) {
    few_rows(product, rows, features, PlainSource<W, T>{weight.rows}, operands);
  });
}

}  // namespace
}  // namespace pypto_ops::cpu
