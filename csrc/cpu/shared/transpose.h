// Only for sources in csrc/cpu.
#pragma once

#include "cpu/shared/vec.h"

namespace pypto_ops::cpu {
namespace {

// Rearranges Count registers of consecutive matrices, each of Count entries, so that register i has
// entry i of every matrix. Without ToCells it does the reverse. With Count = kLanes, that
// transposes a square. Each pass rotates the bits of an element's index by one.
template <int Count, bool ToCells, Register V>
PYPTO_INLINE void transpose(V* v) {
  constexpr int L = kLanes<Lane<V>>;
#pragma GCC unroll 6
  for (int pass = 1; pass < Count; pass *= 2) {
    V next[Count];
#pragma GCC unroll 8
    for (int i = 0; i < Count / 2; ++i) {
      if constexpr (ToCells) {
        next[i] = shuffle(v[2 * i], v[2 * i + 1], [](int k) { return 2 * k; });
        next[Count / 2 + i] = shuffle(v[2 * i], v[2 * i + 1], [](int k) { return 2 * k + 1; });
      } else {
        const V a = v[i], b = v[Count / 2 + i];
        next[2 * i] = shuffle(a, b, [](int k) { return k / 2 + k % 2 * L; });
        next[2 * i + 1] = shuffle(a, b, [](int k) { return (L + k) / 2 + k % 2 * L; });
      }
    }
    std::copy_n(next, Count, v);
  }
}

}  // namespace
}  // namespace pypto_ops::cpu
