// The routine for a few rows, whose speed is that of reading the weights.
#pragma once

#include "cpu/products/dots.h"
#include "cpu/products/formats.h"
#include "cpu/products/routines.h"

namespace pypto_ops::cpu {
namespace {

// Results are finished after this many features of each stream.
constexpr int64_t kRun = 32;

// Up to here, dot products beat the many-row routine.
template <class W>
bool has_few_rows(const Product& product) {
  constexpr int64_t kCachedBytes = 256 << 10;  // x is read again for every few features.
  const int64_t bytes = product.rows * words_in<W>(product.depth) * sizeof(W);
  return product.rows <= 8 || (product.rows <= 32 && bytes <= kCachedBytes);
}

// A source makes the streams that read the weights, and every source has these members. This one is
// for weights that need no scales.
template <class W, class T>
struct PlainSource {
  // The prefetch distance in bytes. Zen 3, which has AVX2, reads fastest at the shorter distance,
  // and Zen 5 at the longer.
  static constexpr int64_t kAhead = kIsa == Isa::avx512 ? 1024 : 256;

  Rows weights;

  // Prefetches the scales, or whatever else these features have besides their weights.
  void fetch(Range) const {}
  // Announces the features that stream `s` is about to read.
  void start(int, Range) const {}
  // The stream for a feature, which is number `step` of those announced.
  Stream<W, T> stream(int, int64_t, int64_t feature) const {
    return {reinterpret_cast<const T*>(row_of(weights, feature))};
  }
};

// read_x(to, row) converts a row of x to the words that the source's streams want, with zeros up to
// a whole step. finish(sums, rows, features) takes each run of results.
//
// The features are cut into kStreams long stretches that advance together. Neighbouring rows would
// share pages, where the hardware prefetcher follows only one stream.
template <class Source, class ReadX, class Finish>
void few_rows(const Product& product, Range part, Range features, const Source& source,
              ReadX read_x, Finish finish) {
  using S = decltype(source.stream(0, 0, 0));
  using W = typename S::Word;
  const int64_t rows = part.size();
  const Scratch<W> x(rows, words_in<W>(round_up(product.depth, S::kStep)));
  for (int64_t row = 0; row < rows; ++row) read_x(x[row], part.begin + row);
  // With more than two rows there may be several passes, which fetch the next feature meanwhile.
  const int64_t stride = product.weight.rows.stride;
  const int64_t ahead = rows > 2 ? std::max(stride, Source::kAhead) : Source::kAhead;
  const Scratch<Sum<W>> sums(2 * rows, kRun * kStreams);
  const View<Sum<W>> in_order = sums.from(rows);
  const int64_t stretch = divide_up(features.size(), kStreams);
  for (int64_t first = features.begin; first < features.end; first += stretch) {
    source.fetch({first, first + std::min(kRun, stretch)});
  }
  for (int64_t byte = 0; byte < Source::kAhead; byte += kLineBytes) {
    for (int s = 0; s < kStreams; ++s)
      __builtin_prefetch(row_of(product.weight.rows, features.begin + s * stretch) + byte, 0, 2);
  }
  for (int64_t done = 0; done < stretch; done += kRun) {
    Range runs[kStreams];
    for (int s = 0; s < kStreams; ++s) {
      const int64_t first = features.begin + s * stretch + done;
      runs[s] = {first, std::min(features.end, first + std::min(kRun, stretch - done))};
      if (runs[s].size() > 0) source.start(s, runs[s]);
    }
    for (int64_t step = 0; step < runs[0].size(); ++step) {
      S streams[kStreams];
#pragma GCC unroll 4
      for (int s = 0; s < kStreams; ++s) {
        const int live = step < runs[s].size() ? s : 0;
        const int64_t feature = runs[live].begin + step;
        streams[s] = source.stream(live, step, feature);
        source.fetch({feature + kRun, feature + kRun + 1});
      }
      dot_rows(sums.from(0, step * kStreams), x.read_only(), rows, streams, product.depth, ahead);
    }
    for (int s = 0; s < kStreams && runs[s].size() > 0; ++s) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t i = 0; i < runs[s].size(); ++i) in_order[row][i] = sums[row][i * kStreams + s];
      }
      finish(in_order, part, runs[s]);
    }
  }
}

// The same, for an object that has both functions as members.
template <class Source, class Operands>
void few_rows(const Product& product, Range rows, Range features, const Source& source,
              const Operands& operands) {
  few_rows(
      product, rows, features, source, [&](auto* to, int64_t row) { operands.read_x(to, row); },
      [&](auto sums, Range part, Range run) { operands.finish(sums, part, run); });
}

// A `finish` for fp32 sums that need only the product's epilogue.
inline auto epilogue_of(const Product& product) {
  return [&](View<float> sums, Range rows, Range features) {
    finish_product<kIsa>(product, untyped(sums), rows, features);
  };
}

}  // namespace
}  // namespace pypto_ops::cpu
