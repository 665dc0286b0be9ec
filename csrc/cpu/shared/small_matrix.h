// Products and transposes of matrices in scratch memory, whose sizes are multiples of kTile.
#pragma once

#include "cpu/shared/strided_rows.h"
#include "cpu/shared/transpose.h"

namespace pypto_ops::cpu {
namespace {

constexpr int64_t kTile = 32;

template <class A>
struct Matrix {
  A* data;
  int64_t rows, columns, stride;

  A* operator[](int64_t row) const { return data + row * stride; }
  Matrix slice(int64_t first, int64_t count) const {
    return {(*this)[first], count, columns, stride};
  }
};

// A matrix that owns its memory, which starts as zeros.
template <class A>
struct OwnedMatrix : Matrix<A> {
  OwnedMatrix(int64_t rows, int64_t columns) : memory(rows, columns) {
    static_cast<Matrix<A>&>(*this) = {memory[0], rows, columns, memory.pitch};
  }
  Zeros<A> memory;
};

enum class Left { plain, transposed };

// out = keep * base + left @ right, where `base` may be `out` and is not read if `keep` is zero.
template <Left kLeft = Left::plain, class A>
void multiply_add(Matrix<A> out, Matrix<A> left, Matrix<A> right, A keep, Matrix<A> base) {
  constexpr int kRows = kIsa == Isa::avx512 ? 8 : 4, kVectors = 2;
  const int64_t row_step = kLeft == Left::plain ? left.stride : 1;
  const int64_t depth_step = kLeft == Left::plain ? 1 : left.stride;
  for (int64_t column = 0; column < out.columns; column += kVectors * kLanes<A>) {
    for (int64_t row = 0; row < out.rows; row += kRows) {
      Vec<A> totals[kRows][kVectors] = {};
      const A *a = left.data + row * row_step, *b = right.data + column;
      for (int64_t i = 0; i < right.rows; ++i, a += depth_step, b += right.stride) {
        const Vec<A> low = load(b), high = load(b + kLanes<A>);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          totals[r][0] += a[r * row_step] * low;
          totals[r][1] += a[r * row_step] * high;
        }
      }
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        for (int v = 0; v < kVectors; ++v) {
          const int64_t at = column + v * kLanes<A>;
          if (keep != 0) totals[r][v] += keep * load(base[row + r] + at);
          store(out[row + r] + at, totals[r][v]);
        }
      }
    }
  }
}

template <Left kLeft = Left::plain, class A>
void multiply_add(Matrix<A> out, Matrix<A> left, Matrix<A> right) {
  multiply_add<kLeft>(out, left, right, A{1}, out);
}

template <class A>
void multiply(Matrix<A> out, Matrix<A> left, Matrix<A> right) {
  multiply_add(out, left, right, A{0}, out);
}

template <class A>
void transpose(Matrix<A> out, Matrix<A> in) {
  constexpr int kSize = kLanes<A>;
  for (int64_t row = 0; row < in.rows; row += kSize) {
    for (int64_t column = 0; column < in.columns; column += kSize) {
      Vec<A> block[kSize];
      for (int i = 0; i < kSize; ++i) block[i] = load(in[row + i] + column);
      transpose<kSize, false>(block);
      for (int i = 0; i < kSize; ++i) store(out[column + i] + row, block[i]);
    }
  }
}

}  // namespace
}  // namespace pypto_ops::cpu
