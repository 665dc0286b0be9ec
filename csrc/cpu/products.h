// Register-tiled matrix products, for linear and attention. Only for sources in csrc/cpu.
#pragma once

#include <memory>

#include "cpu/transpose.h"

// For loops with many callers: a copy in each would only lengthen the build.
#define PYPTO_SHARED __attribute__((noinline))

namespace pypto_ops::cpu {
namespace {

// Contiguous rows, `pitch` elements apart.
template <class T>
struct Rows {
  T* data;
  int64_t pitch;

  T* operator[](int64_t row) const { return data + row * pitch; }
  Rows from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, pitch}; }
  Rows<const T> view() const { return {data, pitch}; }
};

// The registers that `size` elements take.
template <class T>
constexpr int64_t vectors_in(int64_t size) {
  return (size + kLanes<T> - 1) / kLanes<T>;
}

// Uninitialised rows of whole registers. The pitch is an odd number of them, which spreads a
// column over all of the cache's sets.
template <class A>
struct Scratch : Rows<A> {
  Scratch(int64_t rows, int64_t columns)
      : Rows<A>{nullptr, (vectors_in<A>(columns) | 1) * kLanes<A>} {
    memory.reset(new Vec<A>[rows * this->pitch / kLanes<A>]);
    this->data = reinterpret_cast<A*>(memory.get());
  }
  void clear(int64_t rows) const { std::fill_n(this->data, rows * this->pitch, A{}); }

  std::unique_ptr<Vec<A>[]> memory;
};

// Fills whole registers of `to`, with zeros past `size`.
template <class T>
PYPTO_SHARED void widen_row(Acc<T>* to, const T* from, int64_t size, Acc<T> factor = 1) {
  for_each_vec<T>(size, [=](int64_t i, int64_t n) {
    store(to + i, first_lanes(load(from + i, n) * factor, n));
  });
}

template <class T>
PYPTO_SHARED void narrow_row(T* to, const Acc<T>* from, int64_t size, Acc<T> factor = 1) {
  for_each_vec<T>(size, [=](int64_t i, int64_t n) { store(to + i, load(from + i) * factor, n); });
}

// Covers `count` items with calls of body<Size>(first), using the largest of Sizes that fits.
template <int... Sizes, class Body>
PYPTO_INLINE void for_each_tile(int64_t count, Body&& body) {
  int64_t first = 0;
  const auto cover = [&]<int Size>() __attribute__((always_inline)) {
    for (; first + Size <= count; first += Size) body.template operator()<Size>(first);
  };
  (cover.template operator()<Sizes>(), ...);
}

// ---- Dot products, for a few rows against a matrix that is read once, where it lies.

// How many rows of that matrix are read at a time.
constexpr int kStreams = 4;

template <int Count, class T>
PYPTO_SHARED void dot_tile(Rows<Acc<T>> out, Rows<const Acc<T>> x, const T* const* streams,
                           int64_t size, int64_t ahead) {
  Vec<T> sums[Count][kStreams] = {};
  const T* from[kStreams];
  std::copy_n(streams, kStreams, from);
  for_each_vec<T>(size, [&](int64_t i, int64_t n) __attribute__((always_inline)) {
    Vec<T> xs[Count];
#pragma GCC unroll 8
    for (int row = 0; row < Count; ++row) xs[row] = load(x[row] + i);
#pragma GCC unroll 8
    for (int s = 0; s < kStreams; ++s) {
      __builtin_prefetch(from[s] + i + ahead);
      const Vec<T> w = load(from[s] + i, n);
#pragma GCC unroll 8
      for (int row = 0; row < Count; ++row) sums[row][s] += xs[row] * w;
    }
  });
#pragma GCC unroll 8
  for (int row = 0; row < Count; ++row) {
#pragma GCC unroll 8
    for (int s = 0; s < kStreams; ++s) out[row][s] = reduce_sum(sums[row][s]);
  }
}

