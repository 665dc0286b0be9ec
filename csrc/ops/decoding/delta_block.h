#pragma once

#include "cpu/linear_attention/causal_conv1d.h"
#include "cpu/linear_attention/gated_delta_rule.h"
#include "ops/decoding/blocks.h"

namespace pypto_ops::delta_block {

struct Weights {
  Tensor norm;
  Operands qkv, z, b, a;
  Tensor conv, a_log, dt_bias, head_norm;
  std::string_view activation = "silu";  // Of the head norm's gate.
};

class Block {
 public:
  // With `keeps_history`, `state` has one more axis in front. Its first entry is read, and each of
  // the others gets the state after a token.
  Block(blocks::Call& call, const Table& x, const Weights& weights, const Tensor& conv_state,
        const Tensor& state, bool keeps_history = false);

  // `next` are the products that follow.
  void run(Member& member, Products next = {}) const;

  int64_t features() const { return z_.features(); }

  Table out;  // The result, which the owner must give rows of that many features.

 private:
  void find_gates() const;
  void recur(int64_t sequence, int64_t head) const;

  const blocks::InputNorm input_;
  const blocks::Projection qkv_, z_, b_, a_;
  std::optional<rms_norm::Norm> head_norm_;
  Tensor conv_weight_, a_log_, dt_bias_;
  Table mixed_, gate_, bs_, as_, convolved_;
  Table logs_, biases_, decays_, betas_;  // In fp64.
  std::array<cpu::Product, 4> products_;
  std::array<int64_t, 2> offsets_;
  cpu::ConvInputs conv_;
  cpu::ConvState conv_state_;
  cpu::DeltaInputs delta_;
  char* state_;
  int64_t history_step_ = 0;  // In bytes.
};

}  // namespace pypto_ops::delta_block
