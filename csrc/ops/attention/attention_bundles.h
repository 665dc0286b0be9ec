// Turns each query's chosen keys into dense attention problems. Neighbouring queries that mostly
// agree form a bundle, which reads the union of their keys once, under a mask.
#pragma once

#include "ops/attention/attention_jobs.h"

namespace pypto_ops::attention {

struct Bundle {
  int64_t first, queries;
  int64_t keys;
  std::vector<int32_t> picks;  // As AttentionArgs wants them.
  std::vector<uint8_t> mask;   // [queries, keys]. Empty if every query sees every key.

  // This bundle's share of a tensor that has a row for each query, of elements of this size.
  cpu::Heads place(cpu::Heads all, int64_t entry, int64_t element) const;

  // Its problem, given that of the whole batch.
  cpu::AttentionArgs args(cpu::AttentionArgs whole, int64_t entry, int64_t element) const;
};

// Checks the dtype and the shape. The values are checked as they are read.
void check_indices(const Tensor& indices, int64_t batch, int64_t queries);

// Calls `body` for each slab, which is some consecutive bundles of one entry of the batch. Bundles
// depend on nothing but that entry's indices and the size of the problem. If `apart`, each has one
// query.
void for_each_slab(const Tensor& indices, const cpu::AttentionArgs& whole, bool apart,
                   c10::function_ref<void(int64_t, const std::vector<Bundle>&)> body);

// In a bundle, a NaN or an infinity also reaches the queries that did not choose its key. So work
// whose results have one is done again with one query to a bundle. `result` has no gaps in its
// memory.
bool is_finite(const Tensor& result);

// The forward pass. `out` is [batch, heads, queries, size], and `top` and `total` may have no data.
void attend_chosen(const Tensor& indices, const cpu::AttentionArgs& whole, const Tensor& out,
                   cpu::Heads top = {}, cpu::Heads total = {});

}  // namespace pypto_ops::attention
