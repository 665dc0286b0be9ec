// A mixture of experts in the place of a layer's MLP. Only `decoder_layers` has it.
#pragma once

#include "ops/decoding/mlp_block.h"
#include "ops/experts/moe_pairs.h"

namespace pypto_ops::experts_block {

struct Weights {
  Operands router;
  Operands gate_up, down;
  // The shared expert, and the product whose sigmoid weighs it.
  std::optional<mlp_block::Weights> shared;
  Operands shared_gate;
};

class Block {
 public:
  // It adds its result to x.
  Block(blocks::Call& call, const Table& x, const blocks::InputNorm& input, const Weights& weights,
        int64_t top_k, bool renormalize);

  // Runs the norm too.
  void run(Member& member);

 private:
  void route();
  void add_up(int64_t row) const;

  const blocks::InputNorm& input_;
  const Table x_;
  const int64_t rows_, top_k_;
  const bool renormalize_;
  const blocks::Projection router_;
  std::optional<blocks::Projection> shared_gate_;
  std::optional<moe::Stacks> stacks_;
  std::optional<mlp_block::Mlp> shared_;
  // `terms_` has a row for each pair, then a copy of each token, then its shared expert's result.
  Table logits_, wide_logits_, wide_weights_, weights_, shared_logits_, terms_, both_;
  c10::SmallVector<cpu::Product, 2> first_;
  // What routing decides.
  moe::Pairs pairs_;
  std::vector<cpu::Product> gate_up_products_, down_products_;
};

}  // namespace pypto_ops::experts_block