// out[r][s] = x[r] . w[s] for s < count <= kStreams, and repeats the last up to kStreams. x comes
// from widen_row. Each stream is prefetched `ahead` elements early.
template <class T>
PYPTO_INLINE void dot_rows(Rows<Acc<T>> out, Rows<const Acc<T>> x, int64_t rows, Rows<const T> w,
                           int64_t count, int64_t size, int64_t ahead) {
  const T* streams[kStreams];
  for (int s = 0; s < kStreams; ++s) streams[s] = w[std::min<int64_t>(s, count - 1)];
  const auto tile = [&]<int Count>(int64_t row) {
    dot_tile<Count>(out.from(row), x.from(row), streams, size, ahead);
  };
  if constexpr (kRegisters == 32) {
    for_each_tile<6, 4, 2, 1>(rows, tile);
  } else {
    for_each_tile<3, 2, 1>(rows, tile);
  }
}

// ---- Sums of scaled rows, for everything else.

// A matrix whose elements are read one at a time, so that it can be a transpose.
template <class A>
struct Factors {
  const A* data;
  int64_t row_step, depth_step;
};

template <class A>
Factors<A> plain(Rows<A> rows) {
  return {rows.data, rows.pitch, 1};
}
template <class A>
Factors<A> transposed(Rows<A> rows) {
  return {rows.data, 1, rows.pitch};
}

enum class Write { assign, add };

template <int Count, int Width, class T>
PYPTO_SHARED void multiply_tile(Rows<Acc<T>> c, Write write, Factors<Acc<T>> a, Rows<const T> b,
                                int64_t depth) {
  Vec<T> sums[Count][Width] = {};
  for (int64_t k = 0; k < depth; ++k) {
    Vec<T> bs[Width];
#pragma GCC unroll 8
    for (int v = 0; v < Width; ++v) bs[v] = load(b[k] + v * kLanes<T>);
#pragma GCC unroll 8
    for (int row = 0; row < Count; ++row) {
      const Acc<T> factor = a.data[row * a.row_step + k * a.depth_step];
#pragma GCC unroll 8
      for (int v = 0; v < Width; ++v) sums[row][v] += factor * bs[v];
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < Count; ++row) {
#pragma GCC unroll 8
    for (int v = 0; v < Width; ++v) {
      Acc<T>* const to = c[row] + v * kLanes<T>;
      store(to, write == Write::add ? load(to) + sums[row][v] : sums[row][v]);
    }
  }
}

// c = a b, or c += a b, for a of [rows, depth]. The rows of b and c are whole registers.
template <class T>
PYPTO_SHARED void multiply(Rows<Acc<T>> c, Write write, Factors<Acc<T>> a, Rows<const T> b,
                           int64_t rows, int64_t depth, int64_t columns) {
  for_each_tile<kRegisters / 8, 1>(vectors_in<T>(columns), [&]<int Width>(int64_t vector) {
    const int64_t column = vector * kLanes<T>;
    for_each_tile<6, 2, 1>(rows, [&]<int Count>(int64_t row) {
      const Factors<Acc<T>> part{a.data + row * a.row_step, a.row_step, a.depth_step};
      multiply_tile<Count, Width>(c.from(row, column), write, part, b.from(0, column), depth);
    });
  });
}

// to[column][row] = from[row][column], in whole squares of registers.
template <class T>
PYPTO_SHARED void widen_transposed(Rows<Acc<T>> to, Rows<const T> from, int64_t rows,
                                   int64_t columns) {
  constexpr int L = kLanes<T>;
  for (int64_t row = 0; row < rows; row += L) {
    for_each_vec<T>(columns, [&](int64_t column, int64_t n) __attribute__((always_inline)) {
      Vec<T> square[L];
#pragma GCC unroll 16
      for (int i = 0; i < L; ++i) square[i] = load(from[std::min(row + i, rows - 1)] + column, n);
      transpose<L, true>(square);
#pragma GCC unroll 16
      for (int i = 0; i < L; ++i) store(to[column + i] + row, square[i]);
    });
  }
}

}  // namespace
}  // namespace pypto_ops::cpu
