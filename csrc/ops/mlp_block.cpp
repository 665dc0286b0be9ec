#include "cpu/swiglu.h"
#include "ops/blocks.h"
#include "ops/product_lists.h"

namespace pypto_ops::mlp_block {

using namespace blocks;

void forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Arguments args(op, *stack);
  const Tensor x = args.tensor(), norm_weight = args.tensor();
  const Operands operands[] = {args.operands(), args.operands(), args.operands()};
  const double eps = args.real();
  const std::string_view style = args.text();
  const bool quantize_input = args.flag();
  check_input(x, false);
  const at::ScalarType dtype = x.scalar_type();
  const int64_t hidden = x.size(-1);
  const auto norm = checked_norm(norm_weight, "norm_weight", dtype, hidden, eps, style);
  const Projection gate(operands[0], "gate_", dtype, hidden, quantize_input);
  const Projection up(operands[1], "up_", dtype, hidden, quantize_input);
  up.check_features(gate.features());
  const Projection down(operands[2], "down_", dtype, gate.features(), quantize_input);
  down.check_features(hidden);

  const Tensor out = empty(x.sizes(), dtype);
  if (out.numel() > 0) {
    const MayFlush flush({x, norm.weight(), norm.eps(), gate.factor(), up.factor()});
    const Tensor n = normed(norm, x), gates = gate.result_for(x), inner = up.result_for(x);
    run_all_in_parallel({gate.product(n, gates), up.product(n, inner)});
    on_this_thread([&] {
      PYPTO_LOOP(swiglu)(inner.numel(), INFINITY, rows_of(gates), rows_of(inner), rows_of(inner));
    });
    run_in_parallel(down.product(inner, out, x.contiguous()));
  }
  stack->push_back(out);
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("mlp_block", torch::CppFunction::makeFromBoxedFunction<forward>());
}

}  // namespace pypto_ops::mlp_block
