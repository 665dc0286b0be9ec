#pragma once

#include <atomic>

#include "cpu/types.h"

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
  // The rest is for the forward pass over one sequence of a paged cache.
  int64_t past = 0;  // Under the causal mask, query i sees keys 0 to past + i.
  // Run i of `page_size` keys and values is their batch entry pages[i].
  const int32_t* pages = nullptr;
  int64_t page_size = 0;

  double cost() const {
    return double(batch * key_heads) * queries * group * keys * (head_size + value_size);
  }
};

constexpr int64_t kLargestHead = 8192;

// Keys are taken in blocks of this many.
constexpr int64_t kKeyBlock = 128;

// A task takes a tile of rows through the keys. Halving the largest gives the other sizes.
constexpr int64_t kAttentionRows = 192, kFewestAttentionRows = 24;

// With several splits, each takes a share of the keys and leaves a row of value_size + 2 fp32 (or
// fp64) numbers in `partials` for every row of the result.
struct AttentionOutput {
  Heads out;
  int64_t tile_rows, splits;
  void* partials;
  // For backward, with one split: each row's largest score, and the sum of exp(score - top).
  Heads top = {}, total = {};
};

struct AttentionGradients {
  Heads out, top, total;  // The result's gradient, and what the forward left.
  Heads query, key, value;
  int64_t strip_rows;
  // If these are null, a task is a whole key head. Otherwise it is one strip of its rows, and the
  // strips take turns to add to the head's sums, so that the result is the same.
  void* sums;                   // Zeros, [heads, keys, head_size + value_size], in fp32 or fp64.
  std::atomic<int32_t>* turns;  // Zeros, one for each block of keys of each head.
};

// Threads call these together, and draw tasks from `next`, which starts at 0.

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
