#include "ops/decoding/blocks.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace pypto_ops::blocks {

Arguments::Arguments(const c10::OperatorHandle& op, torch::jit::Stack& stack)
    : values_(torch::jit::pop(stack, op.schema().arguments().size())) {}

OptionalTensor Arguments::optional() {
  const c10::IValue& value = next();
  if (value.isNone() || !value.toTensor().defined()) return std::nullopt;
  return value.toTensor();
}

Call::Call(const Tensor& given, bool by_sequence, double eps, std::string_view style,
           bool quantize_input)
    : dtype(given.scalar_type()), eps(eps), style(style), quantize_input(quantize_input) {
  float_dtype(given, "x");
  TORCH_CHECK((by_sequence ? given.dim() == 3 : given.dim() >= 1) && given.size(-1) > 0,
              "x must have shape [", by_sequence ? "batch, tokens" : "...",
              ", features], with features >= 1, got ", given.sizes());
  x = given.contiguous();
  hidden = x.size(-1), rows = x.numel() / hidden;
  batch = by_sequence ? x.size(0) : 1, tokens = by_sequence ? x.size(1) : rows;
}

rms_norm::Norm Call::norm(const Tensor& weight, const char* name, int64_t width,
                          std::string_view own_style) const {
  check_dtype(weight, name, dtype);
  return {width, dtype, weight, name, eps, own_style.empty() ? style : own_style};
}

Tensor Call::dense_in_place(const Tensor& state) {
  const Tensor dense = state.contiguous();
  dense.mutable_data_ptr();  // A lazy clone must stop sharing its memory.
  if (!dense.is_same(state)) copies_.emplace_back(state, dense);
  return dense;
}

void Call::run(c10::function_ref<void(Member&)> body) {
  if (rows == 0) return;
  run_as_team(cost, body);
  for (const auto& [state, dense] : copies_) state.copy_(dense);
}

LinearLayer checked_layer(const Call& call, const Operands& operands, const std::string& prefix,
                          int64_t depth) {
  const Tensor& weight = operands.weight;
  const std::string name = prefix + "weight";
  const auto check_size = [&](bool fits) {
    TORCH_CHECK(fits, name, " must have at least one row, of ", depth, " features, got shape ",
                weight.sizes());
  };
  check_size(weight.dim() == 2);
  return {
      operands, name.c_str(), prefix, call.dtype, depth, call.quantize_input, [&](int64_t found) {
        check_size(weight.size(0) > 0 && found == depth);
      }};
}

Projection::Projection(const Call& call, const Operands& operands, const char* prefix,
                       int64_t depth)
    : prefix_(prefix),
      layer_(checked_layer(call, operands, prefix, depth)),
      features_(operands.weight.size(0)) {}

void Projection::check_features(int64_t wanted) const {
  TORCH_CHECK(features_ == wanted, prefix_, "weight must have ", wanted, " rows, got ", features_);
}

cpu::Product Projection::product(Call& call, const Table& x, const Table& out,
                                 cpu::Rows residual) const {
  cpu::Product product = layer_.product();
  product.x = x.rows, product.out = out.rows, product.epilogue.residual = residual;
  product.rows = call.rows, product.features = features_, product.depth = x.width;
  call.cost += cost_of(product);
  return product;
}

bool has_streams(const Call& call) {
  return call.x.size(-1) != call.hidden;
}

InputNorm::InputNorm(Call& call, const Table& x, const Tensor& weight, const char* name)
    : norm(has_streams(call) ? rms_norm::Norm(0, call.dtype, {}, name, call.eps, call.style)
                             : call.norm(weight, name, call.hidden)),
      out(has_streams(call) ? x : call.table(call.hidden)),
      x_(x),
      rows_(call.rows) {}

void InputNorm::run(Member& member, Products next) const {
  const int64_t each = grain(4 * out.width);
  member.expect(next);
  if (out.rows.data == x_.rows.data) return;
  member.share(at::divup(rows_, each), [&](int64_t task) {
    const int64_t first = task * each;
    norm.forward({std::min(each, rows_ - first), out.width}, x_.from(first), {}, out.from(first));
  });
}

}  // namespace pypto_ops::blocks
