#include "ops/decoding/mlp_block.h"

namespace pypto_ops::mlp_block {

using namespace blocks;

Mlp::Mlp(Call& call, const InputNorm& input, const Weights& weights, const Table& residual,
         const Table& out)
    : input_(input),
      gating_(call.gating),
      gate_(call, weights.gate, "gate_", call.hidden),
      up_(call, weights.up, "up_", call.hidden),
      down_(call, weights.down, "down_", gate_.features()) {
  up_.check_features(gate_.features());
  down_.check_features(call.hidden);
  gates_ = call.table(gate_.features()), inner_ = call.table(gate_.features());
  products_ = {gate_.product(call, input.out, gates_), up_.product(call, input.out, inner_),
               down_.product(call, inner_, out, residual.rows)};
}

void Mlp::run(Member& member) const {
  member.multiply_both(products_[0], products_[1], [&](cpu::Range rows, cpu::Range features) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const cpu::Rows up = inner_.from(row, features.begin);
      gating_.forward(features.size(), gates_.from(row, features.begin), up, up);
    }
  });
  member.expect(products_[2]);
  member.multiply(products_[2]);
}

void Mlp::run_with_norm(Member& member) const {
  input_.run(member, products_[0]);
  run(member);
}

void forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Arguments args(op, *stack);
  const Tensor x = args.tensor(), norm_weight = args.tensor();
  const Weights weights{args.operands(), args.operands(), args.operands()};
  Call call{x, false, args.real(), args.text(), args.flag()};
  const InputNorm input(call, call.x, norm_weight, "norm_weight");
  const Tensor out = empty(x.sizes(), call.dtype);
  const Mlp mlp(call, input, weights, call.x, out);
  call.run([&](Member& member) { mlp.run_with_norm(member); });
  stack->push_back(out);
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("mlp_block", torch::CppFunction::makeFromBoxedFunction<forward>());
}

}  // namespace pypto_ops::mlp_block
