#include "ops/decoding/branches.h"

#include "cpu/experts/moe_experts.h"

namespace pypto_ops::branches {

using namespace blocks;

End::End(Call& call, const Table& x, const OptionalTensor& norm_weight, const char* name)
    : residual(x), out(x), x_(x), rows_(call.rows) {
  if (!norm_weight) return;
  norm_ = call.norm(*norm_weight, name, call.hidden);
  residual = Table(), out = call.table(call.hidden);
}

void End::scale_by(const Call& call, const Tensor& scalar, const char* name) {
  check_like(scalar, name, call.dtype, {1});
  scalar_ = scalar.item<double>();
}

void End::run(Member& member) const {
  if (!norm_) return;
  member.share(rows_, [&](int64_t row) {
    const cpu::Rows x = x_.from(row), result = out.from(row);
    norm_->forward({1, x_.width}, result, {}, result);
    PYPTO_LOOP(add_rows)({1, x_.width}, x, result, scalar_ ? result : x);
    if (scalar_) PYPTO_LOOP(moe_sum)(x_.width, out.rows, &row, &*scalar_, 1, x);
  });
}

GatedInput::GatedInput(Call& call, const Table& x, const Tensor& input, const Operands& gate,
                       const Operands& down, const End& end)
    : gating_(call.gating),
      gate_(call, gate, "input_gate_", call.hidden),
      down_(call, down, "input_down_", gate_.features()) {
  down_.check_features(call.hidden);
  check_like(input, "layer_input", call.dtype, {call.batch, call.tokens, gate_.features()});
  input_ = input.contiguous(), inner_ = call.table(gate_.features());
  products_ = {gate_.product(call, x, inner_),
               down_.product(call, inner_, end.out, end.residual.rows)};
}

void GatedInput::run(Member& member) const {
  member.expect(products_[0]);
  member.multiply(products_[0]);
  member.expect(products_[1]);
  member.share(products_[0].rows, [&](int64_t row) {
    gating_.forward(inner_.width, inner_.from(row), Table(input_).from(row), inner_.from(row));
  });
  member.multiply(products_[1]);
}

}  // namespace pypto_ops::branches
