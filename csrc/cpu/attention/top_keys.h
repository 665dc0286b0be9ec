#pragma once

#include "cpu/shared/rows.h"

namespace pypto_ops::cpu {

// Some queries of one entry of the batch, against some of its keys.
struct KeyScoresArgs {
  Rows query;           // A row for each head of each query.
  Rows key;             // From the first key to be scored.
  const void* weights;  // Optional: one fp32 (or fp64) number for each row of `query`.
  int64_t queries, heads, keys, size;
  Rows scores;  // fp32 or fp64, with a row for each query.
};

template <Isa>
void score_keys(const KeyScoresArgs& args);

// Writes `first` plus the indices of the best `count` of `size` scores, where count < size. They
// are ascending, the earlier of equal scores wins, and NaN is the best. It overwrites the scores.
template <Isa>
void best_keys(Rows scores, int64_t size, int64_t count, int32_t first, int32_t* to);

}  // namespace pypto_ops::cpu
