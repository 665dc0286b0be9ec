#include "ops/decoding/output_block.h"

#include "cpu/pointwise/swiglu.h"

namespace pypto_ops::output_block {

using namespace blocks;

Block::Block(Call& call, Projection projection, const Table& x, const Table& gate,
             const Table& residual, const Table& out)
    : projection_(std::move(projection)),
      x_(x),
      gate_(gate),
      gated_(gate.rows.data ? call.table(x.width) : x),
      product_(projection_.product(call, gated_, out, residual.rows)) {}

void Block::run(Member& member) const {
  if (gate_.rows.data) {
    member.share(product_.rows, [&](int64_t row) {
      PYPTO_LOOP(sigmoid_gate)(x_.width, gate_.from(row), x_.from(row), gated_.from(row));
    });
  }
  member.multiply(product_);
}

void forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Arguments args(op, *stack);
  const Tensor x = args.tensor(), residual = args.tensor();
  const Operands operands = args.operands();
  const OptionalTensor gate = args.optional();
  Call call(x, false, 0, {}, args.flag());
  const Projection projection(call, operands, "", call.hidden);
  const Tensor out = empty(with_last_size(x, projection.features()), call.dtype);
  check_like(residual, "residual", call.dtype, out.sizes());
  if (gate) check_like(*gate, "gate", call.dtype, x.sizes());

  const Tensor addend = residual.contiguous(), dense_gate = gate ? gate->contiguous() : Tensor();
  const Block block(call, projection, call.x, gate ? dense_gate : Table(), addend, out);
  call.run([&](Member& member) { block.run(member); });
  stack->push_back(out);
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("output_block", torch::CppFunction::makeFromBoxedFunction<forward>());
}

}  // namespace pypto_ops::output_block
