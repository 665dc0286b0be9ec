#include "ops/blocks.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace pypto_ops::blocks {

Arguments::Arguments(const c10::OperatorHandle& op, torch::jit::Stack& stack)
    : values_(torch::jit::pop(stack, op.schema().arguments().size())) {}

OptionalTensor Arguments::optional() {
  const c10::IValue& value = next();
  if (value.isNone() || !value.toTensor().defined()) return std::nullopt;
  return value.toTensor();
}

Projection::Projection(const Operands& operands, const std::string& prefix, at::ScalarType dtype,
                       int64_t depth, bool quantize_input)
    : prefix_(prefix), quantize_input_(quantize_input && operands.scale) {
  const auto& [weight, scale, zero_point, bias] = operands;
  const auto check_size = [&](bool fits) {
    TORCH_CHECK(fits, prefix, "weight must have at least one row, of ", depth,
                " features, got shape ", operands.weight.sizes());
  };
  check_size(weight.dim() == 2);
  if (scale) {
    const bool has_nibbles = weight.scalar_type() == at::kInt && weight.size(1) * 8 == depth;
    quantized_.emplace(weight, *scale, zero_point, has_nibbles ? 4 : 8, prefix);
    if (quantize_input) quantized_->check_takes_int8_input();
  } else {
    check_dtype(weight, (prefix + "weight").c_str(), dtype);
    TORCH_CHECK(!zero_point, prefix, "zero_point needs ", prefix, "scale");
    plain_ = as_dense_rows(weight);
  }
  features_ = weight.size(0);
  check_size(features_ > 0 && (scale ? quantized_->size : weight.size(1)) == depth);
  if (bias) {
    check_like(*bias, (prefix + "bias").c_str(), dtype, {features_});
    bias_ = bias->contiguous();
  }
}

void Projection::check_features(int64_t wanted) const {
  TORCH_CHECK(features_ == wanted, prefix_, "weight must have ", wanted, " rows, got ", features_);
}

Tensor Projection::result_for(const Tensor& x) const {
  return empty(with_last_size(x, features_), x.scalar_type());
}

cpu::Product Projection::product(const Tensor& x, const Tensor& out, const Tensor& residual) const {
  return {.x = rows_of(x),
          .weight = quantized_ ? quantized_->described(false) : cpu::Weight{rows_of(plain_)},
          .out = rows_of(out),
          .rows = out.numel() / features_,
          .features = features_,
          .depth = x.size(-1),
          .quantize_x = quantize_input_,
          .epilogue = {.bias = rows_of(bias_), .residual = rows_of(residual)}};
}

void check_like(const Tensor& tensor, const char* name, at::ScalarType dtype,
                at::IntArrayRef shape) {
  check_dtype(tensor, name, dtype);
  check_shape(tensor, name, shape);
}

void check_input(const Tensor& x, bool by_sequence) {
  float_dtype(x, "x");
  TORCH_CHECK((by_sequence ? x.dim() == 3 : x.dim() >= 1) && x.size(-1) > 0, "x must have shape [",
              by_sequence ? "batch, tokens" : "...", ", features], with a feature or more, got ",
              x.sizes());
}

rms_norm::Norm checked_norm(const Tensor& weight, const char* name, at::ScalarType dtype,
                            int64_t width, double eps, std::string_view style) {
  check_dtype(weight, name, dtype);
  return {width, dtype, weight, name, eps, style};
}

Tensor normed(const rms_norm::Norm& norm, const Tensor& x) {
  const Tensor dense = x.contiguous(), out = empty(x.sizes(), x.scalar_type());
  on_this_thread([&] {
    norm.forward({x.numel() / x.size(-1), x.size(-1)}, rows_of(dense), {}, rows_of(out));
  });
  return out;
}

}  // namespace pypto_ops::blocks
