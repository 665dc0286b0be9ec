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
};

// A task takes up to this many rows through the keys.
constexpr int64_t kAttentionRows = 192;

// With several splits, each takes a share of the keys and leaves a row of value_size + 2 fp32 (or
// fp64) numbers in `partials` for every row of the result.
struct AttentionOutput {
  Heads out;
  int64_t splits;
  void* partials;
};

struct AttentionGradients {
  Heads out, query, key, value;
};

// Threads call these together, and draw tasks from `next`, which starts at 0.

template <Isa>
void attention(const AttentionArgs& args, const AttentionOutput& output,
               std::atomic<int64_t>& next);

// A task is one key head.
template <Isa>
void attention_backward(const AttentionArgs& args, const AttentionGradients& grads,
                        std::atomic<int64_t>& next);

// Turns the partials into the result.
template <Isa>
void attention_merge(const AttentionArgs& args, const AttentionOutput& output);

}  // namespace pypto_ops::cpu
