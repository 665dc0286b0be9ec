// The parts of the paged ops that `decoder_layers` shares.
#pragma once

#include "ops/attention_jobs.h"

namespace pypto_ops::paged_attention {

void check_caches(const Tensor& keys, const Tensor& values);

// The sequences of a call.
class Batch {
 public:
  Batch(const Tensor& table, const Tensor& lengths, const Tensor& query_starts, int64_t tokens);

  // The tokens from here on belong to no sequence.
  int64_t end() const { return starts_.back(); }

  // A job for each sequence. Both operands are [tokens, heads, size], and the caches' rows are
  // contiguous.
  attention::ForwardJobs jobs(cpu::Heads query, cpu::Heads out, int64_t heads, const Tensor& keys,
                              const Tensor& values, std::optional<double> scale) const;

 private:
  Tensor table_, lengths_;
  std::vector<int64_t> starts_;
};

// Where each token's first head goes in a cache, in elements. It is negative for a skipped token.
std::vector<int64_t> checked_places(const Tensor& slots, int64_t tokens, const Tensor& cache);

}  // namespace pypto_ops::paged_attention
