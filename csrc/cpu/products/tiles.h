// The product of two matrices of words in the cache. It is the microkernel of every many-row
// routine.
#pragma once

#include "cpu/products/words.h"
#include "cpu/shared/extensions.h"

namespace pypto_ops::cpu {

// A matrix whose words are read one at a time, so that it can be a transpose.
template <class W>
struct Factors {
  const W* data;
  int64_t row_step, depth_step;
};

template <class W>
Factors<W> plain(View<W> rows) {
  return {rows.data, rows.pitch, 1};
}
template <class W>
Factors<W> transposed(View<W> rows) {
  return {rows.data, 1, rows.pitch};
}

enum class Write { assign, add };

// Memory to prefetch while the arithmetic runs: each step of each tile moves on by `step` bytes.
struct Ahead {
  const char* next;
  int64_t step;
};

// c = a b, or c += a b, for a of [rows, depth] words. The rows of b and c are whole registers.
// This and the next let sources that are not compiled for Extension::bf16_dots use it.
void multiply_bf16(View<float> c, Write write, Factors<BF16x2> a, View<const BF16x2> b,
                   int64_t rows, int64_t depth, int64_t columns);

// Makes such an `a` from fp32 rows.
void round_to_bf16(View<BF16x2> to, View<const float> from, int64_t rows, int64_t depth);

namespace {

constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;

template <class W, int Count, int Width, class B>
PYPTO_SHARED void multiply_tile(View<Sum<W>> c, Write write, Factors<W> a, B b, int64_t depth,
                                Ahead& ahead) {
  Sums<W> sums[Count][Width] = {};
  const char* next = ahead.next;
  const int64_t step = ahead.step;
  for (int64_t k = 0; k < depth; ++k, next += step) {
    __builtin_prefetch(next, 0, 2);
    Vec<W> bs[Width];
#pragma GCC unroll 8
    for (int v = 0; v < Width; ++v) bs[v] = load(b[k] + v * kLanes<W>);
#pragma GCC unroll 8
    for (int row = 0; row < Count; ++row) {
      const Vec<W> factor = broadcast(a.data[row * a.row_step + k * a.depth_step]);
#pragma GCC unroll 8
      for (int v = 0; v < Width; ++v) sums[row][v] = add_products<W>(sums[row][v], factor, bs[v]);
    }
  }
  ahead.next = next;
#pragma GCC unroll 8
  for (int row = 0; row < Count; ++row) {
#pragma GCC unroll 8
    for (int v = 0; v < Width; ++v) {
      Sum<W>* const to = c[row] + v * kLanes<W>;
      const Sums<W> sum = sums[row][v];
      write_raw(to, write == Write::add ? read_raw<Sums<W>>(to, kLanes<W>) + sum : sum, kLanes<W>);
    }
  }
}

// As multiply_bf16, for any words. If they are floats, b may be of any type that `load` widens,
// and may be Picked.
template <class W, class B>
PYPTO_SHARED void multiply_tiles(View<Sum<W>> c, Write write, Factors<W> a, B b, int64_t rows,
                                 int64_t depth, int64_t columns, Ahead& ahead) {
  const auto strip = [&]<int Width>(int64_t vector) {
    const int64_t column = vector * kLanes<W>;
    for_each_tile<kTileRows, 4, 2, 1>(rows, [&]<int Count>(int64_t row) {
      const Factors<W> part{a.data + row * a.row_step, a.row_step, a.depth_step};
      multiply_tile<W, Count, Width>(c.from(row, column), write, part, b.from(0, column), depth,
                                     ahead);
    });
  };
  if constexpr (kTileVectors == 4) {
    for_each_tile<4, 3, 2, 1>(vectors_in<W>(columns), strip);
  } else {
    for_each_tile<2, 1>(vectors_in<W>(columns), strip);
  }
}

// As multiply_tiles, but on oneDNN's kernels if `on_onednn` and they take the shape. They prefetch
// nothing for us, and each new shape is compiled and kept.
template <class W>
PYPTO_INLINE void multiply_block(bool on_onednn, View<Sum<W>> c, Write write, Factors<W> a,
                                 View<const W> b, int64_t rows, int64_t depth, int64_t columns,
                                 Ahead& ahead) {
  if constexpr (kIsa == Isa::avx512 && (std::is_same_v<W, BF16x2> || std::is_same_v<W, I8x4>)) {
    if (on_onednn && a.depth_step == 1 && depth > 0 && depth % kLanes<W> == 0 &&
        multiply_on_onednn({.a = a.data,
                            .b = b.data,
                            .c = c.data,
                            .a_pitch = a.row_step,
                            .b_pitch = b.pitch,
                            .c_pitch = c.pitch,
                            .rows = rows,
                            .depth = depth,
                            .columns = round_up(columns, kLanes<W>),
                            .is_int8 = kIsInteger<W>,
                            .adds = write == Write::add})) {
      return;
    }
  }
  multiply_tiles(c, write, a, b, rows, depth, columns, ahead);
}

// Spreads the prefetching of `bytes` over a product of this size.
template <class W>
Ahead spread(const char* next, int64_t bytes, int64_t rows, int64_t depth, int64_t columns) {
  const int64_t tiles = divide_up(rows, kTileRows) * divide_up(columns, kTileVectors * kLanes<W>);
  return {next, std::min(kLineBytes, divide_up(bytes, std::max<int64_t>(1, tiles * depth)))};
}

// The same product for any source in csrc/cpu, with nothing to prefetch.
template <class W, class B>
PYPTO_INLINE void multiply_words(View<Sum<W>> c, Write write, Factors<W> a, B b, int64_t rows,
                                 int64_t depth, int64_t columns) {
  if constexpr (std::is_same_v<W, BF16x2>) {
    multiply_bf16(c, write, a, b, rows, depth, columns);
  } else {
    Ahead nothing{reinterpret_cast<const char*>(c.data), 0};
    multiply_tiles(c, write, a, b, rows, depth, columns, nothing);
  }
}

}  // namespace
}  // namespace pypto_ops::cpu
