#pragma once

#include <cmath>
#include <string_view>

#include "cpu/swiglu.h"
#include "ops/common.h"

namespace pypto_ops {

// `activation(gate) * up` on one row. Only SiLU heeds the limit.
class Gating {
 public:
  explicit Gating(std::string_view activation = "silu", double limit = INFINITY)
      : is_silu(activation == "silu"), is_tanh_(activation == "gelu_tanh"), limit_(limit) {
    TORCH_CHECK(is_silu || is_tanh_ || activation == "gelu",
                R"(activation must be "silu", "gelu" or "gelu_tanh", got ")", activation, '"');
  }

  void forward(int64_t size, cpu::Rows gate, cpu::Rows up, cpu::Rows out) const {
    if (is_silu) return PYPTO_LOOP(swiglu)(size, limit_, gate, up, out);
    PYPTO_LOOP(geglu)(size, is_tanh_, gate, up, out);
  }

  void backward(int64_t size, cpu::Rows grad, cpu::Rows gate, cpu::Rows up, cpu::Rows grad_gate,
                cpu::Rows grad_up) const {
    if (is_silu) {
      return PYPTO_LOOP(swiglu_backward)(size, limit_, grad, gate, up, grad_gate, grad_up);
    }
    PYPTO_LOOP(geglu_backward)(size, is_tanh_, grad, gate, up, grad_gate, grad_up);
  }

  bool is_silu;

 private:
  bool is_tanh_;
  double limit_;
};

}  // namespace pypto_ops
