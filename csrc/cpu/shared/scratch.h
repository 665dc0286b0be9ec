// Working memory for inner loops. Only for sources in csrc/cpu.
#pragma once

#include <memory>

#include "cpu/shared/thread_memory.h"
#include "cpu/shared/vec.h"
#include "cpu/shared/view.h"

namespace pypto_ops::cpu {
namespace {

constexpr int64_t kLineBytes = 64;

constexpr int64_t divide_up(int64_t size, int64_t step) {
  return (size + step - 1) / step;
}

constexpr int64_t round_up(int64_t size, int64_t multiple) {
  return divide_up(size, multiple) * multiple;
}

// Prefetches memory that will soon be read. Any address is harmless.
PYPTO_INLINE void prefetch(const void* from, int64_t bytes) {
  for (int64_t byte = 0; byte < bytes; byte += kLineBytes) {
    __builtin_prefetch(static_cast<const char*>(from) + byte, 0, 2);
  }
}

// Uninitialised rows of whole cache lines, and so of whole registers. The pitch is an odd number of
// lines, which spreads a column over all of the cache's sets.
template <class A>
class Scratch : public View<A> {
 public:
  Scratch(int64_t rows, int64_t columns)
      : View<A>{nullptr, (divide_up(columns, kLine) | 1) * kLine},
        bytes_((rows * this->pitch + kLine) * sizeof(A)),
        memory_(take_memory(bytes_)) {
    this->data = reinterpret_cast<A*>(round_up(reinterpret_cast<intptr_t>(memory_), kLineBytes));
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { give_back_memory(memory_, bytes_); }

  void clear(int64_t rows) const { std::fill_n(this->data, rows * this->pitch, A{}); }

 private:
  static constexpr int64_t kLine = kLineBytes / sizeof(A);
  const size_t bytes_;
  void* const memory_;
};

template <class A>
struct Zeros : Scratch<A> {
  Zeros(int64_t rows, int64_t columns) : Scratch<A>(rows, columns) { this->clear(rows); }
};

template <class T>
Rows untyped(View<T> view) {
  constexpr DType kDType = std::is_same_v<T, BF16>     ? DType::bf16
                           : std::is_same_v<T, F16>    ? DType::f16
                           : std::is_same_v<T, double> ? DType::f64
                                                       : DType::f32;
  return {reinterpret_cast<char*>(view.data), view.pitch * int64_t{sizeof(T)}, kDType};
}

}  // namespace
}  // namespace pypto_ops::cpu
