#pragma once

#include <cmath>
#include <string_view>

#include "cpu/pointwise/swiglu.h"
#include "ops/shared/common.h"

namespace pypto_ops {

// `activation(gate) * up` on one row. GELU ignores the limit.
class Gating {
 public:
  explicit Gating(std::string_view activation = "silu", double limit = INFINITY)
      : is_silu(activation == "silu"), is_tanh_(activation == "gelu_tanh"), limit_(limit) {
    TORCH_CHECK(is_silu || is_tanh_ || activation == "gelu",
                R"(activation must be "silu", "gelu" or "gelu_tanh", got ")", activation, '"');
  }

  static Gating oai(double limit, double alpha) {
    Gating gating("silu", limit);
    gating.is_silu = false, gating.alpha_ = alpha;
    return gating;
  }

  void forward(int64_t size, cpu::Rows gate, cpu::Rows up, cpu::Rows out) const {
    if (alpha_) return PYPTO_LOOP(swiglu_oai)(size, limit_, *alpha_, gate, up, out);
    if (is_silu) return PYPTO_LOOP(swiglu)(size, limit_, gate, up, out);
    PYPTO_LOOP(geglu)(size, is_tanh_, gate, up, out);
  }

  void backward(int64_t size, cpu::Rows grad, cpu::Rows gate, cpu::Rows up, cpu::Rows grad_gate,
                cpu::Rows grad_up) const {
    if (alpha_) {
      return PYPTO_LOOP(swiglu_oai_backward)(size, limit_, *alpha_, grad, gate, up, grad_gate,
                                             grad_up);
    }
    if (is_silu) {
      return PYPTO_LOOP(swiglu_backward)(size, limit_, grad, gate, up, grad_gate, grad_up);
    }
    PYPTO_LOOP(geglu_backward)(size, is_tanh_, grad, gate, up, grad_gate, grad_up);
  }

  bool is_silu;

 private:
  bool is_tanh_;
  double limit_;
  std::optional<double> alpha_;
};

}  // namespace pypto_ops
