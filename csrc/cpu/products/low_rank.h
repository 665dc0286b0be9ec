// Transposes a LoRA adapter's B into the layout that a `LowRank` term takes.
#pragma once

#include "cpu/products/products.h"

namespace pypto_ops::cpu {

// `transpose_and_widen` writes whole squares of at most this many rows and columns.
constexpr int64_t kSquare = 16;

// to = from^T, in fp32, or in fp64 if `from` is.
template <Isa>
void transpose_and_widen(Extent extent, Rows from, Rows to);

}  // namespace pypto_ops::cpu
