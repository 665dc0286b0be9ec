#pragma once

#include "ops/decoding/blocks.h"

namespace pypto_ops::mlp_block {

struct Weights {
  Operands gate, up, down;
};

// The gated MLP of a norm's result. `residual` is optional, and may be `out`.
class Mlp {
 public:
  Mlp(blocks::Call& call, const blocks::InputNorm& input, const Weights& weights,
      const Table& residual, const Table& out);

  // For after the norm has run.
  void run(Member& member) const;

  // Runs the norm too.
  void run_with_norm(Member& member) const;

 private:
  const blocks::InputNorm& input_;
  const Gating gating_;
  const blocks::Projection gate_, up_, down_;
  Table gates_, inner_;
  std::array<cpu::Product, 3> products_;
};

}  // namespace pypto_ops::mlp_block
