// Copies of stored matrices as words. Each fills whole registers, with zeros past the depth.
#pragma once

#include "cpu/products/words.h"
#include "cpu/shared/transpose.h"

namespace pypto_ops::cpu {
namespace {

// One row, which runs along the depth.
template <class W, class T>
PYPTO_SHARED void pack_row(W* to, const T* from, int64_t depth) {
  for_each_step<kPerRegister<W>>(depth, [=](int64_t i, int64_t n) __attribute__((always_inline)) {
    store(to + i / kPerWord<W>, load_words<W>(from + i, n));
  });
}

// Rows that run along the depth become columns, in whole squares of registers.
template <class W, class T, template <class> class From>
PYPTO_SHARED void pack_transposed(View<W> to, From<const T> from, int64_t rows, int64_t depth) {
  constexpr int L = kLanes<W>;
  constexpr int64_t kStep = std::is_same_v<W, T> ? L : kPerRegister<W>;
  for (int64_t row = 0; row < rows; row += L) {
    const T* sources[L];
    for (int i = 0; i < L; ++i) sources[i] = from[std::min(row + i, rows - 1)];
    for_each_step<kStep>(depth, [&](int64_t k, int64_t n) __attribute__((always_inline)) {
      Vec<W> square[L];
#pragma GCC unroll 16
      for (int i = 0; i < L; ++i) {
        const T* const source = sources[i] + k;
        if constexpr (std::is_same_v<W, T>) {
          square[i] = load(source, n);
        } else {
          square[i] = load_words<W>(source, n);
        }
      }
      transpose<L, true>(square);
#pragma GCC unroll 16
      for (int i = 0; i < L; ++i) store(to[k / (kStep / L) + i] + row, square[i]);
    });
  }
}

// Each element as bf16, in the upper half of its lane.
template <class T>
PYPTO_INLINE U32 upper_bf16(const T* from, int64_t count) {
  const U32 bits = U32(load(from, count));
  if constexpr (std::is_same_v<T, BF16>) return bits;
  return round_bf16(F32(bits)) & 0xffff0000;
}

// A matrix with a row for each step of the depth. Rows that share a word are interleaved.
template <class W, class T, template <class> class From>
PYPTO_SHARED void pack_columns(View<W> to, From<const T> from, int64_t depth, int64_t columns) {
  for (int64_t k = 0; k < depth; k += kPerWord<W>) {
    W* const words = to[k / kPerWord<W>];
    const T *const first = from[k], *const second = k + 1 < depth ? from[k + 1] : nullptr;
    for_each_vec<W>(columns, [=](int64_t i, int64_t n) __attribute__((always_inline)) {
      if constexpr (std::is_floating_point_v<W>) {
        store(words + i, load(first + i, n));
      } else {
        const U32 upper = second ? upper_bf16(second + i, n) : U32{};
        store(words + i, F32(upper_bf16(first + i, n) >> 16 | upper));
      }
    });
  }
}

}  // namespace
}  // namespace pypto_ops::cpu
