// The window, the sinks and the soft cap, which all forms of attention take alike.
#pragma once

#include <ATen/OpMathType.h>

#include "cpu/attention/attention.h"
#include "ops/shared/common.h"

namespace pypto_ops::attention {

// It must outlive the arguments that it is applied to.
class Scoring {
 public:
  Scoring() = default;

  // `heads` and `dtype` are the queries'.
  Scoring(int64_t heads, at::ScalarType dtype, std::optional<int64_t> window,
          const OptionalTensor& sinks, std::optional<double> softcap)
      : window_(window.value_or(0)) {
    TORCH_CHECK(!window || *window >= 1, "window must be 1 or more, got ", window_);
    if (sinks && sinks->defined()) {
      float_dtype(*sinks, "sinks");
      check_shape(*sinks, "sinks", {heads});
      sinks_ = sinks->to(at::toOpMathType(dtype)).contiguous();
    }
    softcap_ = checked_softcap(softcap);
  }

  // A window makes the attention causal, with the `past` that `args` has.
  void apply(cpu::AttentionArgs& args) const {
    if (window_ && window_ < args.past + args.queries) args.window = window_;
    args.is_causal |= window_ && (args.window || args.past + 1 < args.keys);
    args.sinks = sinks_.defined() ? sinks_.const_data_ptr() : nullptr;
    args.softcap = softcap_;
  }

  const Tensor& sinks() const { return sinks_; }
  double softcap() const { return softcap_; }

 private:
  int64_t window_ = 0;
  Tensor sinks_;
  double softcap_ = 0;
};

}  // namespace pypto_ops::attention
