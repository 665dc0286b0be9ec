#include "cpu/swiglu.h"
#include "ops/blocks.h"

namespace pypto_ops::output_block {

using namespace blocks;

Tensor gated(const Tensor& x, const Tensor& gate) {
  const Tensor out = empty(x.sizes(), x.scalar_type());
  on_this_thread(
      [&] { PYPTO_LOOP(sigmoid_gate)(x.numel(), rows_of(gate), rows_of(x), rows_of(out)); });
  return out;
}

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
    const MayFlush flush({x, gate ? Factor::gate(*gate) : 1.0, projection.factor()});
    const Tensor dense = x.contiguous(), rows = gate ? gated(dense, gate->contiguous()) : dense;
    run_in_parallel(projection.product(rows, out, residual.contiguous()));
  }
  stack->push_back(out);
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("output_block", torch::CppFunction::makeFromBoxedFunction<forward>());
}

}  // namespace pypto_ops::output_block
