// Products of a few rows with scattered bf16 rows, which are read once, in place. They need
// Extension::bf16_dots. The hardware cannot guess the next rows, so each function prefetches
// `ahead`, which must have `count` rows too.
#pragma once

#include "cpu/products/words.h"

namespace pypto_ops::cpu {

// Each source has a BF16 of its own, so the rows are passed as bits.
struct PickedBF16 : Picked<const uint16_t> {
  template <class T>
  PickedBF16(cpu::Picked<const T> rows)
      : Picked{{reinterpret_cast<const uint16_t*>(rows.all.data), rows.all.pitch}, rows.picks} {}
};

// c = a b^T, for `count` rows of b. The rows of a are whole registers, with zeros past the depth.
void dot_picked(View<float> c, View<const BF16x2> a, int64_t rows, PickedBF16 b, int64_t count,
                int64_t depth, PickedBF16 ahead);

// What `columns` must be a multiple of.
constexpr int64_t kPickedColumns = 32;

// c += a b, for `count` rows of b. If that is odd, the rows of a end with a zero.
void add_picked(View<float> c, View<const BF16x2> a, int64_t rows, PickedBF16 b, int64_t count,
                int64_t columns, PickedBF16 ahead);

}  // namespace pypto_ops::cpu
