// The two products that all of mHC's loops come down to: dot products between a few long rows, and
// linear combinations of a few long rows.
#pragma once

#include "cpu/shared/strip.h"

namespace pypto_ops::cpu {
namespace {

// The registers that each output of a linear combination holds.
constexpr int kWidth = kRegisters / 8;

// Row `index` of a matrix of T that is `width` wide.
template <class T>
PYPTO_INLINE const T* row(const void* matrix, int64_t index, int64_t width) {
  return static_cast<const T*>(matrix) + index * width;
}
template <class T>
PYPTO_INLINE T* row(void* matrix, int64_t index, int64_t width) {
  return static_cast<T*>(matrix) + index * width;
}

// sums[r * stride + c] += a[r] * b[c], over `size` elements. Lanes are left for the caller to add.
template <int Rows, int Columns, class A, class B>
void add_dots(const A* const* a, const B* const* b, int64_t size, Vec<A>* sums, int64_t stride) {
  // Unrolled early, so that the tile is never given a place in memory.
  Vec<A> tile[Rows * Columns];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Columns; ++i) tile[i] = Vec<A>{};
  for_each_vec<A>(size, [&](int64_t k, int64_t count) __attribute__((always_inline)) {
    Vec<A> left[Rows];
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) left[r] = load(a[r] + k, count);
#pragma GCC unroll 4
    for (int c = 0; c < Columns; ++c) {
      const Vec<A> right = load(b[c] + k, count);
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) tile[r * Columns + c] += left[r] * right;
    }
  });
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Columns; ++i) sums[i / Columns * stride + i % Columns] += tile[i];
}

// Output row o = the sum over i of weights[i * input_step + o * output_step] * inputs[i].
template <class T>
struct Mix {
  const T* const* inputs;
  int64_t num_inputs;
  const Acc<T>* weights;
  int64_t input_step, output_step;
  T* out;
  int64_t num_outputs, out_stride;
  bool add = false;  // to what the outputs hold
};

template <int Outputs, int Width, class T>
PYPTO_INLINE void mix_tile(const Mix<T>& mix, int64_t first, int64_t column, int64_t count) {
  T* const out = mix.out + first * mix.out_stride + column;
  const Acc<T>* weights = mix.weights + first * mix.output_step;
  Strip<Width, T> sums[Outputs] = {}, in;
  for (int64_t i = 0; i < mix.num_inputs; ++i, weights += mix.input_step) {
    in.read(mix.inputs[i] + column, count);
    for (int o = 0; o < Outputs; ++o) {
      for (int v = 0; v < Width; ++v) sums[o].part[v] += weights[o * mix.output_step] * in.part[v];
    }
  }
#pragma GCC unroll 4
  for (int o = 0; o < Outputs; ++o) {
    if (std::is_floating_point_v<T> && mix.add) {
      in.read(out + o * mix.out_stride, count);
      for (int v = 0; v < Width; ++v) sums[o].part[v] += in.part[v];
    }
    sums[o].write(out + o * mix.out_stride, count);
  }
}

template <class T>
PYPTO_INLINE bool has_nan_weight(const Mix<T>& mix) {
  bool found = false;
  for (int64_t i = 0; i < mix.num_inputs; ++i) {
    for (int64_t o = 0; o < mix.num_outputs; ++o) {
      found |= std::isnan(mix.weights[i * mix.input_step + o * mix.output_step]);
    }
  }
  return found;
}

// A strip of the inputs stays in the L1 cache while every output takes its turn.
template <class T>
void mix_rows(const Mix<T> mix, int64_t size, int64_t column = 0) {
  // A NaN weight may have any payload, which `interleave_bf16` does not handle.
  const int64_t fast = Strip<kWidth, T>::kEvenOdd && has_nan_weight(mix) ? 0 : size;
  for (; column + kWidth * kLanes<T> <= fast; column += kWidth * kLanes<T>) {
    int64_t o = 0;
    for (; o + 4 <= mix.num_outputs; o += 4) mix_tile<4, kWidth>(mix, o, column, kLanes<T>);
    for (; o < mix.num_outputs; ++o) mix_tile<1, kWidth>(mix, o, column, kLanes<T>);
  }
  for (; column < size; column += kLanes<T>) {
    for (int64_t o = 0; o < mix.num_outputs; ++o) mix_tile<1, 1>(mix, o, column, size - column);
  }
}

// `mix_rows` with its counts known to the compiler, for the four streams that models have.
template <int Inputs, int Outputs, class T>
void mix_few_rows(const Mix<T> mix, int64_t size) {
  constexpr int64_t kStep = kWidth * kLanes<T>;
  if (mix.num_inputs != Inputs || mix.num_outputs != Outputs || has_nan_weight(mix)) {
    return mix_rows(mix, size);
  }
  const T* inputs[Inputs];
  Acc<T> weights[Inputs * Outputs];
  for (int i = 0; i < Inputs; ++i) {
    inputs[i] = mix.inputs[i];
    for (int o = 0; o < Outputs; ++o) {
      weights[i * Outputs + o] = mix.weights[i * mix.input_step + o * mix.output_step];
    }
  }
  const Mix<T> known{inputs, Inputs, weights, Outputs, 1, mix.out, Outputs, mix.out_stride};
  int64_t column = 0;
  for (; column + kStep <= size; column += kStep) {
    mix_tile<Outputs, kWidth>(known, 0, column, kLanes<T>);
  }
  mix_rows(mix, size, column);
}

// dots[i] = one . others[i]
template <class T>
void dot_rows(const T* one, const T* const* others, int64_t count, int64_t size, Acc<T>* dots) {
  constexpr int64_t kChunk = 1024;  // Summing in chunks keeps long rows accurate.
  for (int64_t first = 0; first < count; first += 4) {
    Vec<T> sums[4] = {};
    for (int64_t k = 0; k < size; k += kChunk) {
      const T *left = one + k, *right[4];
      for (int i = 0; i < 4; ++i) right[i] = others[std::min(first + i, count - 1)] + k;
      add_dots<1, 4>(&left, right, std::min(kChunk, size - k), sums, 0);
    }
    for (int64_t i = first; i < std::min(first + 4, count); ++i) dots[i] = reduce_sum(sums[i % 4]);
  }
}

// Points `rows` at `count` rows that lie `stride` apart.
template <class T>
PYPTO_INLINE void point_at(const T** rows, const T* first, int64_t count, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) rows[i] = first + i * stride;
}

}  // namespace
}  // namespace pypto_ops::cpu
