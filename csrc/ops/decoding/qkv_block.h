#pragma once

#include "ops/attention/cache_writer.h"
#include "ops/decoding/blocks.h"

namespace pypto_ops::qkv_block {

struct Weights {
  Tensor norm;
  Operands q;
  // Without `v` the keys' product gives the values too, and without `k` no cache is written.
  std::optional<Operands> k, v;
  OptionalTensor q_norm, k_norm;
  bool has_value_norm = false;
};

// Checked caches, and where the tokens go in them.
struct Caches {
  CacheWriter keys, values;
  int64_t heads, size;
};

void check_caches(const blocks::Call& call, const Tensor& keys, const Tensor& values,
                  bool are_written = true);

// The rows from `position` on of caches that have passed that check.
Caches rows_from(const blocks::Call& call, const Tensor& keys, const Tensor& values,
                 int64_t position);

class Block {
 public:
  Block(blocks::Call& call, const Table& x, const Weights& weights, const Tensor& cos,
        const Tensor& sin, Caches caches, bool gated);

  // `next` are the first products after attention.
  void run(Member& member, Products next = {}) const;

  int64_t heads;
  Table query, gate;  // The results, which the owner must give rows of `heads * size`.

 private:
  void rotate(int64_t row, const Table& from, const std::optional<rms_norm::Norm>& norm,
              const Table& to) const;
  void write_caches() const;

  const int64_t rows_;
  const Caches caches_;
  const blocks::InputNorm input_;
  const blocks::Projection q_;
  std::optional<blocks::Projection> k_, v_;
  std::optional<rms_norm::Norm> q_norm_, k_norm_, v_norm_;
  Tensor cos_, sin_;
  Table queries_, keys_, values_, rotated_keys_;
  c10::SmallVector<cpu::Product, 3> products_;
};

}  // namespace pypto_ops::qkv_block
