// rope, and qk_norm_rope, which puts a norm before it.
#include "cpu/norms/rope.h"

#include "ops/norms/rms_norm.h"

namespace pypto_ops::rope {

using rows::empty_rows;
using rows::Walk;
using rows::with_dense_rows;

// cos and sin, checked against the tensor that they rotate, with dense rows.
struct Tables {
  Tables(const Tensor& x, const char* name, const Tensor& any_cos, const Tensor& any_sin,
         int64_t offset) {
    rows::check_rows(any_cos, "cos");
    float_dtype(any_sin, "sin");
    check_shape(any_sin, "sin", any_cos.sizes());
    const int64_t width = x.size(-1);
    channels = any_cos.size(-1);
    TORCH_CHECK(channels % 2 == 0, "cos must have an even number of channels, got ", channels);
    TORCH_CHECK(channels <= width, "cos has ", channels, " channels, but ", name, " has only ",
                width);
    TORCH_CHECK(0 <= offset && offset <= width - channels, "offset must be between 0 and ",
                width - channels, ", got ", offset);
    check_broadcasts_to(any_cos, "cos", with_last_size(x, channels));
    dtype = c10::promoteTypes(any_cos.scalar_type(), any_sin.scalar_type());
    // Tables with no channels have no address to step from, and are never read.
    if (channels == 0) return;
    cos = with_dense_rows(any_cos, channels);
    sin = with_dense_rows(any_sin, channels);
  }

  Tensor cos, sin;
  int64_t channels;
  at::ScalarType dtype;
};

template <bool Transposed>
Tensor rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved,
              int64_t offset) {
  const char* const name = Transposed ? "grad" : "x";
  rows::check_rows(x, name);
  const Tables tables(x, name, cos, sin, offset);
  Tensor out = empty_rows(x, c10::promoteTypes(x.scalar_type(), tables.dtype));
  const cpu::Rotation rotation{offset, tables.channels, interleaved, Transposed};
  const Walk walk({out, with_dense_rows(x, x.size(-1)), tables.cos, tables.sin});
  run_flushing({x, cos, sin}, {out}, [&] {
    walk.visit_in_parallel(1, [&](cpu::Extent extent, const Walk::Operands& at) {
      PYPTO_LOOP(rope)(rotation, extent, at[1], at[2], at[3], at[0]);
    });
  });
  return out;
}

// The queries or the keys of qk_norm_rope. Each block passes from one loop to the other in cache.
class NormedHeads {
 public:
  NormedHeads(const Tensor& x, const char* name, const Tensor& weight, const char* weight_name,
              const Tensor& cos, const Tensor& sin, double eps, std::string_view style)
      : x_(x),
        width_((rows::check_rows(x, name), x.size(-1))),
        norm_(width_, x.scalar_type(), weight, weight_name, eps, style,
              cos.scalar_type() == at::kDouble || sin.scalar_type() == at::kDouble),
        tables_(x, name, cos, sin, 0),
        dtype_(c10::promoteTypes(norm_.normed_dtype(), tables_.dtype)) {}

  Tensor forward() const {
    Tensor out = empty_rows(x_, dtype_);
    const cpu::Rotation rotation{0, tables_.channels, false, false};
    const Walk walk({out, with_dense_rows(x_, width_), tables_.cos, tables_.sin});
    run_flushing({x_, norm_.weight(), tables_.cos, tables_.sin, 1 / norm_.eps()}, {out}, [&] {
      walk.in_parallel(2, [&](int64_t begin, int64_t end) {
        const rows::Scratch normed(walk.block(), norm_.normed_dtype());
        walk.visit(begin, end, [&](cpu::Extent extent, const Walk::Operands& at) {
          norm_.forward(extent, at[1], {}, normed.rows());
          PYPTO_LOOP(rope)(rotation, extent, normed.rows(), at[2], at[3], at[0]);
        });
      });
    });
    return out;
  }

  void check_grad(const Tensor& grad, const char* name) const {
    rows::check_grad(grad, name, x_, dtype_);
  }

  // The gradients of x and of the weight.
  std::pair<Tensor, Tensor> backward(const Tensor& grad) const {
    const Tensor grad_x = empty_rows(x_, x_.scalar_type());
    const cpu::Rotation rotation{0, tables_.channels, false, true};
    const Walk walk({grad_x, with_dense_rows(grad, width_), with_dense_rows(x_, width_),
                     tables_.cos, tables_.sin});
    const auto operands = [&](cpu::Extent extent, const Walk::Operands& at, cpu::Rows unrotated) {
      PYPTO_LOOP(rope)(rotation, extent, at[1], at[3], at[4], unrotated);
      return cpu::NormGradients{.grad = unrotated, .x = at[2], .grad_x = at[0]};
    };
    Tensor grad_weight;
    run_flushing({grad, x_, norm_.weight(), tables_.cos, tables_.sin, 1 / norm_.eps()},
                 {grad_x, grad_weight},
                 [&] { grad_weight = norm_.backward(walk, dtype_, operands); });
    return {grad_x, grad_weight};
  }

 private:
  const Tensor& x_;
  int64_t width_;
  rms_norm::Norm norm_;
  Tables tables_;
  at::ScalarType dtype_;
};

std::tuple<Tensor, Tensor> qk_forward(const Tensor& q, const Tensor& k, const Tensor& q_weight,
                                      const Tensor& k_weight, const Tensor& cos, const Tensor& sin,
                                      double eps, std::string_view style) {
  const NormedHeads queries(q, "q", q_weight, "q_weight", cos, sin, eps, style);
  const NormedHeads keys(k, "k", k_weight, "k_weight", cos, sin, eps, style);
  return {queries.forward(), keys.forward()};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> qk_backward(const Tensor& grad_q, const Tensor& grad_k,
                                                       const Tensor& q, const Tensor& k,
                                                       const Tensor& q_weight,
                                                       const Tensor& k_weight, const Tensor& cos,
                                                       const Tensor& sin, double eps,
                                                       std::string_view style) {
  const NormedHeads queries(q, "q", q_weight, "q_weight", cos, sin, eps, style);
  const NormedHeads keys(k, "k", k_weight, "k_weight", cos, sin, eps, style);
  queries.check_grad(grad_q, "grad_q");
  keys.check_grad(grad_k, "grad_k");
  const auto [for_q, for_q_weight] = queries.backward(grad_q);
  const auto [for_k, for_k_weight] = keys.backward(grad_k);
  return {for_q, for_k, for_q_weight, for_k_weight};
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("rope", rotate<false>);
  m.impl("_rope_backward", rotate<true>);
  m.impl("qk_norm_rope", qk_forward);
  m.impl("_qk_norm_rope_backward", qk_backward);
}

}  // namespace pypto_ops::rope
