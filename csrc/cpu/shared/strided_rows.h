// Moves rows between strided tensors and scratch memory of A, which is float or double.
#pragma once

#include "cpu/shared/scratch.h"
#include "cpu/shared/strided.h"

namespace pypto_ops::cpu {
namespace {

// Strided rows pass through a buffer of this many elements, so that conversion is vectorised.
constexpr int64_t kStagedElements = 256;

template <class To, class From>
PYPTO_INLINE void convert(To* to, const From* from, int64_t size) {
  if constexpr (std::is_same_v<Acc<To>, Acc<From>>) {
    for_each_vec<To>(size, [&](int64_t i, int64_t n) { store(to + i, load(from + i, n), n); });
  } else {
    for (int64_t i = 0; i < size; ++i) store(to + i, splat<To>(widen(from[i])), 1);
  }
}

template <class A>
void read_row(A* to, Row row, int64_t size) {
  with_float(row.dtype, [&]<class T>(T) {
    const T* from = reinterpret_cast<const T*>(row.data);
    const int64_t step = row.stride / int64_t{sizeof(T)};
    if (step == 1) return convert(to, from, size);
    T staged[kStagedElements];
    for (int64_t begin = 0; begin < size; begin += kStagedElements) {
      const int64_t count = std::min(kStagedElements, size - begin);
      // A constant step becomes shuffles, and 4 is that of a convolution's weight and state.
      if (step == 4) {
#pragma omp simd
        for (int64_t i = 0; i < count; ++i) staged[i] = from[(begin + i) * 4];
      } else {
        for (int64_t i = 0; i < count; ++i) staged[i] = from[(begin + i) * step];
      }
      convert(to + begin, staged, count);
    }
  });
}

template <class A>
void write_row(Row row, const A* from, int64_t size) {
  with_float(row.dtype, [&]<class T>(T) {
    T* to = reinterpret_cast<T*>(row.data);
    const int64_t step = row.stride / int64_t{sizeof(T)};
    if (step == 1) return convert(to, from, size);
    T staged[kStagedElements];
    for (int64_t begin = 0; begin < size; begin += kStagedElements) {
      const int64_t count = std::min(kStagedElements, size - begin);
      convert(staged, from + begin, count);
      for (int64_t i = 0; i < count; ++i) to[(begin + i) * step] = staged[i];
    }
  });
}

// The processor's own prefetcher does not follow short rows that lie pages apart.
PYPTO_INLINE void prefetch_row(Row row, int64_t size) {
  if (row.stride <= 8) prefetch(row.data, size * row.stride);
}

// The functions below take scratch rows, and so may touch all of the last register.

template <class A>
PYPTO_INLINE void set_scaled(A* to, A factor, const A* from, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes<A>) store(to + i, factor * load(from + i));
}

template <class A>
PYPTO_INLINE void add_scaled(A* to, A factor, const A* from, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes<A>) {
    store(to + i, load(to + i) + factor * load(from + i));
  }
}

template <class A>
PYPTO_INLINE A dot(const A* a, const A* b, int64_t size) {
  Vec<A> total{};
  for_each_vec<A>(size, [&](int64_t i, int64_t n) { total += load(a + i, n) * load(b + i, n); });
  return reduce_sum(total);
}

}  // namespace
}  // namespace pypto_ops::cpu
