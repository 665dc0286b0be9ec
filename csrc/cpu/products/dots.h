// Dot products of a few rows with a matrix that is read once, in place.
#pragma once

#include "cpu/products/products.h"
#include "cpu/products/words.h"

namespace pypto_ops::cpu {
namespace {

// A stream reads one row of that matrix. Every kind of stream has these members: it reads kStep
// elements (kStepBytes) at a time, and multiplies them by at most kMostRows rows of x.
template <class W, class T>
struct Stream {
  using Word = W;
  static constexpr int64_t kStep = kPerRegister<W>, kStepBytes = kStep * sizeof(T);
  static constexpr int kMostRows = kRegisters == 32 ? 6 : 3;

  const T* data;

  // Adds the products of `count` elements from `index` on to each row's sums. What all streams
  // have in common is read from the last argument, so that it is worked out once.
  template <int Count>
  PYPTO_INLINE void add_to(Sums<W> (&sums)[Count], View<const W> x, uint64_t index, int64_t count,
                           const Stream&) const {
    const Vec<W> w = load_words<W>(data + index, count);
#pragma GCC unroll 8
    for (int row = 0; row < Count; ++row) {
      sums[row] = add_products<W>(sums[row], w, load(x[row] + index / kPerWord<W>));
    }
  }
};

// Adds neighbouring runs of Run lanes, first those of a and then those of b.
template <int Run, class W>
PYPTO_INLINE Sums<W> add_runs(Sums<W> a, Sums<W> b) {
  const auto first = [](int i) { return i / Run * 2 * Run + i % Run; };
  const auto second = [](int i) { return i / Run * 2 * Run + i % Run + Run; };
  return Sums<W>(shuffle(Vec<W>(a), Vec<W>(b), first)) +
         Sums<W>(shuffle(Vec<W>(a), Vec<W>(b), second));
}

// Stores the sums of the lanes of four registers, each added up in the same order.
template <class W>
PYPTO_INLINE void store_totals(Sum<W>* to, Sums<W> a, Sums<W> b, Sums<W> c, Sums<W> d) {
  constexpr int L = kLanes<W>;
  const Sums<W> ab = add_runs<L / 2, W>(a, b), cd = add_runs<L / 2, W>(c, d);
  if constexpr (L == 2) {
    write_raw(to, ab, L);
    write_raw(to + L, cd, L);
  } else {
    Sums<W> all = add_runs<L / 4, W>(ab, cd);
    if constexpr (L >= 16) all = add_runs<2, W>(all, all);
    if constexpr (L >= 8) all = add_runs<1, W>(all, all);
    std::memcpy(to, &all, kStreams * sizeof *to);
  }
}

template <int Count, class S, class W = typename S::Word>
PYPTO_SHARED void dot_tile(View<Sum<W>> out, View<const W> x, const S* given, int64_t depth,
                           int64_t ahead, int64_t pace) {
  Sums<W> sums[kStreams][Count] = {};
  const S streams[kStreams] = {given[0], given[1], given[2], given[3]};
  for_each_step<S::kStep>(depth, [&](int64_t i, int64_t n) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int s = 0; s < kStreams; ++s) {
      __builtin_prefetch(reinterpret_cast<const char*>(streams[s].data) + ahead);
      streams[s].add_to(sums[s], x, i, n, streams[0]);
    }
    ahead += pace;
  });
#pragma GCC unroll 8
  for (int row = 0; row < Count; ++row) {
    store_totals<W>(out[row], sums[0][row], sums[1][row], sums[2][row], sums[3][row]);
  }
}

// out[r][s] = x[r] . streams[s]. The rows of x are whole steps, with zeros past the depth. Each
// stream is prefetched from `ahead` bytes on. Several passes over it share that work, so that
// memory stays busy throughout.
template <class S, class W = typename S::Word>
PYPTO_INLINE void dot_rows(View<Sum<W>> out, View<const W> x, int64_t rows,
                           const S (&streams)[kStreams], int64_t depth, int64_t ahead) {
  const auto tile = [&]<int Count>(int64_t row) {
    const int64_t pace = Count == rows ? S::kStepBytes : divide_up(S::kStepBytes * Count, rows);
    const int64_t start = row == 0 ? 0 : row * divide_up(depth, S::kStep) * S::kStepBytes / rows;
    dot_tile<Count>(out.from(row), x.from(row), streams, depth, ahead + start, pace);
  };
  if constexpr (S::kMostRows > 4) {
    for_each_tile<S::kMostRows, 4, 2, 1>(rows, tile);
  } else {
    for_each_tile<S::kMostRows, 2, 1>(rows, tile);
  }
}

}  // namespace
}  // namespace pypto_ops::cpu
