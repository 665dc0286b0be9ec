// The parts of Gemma's layers that no block has. Only `decoder_layers` runs them.
#pragma once

#include "ops/decoding/blocks.h"

namespace pypto_ops::branches {

// How a branch of a layer, such as its MLP, adds its result to the hidden states `x`. The branch's
// last product gets `residual` and `out`. Without a norm on the result, that product does the
// addition itself.
class End {
 public:
  End(blocks::Call& call, const Table& x, const OptionalTensor& norm_weight, const char* name);

  // Multiplies the sum by this tensor of one element. Only for an end with a norm.
  void scale_by(const blocks::Call& call, const Tensor& scalar, const char* name);

  // For after the product.
  void run(Member& member) const;

  Table residual, out;

 private:
  const Table x_;
  const int64_t rows_;
  std::optional<rms_norm::Norm> norm_;
  std::optional<double> scalar_;
};

// down(activation(gate(x)) * input), where `input` is [batch, tokens, features of gate].
class GatedInput {
 public:
  GatedInput(blocks::Call& call, const Table& x, const Tensor& input, const Operands& gate,
             const Operands& down, const End& end);

  void run(Member& member) const;

 private:
  const Gating gating_;
  const blocks::Projection gate_, down_;
  Tensor input_;
  Table inner_;
  std::array<cpu::Product, 2> products_;
};

}  // namespace pypto_ops::branches
