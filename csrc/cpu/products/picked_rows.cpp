// Compiled only for AVX-512 BF16.
#include "cpu/products/picked_rows.h"

#include "cpu/products/dots.h"

namespace pypto_ops::cpu {
namespace {

struct PickedStream : Stream<BF16x2, BF16> {
  static constexpr int kMostRows = 4;
};

using Halves = uint16_t __attribute__((vector_size(kBytes)));

// The words that pair half of one row's register with the same half of another's.
template <int Half>
PYPTO_INLINE F32 paired(Halves first, Halves second) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return F32(_mm512_permutex2var_epi16(
        __m512i(first), __m512i(Halves{uint16_t(I % 2 * 32 + Half * 16 + I / 2)...}),
        __m512i(second)));
  }(std::make_index_sequence<32>{});
}

// One strip of kPickedColumns. Each step fetches two lines from `lines`, unless that is null.
template <int Count>
PYPTO_INLINE void add_strip(View<float> c, View<const BF16x2> a, const uint16_t* const* b,
                            int64_t column, int64_t pairs, const uint16_t* const* lines) {
  F32 sums[Count][2] = {};
  for (int64_t k = 0; k < pairs; ++k) {
    if (lines) {
      __builtin_prefetch(lines[2 * k] + column, 0, 2);
      __builtin_prefetch(lines[2 * k + 1] + column, 0, 2);
    }
    const auto first = read_bytes<Halves>(b[2 * k] + column, kBytes);
    const auto second = read_bytes<Halves>(b[2 * k + 1] + column, kBytes);
    const F32 low = paired<0>(first, second), high = paired<1>(first, second);
#pragma GCC unroll 8
    for (int row = 0; row < Count; ++row) {
      const F32 factor = broadcast(a[row][k]);
      sums[row][0] = add_products<BF16x2>(sums[row][0], factor, low);
      sums[row][1] = add_products<BF16x2>(sums[row][1], factor, high);
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < Count; ++row) {
    for (int half = 0; half < 2; ++half) {
      float* const to = c[row] + column + half * kLanes<float>;
      store(to, load(to) + sums[row][half]);
    }
  }
}

}  // namespace

void dot_picked(View<float> c, View<const BF16x2> a, int64_t rows, PickedBF16 b, int64_t count,
                int64_t depth, PickedBF16 ahead) {
  for (int64_t j = 0; j < count; j += kStreams) {
    PickedStream streams[kStreams];
    for (int s = 0; s < kStreams; ++s) {
      streams[s].data = reinterpret_cast<const BF16*>(b[std::min(j + s, count - 1)]);
    }
    const int64_t distance =
        reinterpret_cast<intptr_t>(ahead[j]) - reinterpret_cast<intptr_t>(b[j]);
    dot_rows(c.from(0, j), a, rows, streams, depth, distance);
  }
}

void add_picked(View<float> c, View<const BF16x2> a, int64_t rows, PickedBF16 b, int64_t count,
                int64_t columns, PickedBF16 ahead) {
  constexpr int64_t kGroup = 32;  // These rows stay in the first-level cache for all the strips.
  for (int64_t j = 0; j < count; j += kGroup) {
    const uint16_t *sources[kGroup], *next[kGroup];
    const int64_t pairs = divide_up(std::min(kGroup, count - j), 2);
    for (int64_t k = 0; k < 2 * pairs; ++k) {
      const int64_t row = std::min(j + k, count - 1);
      sources[k] = b[row], next[k] = ahead[row];
    }
    for (int64_t column = 0; column < columns; column += kPickedColumns) {
      for_each_tile<8, 4, 2, 1>(rows, [&]<int Count>(int64_t row) {
        add_strip<Count>(c.from(row), a.from(row, j / 2), sources, column, pairs,
                         row == 0 ? next : nullptr);
      });
    }
  }
}

}  // namespace pypto_ops::cpu
