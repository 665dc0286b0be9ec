// The checked tensors of a linear layer, plain or quantised, for the ops that contain such layers.
#pragma once

#include "ops/products/quantized_linear.h"

namespace pypto_ops {

// The operands of `linear` if there is no scale, and otherwise those of `quantized_linear`.
struct Operands {
  Tensor weight;
  OptionalTensor scale, zero_point, bias, input_scale;
};

// With a weight of three axes, this is a stack of layers, one for each expert. A plain stack is
// used in place if its rows or its columns are contiguous.
class LinearLayer {
 public:
  // Errors call the weight `name`, and the other tensors by `prefix` and their own names. `depth`
  // is the number of input features that is wanted. `check_depth` gets the number that was found.
  LinearLayer(const Operands& operands, const char* name, const std::string& prefix,
              at::ScalarType dtype, int64_t depth, bool quantize_input,
              c10::function_ref<void(int64_t)> check_depth);

  // Sets a product's weight, bias and quantisation. `backward` gives the gradient of the input.
  cpu::Product product(int64_t expert = 0, bool backward = false) const;

  // It has no data if there is no bias.
  cpu::Rows bias(int64_t expert) const { return entry(bias_, expert); }

  bool quantizes_input() const { return quantizes_input_; }

  // The tensor that decides how large the weights are, for `run_flushing`.
  const Tensor& factor() const { return quantized_ ? quantized_->scale : plain_; }

 private:
  static cpu::Rows entry(const Tensor& tensor, int64_t expert);

  std::optional<quantized_linear::Stored> quantized_;
  Tensor plain_, bias_, input_scale_;
  bool quantizes_input_;
  bool transposed_ = false;  // `plain_` is the transpose of what was given.
};

}  // namespace pypto_ops
