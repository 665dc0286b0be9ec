#pragma once

#include <algorithm>
#include <atomic>

#include "cpu/shared/rows.h"

namespace pypto_ops::cpu {

// A tensor of [batch, heads, tokens, size]. Steps count elements, and the last axis is contiguous.
struct Heads {
  void* data;
  int64_t batch_step, head_step, token_step;
};

// The queries that share a key head are the rows of one matrix: row = token * group + head.
struct AttentionArgs {
  Heads query, key, value, mask;  // mask.data may be null
  int64_t mask_key_step;
  DType dtype, mask_dtype;  // u8 for a bool mask, and otherwise f32 or `dtype`
  int64_t batch, key_heads, group, queries, keys, head_size, value_size;
  bool is_causal;
  double scale;
  int64_t past = 0;  // Under the causal mask, query i sees keys 0 to past + i.
  // Forward only. Run i of `page_size` keys and values is their batch entry pages[i].
  const int32_t* pages = nullptr;
  int64_t page_size = 0;
  int64_t window = 0;           // If not 0, the causal mask shows only this many of its last keys.
  const void* sinks = nullptr;  // One fp32 (or fp64) logit for each head of the queries.
  double softcap = 0;
  // Key j is token picks[j]. They are ascending, and are followed by kKeyBlock more that may be
  // read.
  const int32_t* picks = nullptr;
  // Forward only. If it has data, each key is its value, a zero if that makes the size even, and
  // then `rotary_size` elements of this.
  Heads rotary = {};
  int64_t rotary_size = 0;

  // The keys that the causal mask and the window show to any of these queries.
  Range seen_by(int64_t first, int64_t last) const {
    const int64_t end = is_causal ? std::clamp<int64_t>(past + last + 1, 0, keys) : keys;
    return {window ? std::clamp<int64_t>(past + first + 1 - window, 0, end) : 0, end};
  }

  Range seen() const { return seen_by(0, queries - 1); }

  double cost() const {
    const int64_t each = window ? std::min(window, keys) : keys;
    return double(batch * key_heads) * queries * group * each * (head_size + value_size);
  }
};

constexpr int64_t kLargestHead = 8192;

// Keys are taken in blocks of this many.
constexpr int64_t kKeyBlock = 128;

// A task takes a tile of rows through the keys. Halving the largest gives the other sizes.
constexpr int64_t kAttentionRows = 192, kFewestAttentionRows = 24;

// With several splits, each takes a range of the keys and leaves a row of value_size + 2 fp32 (or
// fp64) numbers in `partials` for every row of the result.
struct AttentionOutput {
  Heads out;
  int64_t tile_rows, splits;
  void* partials;
  // For backward, with one split: each row's largest score, and the sum of exp(score - top).
  Heads top = {}, total = {};
};

struct AttentionGradients {
  Heads out, top, total;  // The result's gradient, and what the forward saved.
  Heads query, key, value;
  Heads sinks;  // Optional: each row's term of its sink's gradient, shaped like `top`.
  int64_t strip_rows;
  // If these are null, a task is a whole key head. Otherwise it is one strip of its rows, and the
  // strips take turns to add to the head's sums, so that the result is the same.
  // With `picks` there must be sums, and they are the only result for keys and values.
  void* sums;  // [heads, sum_keys, head_size + value_size], in fp32 or fp64.
  int64_t sum_keys;
  // [strips, heads], zeros: how many keys a strip and all before it have passed. The row before the
  // first must end up at kAllPassed.
  std::atomic<int32_t>* passed;
};

constexpr int32_t kAllPassed = INT32_MAX;

// All threads call these at once, and take tasks from the counter `next`, which starts at 0.

template <Isa>
void attention(const AttentionArgs& args, const AttentionOutput& output,
               std::atomic<int64_t>& next);

template <Isa>
void attention_backward(const AttentionArgs& args, const AttentionGradients& grads,
                        std::atomic<int64_t>& next);

// Turns the partials into the result.
template <Isa>
void attention_merge(const AttentionArgs& args, const AttentionOutput& output);

}  // namespace pypto_ops::cpu
