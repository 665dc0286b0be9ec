// The scores of a few heads against a block of keys exist only in the first-level cache.
#include "cpu/attention/top_keys.h"

#include <bit>
#include <numeric>

#include "cpu/attention/scores.h"

namespace pypto_ops::cpu {
namespace {

template <class T, class W>
PYPTO_SHARED void score(const KeyScoresArgs& args) {
  using A = Acc<T>;
  const int64_t rows = args.queries * args.heads, words = words_in<W>(args.size);
  const Scratch<W> queries(rows, words), keys(round_up(words, kLanes<T>), kKeyBlock);
  const Scratch<A> by_head(kScoredRows, kKeyBlock);
  const Scratch<A> sums(args.queries, kKeyBlock);
  const A* const weights = static_cast<const A*>(args.weights);
  for (int64_t i = 0; i < rows; ++i) pack_row(queries[i], typed<const T>(args.query)[i], args.size);
  for (int64_t start = 0; start < args.keys; start += kKeyBlock) {
    const int64_t size = std::min(kKeyBlock, args.keys - start);
    pack_transposed(keys, typed<const T>(args.key).from(start), size, args.size);
    sums.clear(args.queries);
    for (int64_t row = 0; row < rows; row += kScoredRows) {
      const int64_t count = std::min(kScoredRows, rows - row);
      multiply_words(by_head, Write::assign, plain(queries.from(row)), keys.read_only(), count,
                     words, size);
      for (int64_t i = 0; i < count; ++i) {
        A *const sum = sums[(row + i) / args.heads], *const head = by_head[i];
        const A weight = weights ? weights[row + i] : 1;
        for (int64_t j = 0; j < size; j += kLanes<A>) {
          store(sum + j, load(sum + j) + weight * max(Vec<A>{}, load(head + j)));
        }
      }
    }
    for (int64_t i = 0; i < args.queries; ++i) {
      std::copy_n(sums[i], size, typed<A>(args.scores)[i] + start);
    }
  }
}

// Turns the scores into integer ranks, and bisects for the lowest rank that is chosen. No pass
// branches.
template <class A, class Rank>
PYPTO_SHARED void choose(char* memory, int64_t size, int64_t count, int32_t first, int32_t* to) {
  using Alias [[gnu::may_alias]] = Rank;
  constexpr Rank kMost = std::numeric_limits<Rank>::max(), kSign = ~kMost;
  constexpr Rank kInfinity = std::bit_cast<Rank>(std::numeric_limits<A>::infinity());
  Alias* const ranks = reinterpret_cast<Alias*>(memory);
#pragma omp simd
  for (int64_t j = 0; j < size; ++j) {
    const Rank magnitude = ranks[j] & kMost;
    ranks[j] = magnitude > kInfinity ? kMost : ranks[j] < 0 ? -magnitude : magnitude;
  }
  const auto above = [&](Rank bound) {
    Rank found = 0;
#pragma omp simd reduction(+ : found)
    for (int64_t j = 0; j < size; ++j) found += ranks[j] > bound;
    return found;
  };
  // More than `count` ranks are above `low`, and at most that many above `high`.
  Rank low = kSign, high = kMost;
  int64_t above_high = 0;
  while (low + 1 < high && above_high < count) {
    const Rank middle = std::midpoint(low, high);
    const int64_t found = above(middle);
    if (found > count) {
      low = middle;
    } else {
      high = middle, above_high = found;
    }
  }
  for (int64_t j = 0, ties = count - above_high, taken = 0; taken < count; ++j) {
    const bool is_tie = (ranks[j] == high) & (ties > 0);
    to[taken] = first + j;
    taken += (ranks[j] > high) | is_tie, ties -= is_tie;
  }
}

}  // namespace

template <>
void score_keys<kIsa>(const KeyScoresArgs& args) {
  with_words(args.query.dtype, true, [&]<class T, class W>(T, W) { score<T, W>(args); });
}

template <>
void best_keys<kIsa>(Rows scores, int64_t size, int64_t count, int32_t first, int32_t* to) {
  const auto chosen = scores.dtype == DType::f64 ? choose<double, int64_t> : choose<float, int32_t>;
  chosen(scores.data, size, count, first, to);
}

}  // namespace pypto_ops::cpu
