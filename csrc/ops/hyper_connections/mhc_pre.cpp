#include "ops/hyper_connections/mhc.h"
#include "ops/hyper_connections/sinkhorn.h"

namespace pypto_ops::mhc::pre {

// Calls body(cpu::Range) in parallel on runs of whole groups out of `count` items.
template <class Body>
void for_groups(int64_t count, int64_t group, int64_t item_cost, Body body) {
  parallel_for(0, at::divup(count, group), grain(group * item_cost),
               [&](int64_t begin, int64_t end) {
                 body(cpu::Range{begin * group, std::min(end * group, count)});
               });
}

struct Inputs {
  Inputs(const Tensor& streams, const Tensor& weight, const Tensor& bias, const Tensor& scale,
         int64_t num_iters, double eps, double norm_eps)
      : s(streams),
        weight(operand(weight, "weight", {rows, s.n * s.hidden},
                       weight.scalar_type() == s.dtype ? s.dtype : s.wide)),
        bias(operand(bias, "bias", {rows}, s.wide)),
        scale(operand(scale, "scale", {3}, s.wide)),
        args{.streams = s.args,
             .weight = this->weight.const_data_ptr(),
             .weight_dtype = float_dtype(this->weight, "weight"),
             .bias = this->bias.const_data_ptr(),
             .scale = this->scale.const_data_ptr(),
             .rows = rows,
             .num_iters = num_iters,
             .eps = eps,
             .norm_eps = norm_eps,
             .products = products.mutable_data_ptr()} {
    sinkhorn::check_rounds(s.n, "streams", num_iters, eps);
    TORCH_CHECK(0 <= norm_eps && norm_eps <= std::numeric_limits<float>::max(),
                "norm_eps must be finite and not negative, got ", norm_eps);
  }

  // With few tokens the time goes into reading the weight, so the threads share out its rows.
  void project() const {
    const auto loop = PYPTO_LOOP(mhc_project);
    const int64_t cost = s.n * s.hidden / 4;  // A multiply-add is cheap beside a load and a store.
    if (s.tokens / cpu::kMhcTokenGroup < rows / cpu::kMhcRowGroup) {
      for_groups(rows, cpu::kMhcRowGroup, s.tokens * cost,
                 [&](cpu::Range part) { loop(args, {0, s.tokens}, part); });
    } else {
      for_groups(s.tokens, cpu::kMhcTokenGroup, rows * cost,
                 [&](cpu::Range part) { loop(args, part, {0, rows}); });
    }
  }

  const Streams s;
  const int64_t rows = s.n * (s.n + 2);
  const Tensor weight, bias, scale, products = empty({s.tokens, rows + 1}, s.wide);
  const cpu::MhcPreArgs args;
};

std::tuple<Tensor, Tensor, Tensor> forward(const Tensor& streams, const Tensor& weight,
                                           const Tensor& bias, const Tensor& scale,
                                           int64_t num_iters, double eps, double norm_eps) {
  const Inputs in(streams, weight, bias, scale, num_iters, eps, norm_eps);
  const Streams& s = in.s;
  const Tensor post = empty(s.per_token({s.n}), s.wide);
  const Tensor comb = empty(s.per_token({s.n, s.n}), s.wide);
  const Tensor collapsed = empty(s.per_token({s.hidden}), s.dtype);
  const cpu::MhcPreResults results{post.mutable_data_ptr(), comb.mutable_data_ptr(),
                                   collapsed.mutable_data_ptr()};
  run_flushing(
      {streams, weight, scale, Factor::term(bias), 1 / eps, 1 / norm_eps}, {post, comb, collapsed},
      [&] {
        in.project();
        s.for_tokens([&](cpu::Range tokens) { PYPTO_LOOP(mhc_gates)(in.args, results, tokens); });
      });
  return {post, comb, collapsed};
}

// Threads share out the channels, so the weight's gradient needs no sum across them.
void project_backward(const Inputs& in, const cpu::MhcPreGrads& grads) {
  constexpr int64_t kChannels = 128;  // A piece of the weight stays in the L1 cache.
  const int64_t hidden = in.s.hidden, pieces = at::divup(hidden, kChannels);
  const int64_t cost = in.s.tokens * in.rows * std::min(hidden, kChannels) / 2;
  parallel_for(0, in.s.n * pieces, grain(cost), [&](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t first = piece % pieces * kChannels;
      const cpu::Range channels{first, std::min(first + kChannels, hidden)};
      PYPTO_LOOP(mhc_project_backward)(in.args, grads, piece / pieces, channels);
    }
  });
}

Gradients backward(const Tensor& grad_post, const Tensor& grad_comb, const Tensor& grad_collapsed,
                   const Tensor& streams, const Tensor& weight, const Tensor& bias,
                   const Tensor& scale, int64_t num_iters, double eps, double norm_eps) {
  const Inputs in(streams, weight, bias, scale, num_iters, eps, norm_eps);
  const Streams& s = in.s;
  const Tensor post = gradient(grad_post, "grad_post", s.per_token({s.n}), s.wide);
  const Tensor comb = gradient(grad_comb, "grad_comb", s.per_token({s.n, s.n}), s.wide);
  const Tensor collapsed =
      gradient(grad_collapsed, "grad_collapsed", s.per_token({s.hidden}), s.dtype);
  const Tensor logits = empty({s.tokens, in.rows}, s.wide), pre = empty({s.tokens, s.n}, s.wide);
  const Tensor products = empty(in.products.sizes(), s.wide);
  const Tensor grad_streams = empty(streams.sizes(), s.dtype);
  const Tensor grad_weight = empty(weight.sizes(), s.wide);
  const Tensor grad_bias = empty({in.rows}, s.wide), grad_scale = empty({3}, s.wide);
  const cpu::MhcPreGrads grads{.post = post.const_data_ptr(),
                               .comb = comb.const_data_ptr(),
                               .collapsed = collapsed.const_data_ptr(),
                               .logits = logits.mutable_data_ptr(),
                               .products = products.mutable_data_ptr(),
                               .pre = pre.mutable_data_ptr(),
                               .streams = grad_streams.mutable_data_ptr(),
                               .weight = grad_weight.mutable_data_ptr(),
                               .bias = grad_bias.mutable_data_ptr(),
                               .scale = grad_scale.mutable_data_ptr()};
  run_flushing({grad_collapsed, grad_post, grad_comb, streams, weight, scale, Factor::term(bias),
                1 / eps, 1 / norm_eps},
               {grad_streams, grad_weight, grad_bias, grad_scale}, [&] {
                 in.project();
                 s.for_tokens([&](cpu::Range tokens) {
                   PYPTO_LOOP(mhc_gates_backward)(in.args, grads, tokens);
                 });
                 project_backward(in, grads);
                 on_this_thread([&] { PYPTO_LOOP(mhc_affine_backward)(in.args, grads); });
               });
  return {grad_streams, converted(grad_weight, weight.scalar_type()),
          converted(grad_bias, bias.scalar_type()), converted(grad_scale, scale.scalar_type())};
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("mhc_pre", forward);
  m.impl("_mhc_pre_backward", backward);
}

}  // namespace pypto_ops::mhc::pre
