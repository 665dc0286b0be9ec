#include "ops/experts/moe_stacks.h"

namespace pypto_ops::moe {

Stack::Stack(const Operands& operands, Names names, at::ScalarType dtype,
             std::array<int64_t, 3> shape, bool quantize_input)
    : rounds_(quantize_input && operands.scale) {
  const auto& [weight, scale, zero_point, bias, input_scale] = operands;
  const std::string prefix = names.prefix;
  std::array found{weight.size(0), weight.size(1), weight.size(2)};
  if (scale) {
    quantized_.emplace(weight, *scale, zero_point, quantized_linear::bits_of(weight, shape[2]),
                       prefix, names.weight, 3);
    if (rounds_) quantized_->check_takes_int8_input();
    found[2] = quantized_->size;
  } else {
    check_dtype(weight, names.weight, dtype);
    TORCH_CHECK(!zero_point, prefix, "zero_point needs ", prefix, "scale");
    transposed_ = weight.stride(1) == 1 && weight.stride(2) != 1;
    plain_ = transposed_ ? weight.mT() : with_dense_rows(weight);
  }
  input_scale_ = quantized_linear::checked_input_scale(input_scale, rounds_, prefix, found[0]);
  TORCH_CHECK(found == shape, names.weight, " must hold values of shape ", at::IntArrayRef(shape),
              ", got ", at::IntArrayRef(found));
  if (bias) {
    check_dtype(*bias, (prefix + "bias").c_str(), dtype);
    check_shape(*bias, (prefix + "bias").c_str(), {shape[0], shape[1]});
    bias_ = bias->contiguous();
  }
}

cpu::Rows Stack::entry(const Tensor& tensor, int64_t expert) {
  cpu::Rows rows = rows_of(tensor);
  if (rows.data) rows.data += expert * tensor.stride(0) * tensor.element_size();
  rows.stride = 0;
  return rows;
}

cpu::Product Stack::product(int64_t expert, bool backward) const {
  const cpu::Weight weight = quantized_
                                 ? quantized_->described(backward, expert)
                                 : cpu::Weight{matrix_of(plain_, expert), transposed_ != backward};
  if (backward) return {.weight = weight};
  return {.weight = weight,
          .quantize_x = rounds_,
          .x_step = entry(input_scale_, expert),
          .epilogue = {.bias = bias(expert)}};
}

// Makes the checks that must precede each stack's own.
int64_t inner_size(const Operands& gate_up, const Operands& down, std::array<Names, 2> names) {
  const auto check_axes = [](const Tensor& weight, const char* name, const char* layout) {
    TORCH_CHECK(weight.dim() == 3 && weight.size(0) > 0, name, " must have shape [experts, ",
                layout, "], with an expert, got ", weight.sizes());
  };
  check_axes(gate_up.weight, names[0].weight, "2 * inner, hidden");
  check_axes(down.weight, names[1].weight, "hidden, inner");
  TORCH_CHECK(!gate_up.scale == !down.scale, names[0].prefix, "scale and ", names[1].prefix,
              "scale must both be given, or neither");
  return down.weight.scalar_type() == at::kInt ? gate_up.weight.size(1) / 2 : down.weight.size(2);
}

Stacks::Stacks(const Operands& first, const Operands& second, std::array<Names, 2> names,
               at::ScalarType dtype, int64_t hidden, bool quantize_input)
    : inner(inner_size(first, second, names)),
      count(second.weight.size(0)),
      down(second, names[1], dtype, {count, hidden, inner}, quantize_input),
      gate_up(first, names[0], dtype, {count, 2 * inner, hidden}, quantize_input) {}

}  // namespace pypto_ops::moe
