#include "ops/hyper_connections/mhc.h"

namespace pypto_ops::mhc::post {

struct Inputs {
  Inputs(const Tensor& x, const Tensor& streams, const Tensor& post, const Tensor& comb)
      : s(streams),
        x(operand(x, "x", s.per_token({s.hidden}), s.dtype)),
        post(operand(post, "post", s.per_token({s.n}), s.wide)),
        comb(operand(comb, "comb", s.per_token({s.n, s.n}), s.wide)) {}

  const Streams s;
  const Tensor x, post, comb;
  const cpu::MhcPostArgs args{s.args, x.const_data_ptr(), post.const_data_ptr(),
                              comb.const_data_ptr()};
};

Tensor forward(const Tensor& x, const Tensor& streams, const Tensor& post, const Tensor& comb) {
  const Inputs in(x, streams, post, comb);
  Tensor result = empty(streams.sizes(), in.s.dtype);
  void* const data = result.mutable_data_ptr();
  run_flushing({streams, comb, x, post}, {result}, [&] {
    in.s.for_tokens([&](cpu::Range tokens) { PYPTO_LOOP(mhc_post)(in.args, data, tokens); });
  });
  return result;
}

Gradients backward(const Tensor& grad, const Tensor& x, const Tensor& streams, const Tensor& post,
                   const Tensor& comb) {
  const Inputs in(x, streams, post, comb);
  const Streams& s = in.s;
  const Tensor grad_result = gradient(grad, "grad", streams.sizes(), s.dtype);
  const Tensor grad_x = empty(x.sizes(), s.dtype), grad_streams = empty(streams.sizes(), s.dtype);
  const Tensor grad_post = empty(post.sizes(), s.wide), grad_comb = empty(comb.sizes(), s.wide);
  const cpu::MhcPostGrads grads{.result = grad_result.const_data_ptr(),
                                .x = grad_x.mutable_data_ptr(),
                                .streams = grad_streams.mutable_data_ptr(),
                                .post = grad_post.mutable_data_ptr(),
                                .comb = grad_comb.mutable_data_ptr()};
  run_flushing({grad, x, streams, post, comb}, {grad_x, grad_streams, grad_post, grad_comb}, [&] {
    s.for_tokens([&](cpu::Range tokens) { PYPTO_LOOP(mhc_post_backward)(in.args, grads, tokens); });
  });
  return {converted(grad_x, x.scalar_type()), grad_streams,
          converted(grad_post, post.scalar_type()), converted(grad_comb, comb.scalar_type())};
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("mhc_post", forward);
  m.impl("_mhc_post_backward", backward);
}

}  // namespace pypto_ops::mhc::post
