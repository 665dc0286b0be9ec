#include "ops/experts/moe_stacks.h"

namespace pypto_ops::moe {

LinearLayer checked_stack(const Operands& operands, Names names, at::ScalarType dtype,
                          std::array<int64_t, 3> shape, bool quantize_input) {
  const auto check_depth = [&](int64_t depth) {
    const std::array found{operands.weight.size(0), operands.weight.size(1), depth};
    TORCH_CHECK(found == shape, names.weight, " must hold values of shape ", at::IntArrayRef(shape),
                ", got ", at::IntArrayRef(found));
  };
  return {operands, names.weight, names.prefix, dtype, shape[2], quantize_input, check_depth};
}

// Makes the checks that must precede each stack's own.
int64_t inner_size(const Operands& gate_up, const Operands& down, std::array<Names, 2> names) {
  const auto check_axes = [](const Tensor& weight, const char* name, const char* layout) {
    TORCH_CHECK(weight.dim() == 3 && weight.size(0) > 0, name, " must have shape [experts, ",
                layout, "], with at least one expert, got ", weight.sizes());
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
      down(checked_stack(second, names[1], dtype, {count, hidden, inner}, quantize_input)),
      gate_up(checked_stack(first, names[0], dtype, {count, 2 * inner, hidden}, quantize_input)) {}

}  // namespace pypto_ops::moe
