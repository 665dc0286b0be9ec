#include "ops/blocks.h"

namespace pypto_ops::output_block {

using namespace blocks;

void forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Arguments args(op, *stack);
  const Tensor x = args.tensor(), residual = args.tensor();
  const Operands operands = args.operands();
  const OptionalTensor gate = args.optional();
  check_input(x, false);
  const Projection projection(operands, "", x.scalar_type(), x.size(-1), args.flag());
  const Tensor out = projection.result_for(x);
  check_like(residual, "residual", x.scalar_type(), out.sizes());
  if (gate) check_like(*gate, "gate", x.scalar_type(), x.sizes());

  if (out.numel() > 0) {
    const Tensor gated = gate ? x.mul(gate->sigmoid()) : x;
    run_in_parallel(projection.product(gated.contiguous(), out, residual.contiguous()));
  }
  stack->push_back(out);
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("output_block", torch::CppFunction::makeFromBoxedFunction<forward>());
}

}  // namespace pypto_ops::output_block
