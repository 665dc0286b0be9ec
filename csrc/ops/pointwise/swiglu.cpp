#include "cpu/pointwise/swiglu.h"

#include "ops/norms/rows.h"

namespace pypto_ops::swiglu {

using rows::Walk;

// The work for each element, with an addition as 1.
constexpr int64_t kCost = 3;

// Checks the tensors, and returns the dtype of the result.
at::ScalarType check(const Tensor& gate, const Tensor& up) {
  float_dtype(gate, "gate");
  rows::check_operand(up, "up", gate);
  return c10::promoteTypes(gate.scalar_type(), up.scalar_type());
}

bool is_tanh(std::string_view approximate) {
  TORCH_CHECK(approximate == "none" || approximate == "tanh",
              "approximate must be none or tanh, got ", approximate);
  return approximate == "tanh";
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

// `loop` is an activation's inner loop, and `option` its second argument.
Tensor forward(const Tensor& gate, const Tensor& up, auto loop, auto option) {
  Tensor out = rows::empty_like(gate, check(gate, up));
  run_flushing({gate, up}, {out}, [&] {
    // For one token, laying out a walk would be a good part of the call.
    if (gate.numel() <= grain(kCost) && up.numel() == gate.numel() && gate.is_contiguous() &&
        up.is_contiguous() && gate.numel() > 0) {
      return on_this_thread(
          [&] { loop(gate.numel(), option, rows_of(gate), rows_of(up), rows_of(out)); });
    }
    const Walk walk({out, running_with(out, gate), running_with(out, up)}, /*elementwise=*/true);
    walk.visit_in_parallel(kCost, [&](cpu::Extent run, const Walk::Operands& at) {
      loop(run.rows, option, at[1], at[2], at[0]);
    });
  });
  return out;
}

std::tuple<Tensor, Tensor> backward(const Tensor& grad, const Tensor& gate, const Tensor& up,
                                    auto loop, auto option) {
  rows::check_grad(grad, "grad", gate, check(gate, up));
  const Tensor grad_gate = rows::empty_like(gate, gate.scalar_type());
  const Tensor grad_up = rows::empty_like(gate, up.scalar_type());
  run_flushing({grad, gate, up}, {grad_gate, grad_up}, [&] {
    const Walk walk({grad_gate, grad_up, running_with(grad_gate, grad),
                     running_with(grad_gate, gate), running_with(grad_gate, up)},
                    /*elementwise=*/true);
    walk.visit_in_parallel(kCost, [&](cpu::Extent run, const Walk::Operands& at) {
      loop(run.rows, option, at[2], at[3], at[4], at[0], at[1]);
    });
  });
  return {grad_gate, grad_up};
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  using Limit = std::optional<double>;
  using In = const Tensor&;
  m.impl("swiglu", [](In gate, In up, Limit limit) {
    return forward(gate, up, PYPTO_LOOP(swiglu), checked_limit(limit));
  });
  m.impl("_swiglu_backward", [](In grad, In gate, In up, Limit limit) {
    return backward(grad, gate, up, PYPTO_LOOP(swiglu_backward), checked_limit(limit));
  });
  m.impl("geglu", [](In gate, In up, std::string_view approximate) {
    return forward(gate, up, PYPTO_LOOP(geglu), is_tanh(approximate));
  });
  m.impl("_geglu_backward", [](In grad, In gate, In up, std::string_view approximate) {
    return backward(grad, gate, up, PYPTO_LOOP(geglu_backward), is_tanh(approximate));
  });
}

}  // namespace pypto_ops::swiglu
