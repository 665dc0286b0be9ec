// What the block ops share: a linear layer, plain or quantised, and the norm before it.
#pragma once

#include <ATen/core/stack.h>

#include "ops/quantized_linear.h"
#include "ops/rms_norm.h"

namespace pypto_ops::blocks {

// The operands of `linear` if there is no scale, and otherwise of `quantized_linear`.
struct Operands {
  Tensor weight;
  OptionalTensor scale, zero_point, bias;
};

// Reads a call's arguments in order. A block has too many to list in a signature.
class Arguments {
 public:
  Arguments(const c10::OperatorHandle& op, torch::jit::Stack& stack);

  Tensor tensor() { return next().toTensor(); }
  OptionalTensor optional();
  Operands operands() { return {tensor(), optional(), optional(), optional()}; }
  int64_t integer() { return next().toInt(); }
  double real() { return next().toDouble(); }
  bool flag() { return next().toBool(); }
  std::string_view text() { return next().toStringRef(); }

 private:
  const c10::IValue& next() { return values_[read_++]; }

  std::vector<c10::IValue> values_;
  size_t read_ = 0;
};

// A checked linear layer.
class Projection {
 public:
  // The arguments' names begin with `prefix`.
  Projection(const Operands& operands, const std::string& prefix, at::ScalarType dtype,
             int64_t depth, bool quantize_input);

  int64_t features() const { return features_; }
  void check_features(int64_t wanted) const;

  // What the layer adds to its input's factors, for `MayFlush`.
  Factor factor() const { return quantized_ ? quantized_->scale : plain_; }

  // An uninitialised result for these rows.
  Tensor result_for(const Tensor& x) const;

  // All three tensors are contiguous.
  cpu::Product product(const Tensor& x, const Tensor& out, const Tensor& residual = {}) const;

 private:
  std::string prefix_;
  std::optional<quantized_linear::Stored> quantized_;
  Tensor plain_, bias_;
  int64_t features_;
  bool quantize_input_;
};

void check_like(const Tensor& tensor, const char* name, at::ScalarType dtype,
                at::IntArrayRef shape);
void check_input(const Tensor& x, bool by_sequence);

// A norm of `width` elements, whose weight must have this dtype.
rms_norm::Norm checked_norm(const Tensor& weight, const char* name, at::ScalarType dtype,
                            int64_t width, double eps, std::string_view style);

// The norm of each row of x, contiguous.
Tensor normed(const rms_norm::Norm& norm, const Tensor& x);

}  // namespace pypto_ops::blocks
