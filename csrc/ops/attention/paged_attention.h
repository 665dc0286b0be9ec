// The parts of the paged ops that other ops share.
#pragma once

#include "ops/attention/attention_jobs.h"
#include "ops/attention/attention_scoring.h"

namespace pypto_ops::paged_attention {

void check_caches(const Tensor& keys, const Tensor& values);

// A tensor of [tokens, heads, size], and a cache.
cpu::Heads by_token(const Tensor& tensor);
cpu::Heads blocks_of(const Tensor& cache);

// The part of a cache that some jobs read, as a factor for `run_flushing`. The rest of a cache may
// hold anything.
class UsedCache {
 public:
  UsedCache(const attention::ForwardJobs& jobs, const Tensor& cache);

  operator Factor() const { return {token_, *this}; }
  std::vector<Tensor> operator()() const;

 private:
  const attention::ForwardJobs& jobs_;
  const Tensor& cache_;
  Tensor token_;  // The first that is read.
};

// The sequences of a call.
class Batch {
 public:
  Batch(const Tensor& table, const Tensor& lengths, const Tensor& query_starts, int64_t tokens);

  // The tokens from here on belong to no sequence.
  int64_t end() const { return starts_.back(); }

  // Each sequence's attention, and its share of `out`. Both operands are [tokens, heads, size], and
  // the caches' rows are contiguous.
  using Sequences = std::vector<std::pair<cpu::AttentionArgs, cpu::Heads>>;
  Sequences sequences(cpu::Heads query, cpu::Heads out, int64_t heads, const Tensor& keys,
                      const Tensor& values, std::optional<double> scale,
                      const attention::Scoring& scoring) const;

  // The same as jobs.
  attention::ForwardJobs jobs(cpu::Heads query, cpu::Heads out, int64_t heads, const Tensor& keys,
                              const Tensor& values, std::optional<double> scale,
                              const attention::Scoring& scoring = {}) const;

 private:
  Tensor table_, lengths_;
  std::vector<int64_t> starts_;
};

// Where each token's first head goes in a cache, in elements. It is negative for a skipped token.
std::vector<int64_t> checked_places(const Tensor& slots, int64_t tokens, const Tensor& cache);

}  // namespace pypto_ops::paged_attention
