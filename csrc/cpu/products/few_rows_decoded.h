// A few rows against quantised weights, of which a row at a time is decoded into the cache. That
// beats decoding in registers once several rows of x share the work.
#pragma once

#include "cpu/products/floating.h"

namespace pypto_ops::cpu {
namespace {

template <class W>
class DecodedSource {
  using Element = std::conditional_t<std::is_same_v<W, BF16x2>, BF16, W>;

 public:
  static constexpr int64_t kAhead = 0;

  explicit DecodedSource(const Product& product)
      : weight(product.weight), depth(product.depth), decoded(kStreams, depth) {}

  void fetch(Range) const {}
  void start(int, Range) const {}

  Stream<W, Element> stream(int s, int64_t, int64_t feature) const {
    prefetch(row_of(weight.rows, feature + 1), bytes_of(weight, depth));
    decode_row(decoded[s], weight, feature, {0, depth});
    return {decoded[s]};
  }

 private:
  const Weight weight;
  const int64_t depth;
  const Scratch<Element> decoded;
};

template <class W>
bool suits_few_rows_decoded(const Product& product) {
  const Weight& weight = product.weight;
  return weight.format != Format::plain && !weight.transposed && has_few_rows<W>(product) &&
         product.rows <= 28;
}

template <class W>
void few_rows_decoded(const Product& product, Range rows, Range features) {
  few_rows(product, rows, features, DecodedSource<W>(product), FloatingOperands<W>(product));
}

}  // namespace
}  // namespace pypto_ops::cpu
