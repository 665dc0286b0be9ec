#include "cpu/swiglu.h"

#include "ops/rows.h"

namespace pypto_ops::swiglu {

using rows::Walk;

constexpr int64_t kCost = 3;

// Checks the arguments, and returns the dtype of the result.
at::ScalarType check(const Tensor& gate, const Tensor& up, std::optional<double> limit) {
  float_dtype(gate, "gate");
  rows::check_operand(up, "up", gate);
  TORCH_CHECK(!limit || (0 <= *limit && *limit <= std::numeric_limits<float>::max()),
              "limit must be finite and not negative, got ", *limit);
  return c10::promoteTypes(gate.scalar_type(), up.scalar_type());
}

// `operand`, or a copy of it if its elements are not adjacent where the result's are.
Tensor running_with(const Tensor& result, const Tensor& operand) {
  for (int64_t axis = -1; axis >= -result.dim(); --axis) {
    if (result.size(axis) == 1 || result.stride(axis) != 1) continue;
    if (axis >= -operand.dim() && operand.size(axis) > 1 && operand.stride(axis) == 1) break;
    return rows::empty_like(result, operand.scalar_type()).copy_(operand);
  }
  return operand;
}

Tensor forward(const Tensor& gate, const Tensor& up, std::optional<double> limit) {
  Tensor out = rows::empty_like(gate, check(gate, up, limit));
  // For one token, laying out a walk would be a good part of the call.
  if (gate.numel() <= grain(kCost) && up.numel() == gate.numel() && gate.is_contiguous() &&
      up.is_contiguous() && gate.numel() > 0) {
    PYPTO_LOOP(swiglu)(gate.numel(), limit.value_or(INFINITY), rows::first_row(gate),
                       rows::first_row(up), rows::first_row(out));
    return out;
  }
  const Walk walk({out, running_with(out, gate), running_with(out, up)}, /*elementwise=*/true);
  walk.visit_in_parallel(kCost, [&](cpu::Extent run, const Walk::Operands& at) {
    PYPTO_LOOP(swiglu)(run.rows, limit.value_or(INFINITY), at[1], at[2], at[0]);
  });
  return out;
}

std::tuple<Tensor, Tensor> backward(const Tensor& grad, const Tensor& gate, const Tensor& up,
                                    std::optional<double> limit) {
  rows::check_grad(grad, "grad", gate, check(gate, up, limit));
  const Tensor grad_gate = rows::empty_like(gate, gate.scalar_type());
  const Tensor grad_up = rows::empty_like(gate, up.scalar_type());
  const Walk walk({grad_gate, grad_up, running_with(grad_gate, grad), running_with(grad_gate, gate),
                   running_with(grad_gate, up)},
                  /*elementwise=*/true);
  walk.visit_in_parallel(kCost, [&](cpu::Extent run, const Walk::Operands& at) {
    PYPTO_LOOP(swiglu_backward)(run.rows, limit.value_or(INFINITY), at[2], at[3], at[4], at[0],
                                at[1]);
  });
  return {grad_gate, grad_up};
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("swiglu", forward);
  m.impl("_swiglu_backward", backward);
}

}  // namespace pypto_ops::swiglu
