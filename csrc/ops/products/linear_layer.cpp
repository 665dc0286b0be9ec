#include "ops/products/linear_layer.h"

namespace pypto_ops {

LinearLayer::LinearLayer(const Operands& operands, const char* name, const std::string& prefix,
                         at::ScalarType dtype, int64_t depth, bool quantize_input,
                         c10::function_ref<void(int64_t)> check_depth)
    : quantizes_input_(quantize_input && operands.scale) {
  const auto& [weight, scale, zero_point, bias, input_scale] = operands;
  const int64_t axes = weight.dim();
  if (scale) {
    quantized_.emplace(weight, *scale, zero_point, quantized_linear::bits_of(weight, depth), prefix,
                       name, axes);
    if (quantizes_input_) quantized_->check_takes_int8_input();
  } else {
    check_dtype(weight, name, dtype);
    TORCH_CHECK(!zero_point, prefix, "zero_point needs ", prefix, "scale");
    transposed_ = axes == 3 && weight.stride(1) == 1 && weight.stride(2) != 1;
    plain_ = transposed_ ? weight.mT() : with_dense_rows(weight);
  }
  input_scale_ = quantized_linear::checked_input_scale(input_scale, quantizes_input_, prefix,
                                                       weight.sizes().slice(0, axes - 2));
  check_depth(scale ? quantized_->size : weight.size(-1));
  if (bias) {
    check_like(*bias, (prefix + "bias").c_str(), dtype, weight.sizes().slice(0, axes - 1));
    bias_ = bias->contiguous();
  }
}

cpu::Rows LinearLayer::entry(const Tensor& tensor, int64_t expert) {
  cpu::Rows rows = rows_of(tensor);
  if (rows.data && expert > 0) rows.data += expert * tensor.stride(0) * tensor.element_size();
  rows.stride = 0;
  return rows;
}

cpu::Product LinearLayer::product(int64_t expert, bool backward) const {
  const cpu::Weight weight = quantized_
                                 ? quantized_->described(backward, expert)
                                 : cpu::Weight{matrix_of(plain_, expert), transposed_ != backward};
  if (backward) return {.weight = weight};
  return {.weight = weight,
          .quantize_x = quantizes_input_,
          .x_scale = entry(input_scale_, expert),
          .epilogue = {.bias = bias(expert)}};
}

}  // namespace pypto_ops
