// mix_streams and inject_streams.
#include "ops/hyper_connections/streams.h"

#include "cpu/hyper_connections/streams.h"
#include "ops/norms/rows.h"

namespace pypto_ops::streams {

using rows::Walk;

int64_t checked_width(const Tensor& streams, const char* name, int64_t count) {
  rows::check_rows(streams, name);
  TORCH_CHECK(count >= 1, "count must be at least 1, got ", count);
  TORCH_CHECK(streams.size(-1) > 0 && streams.size(-1) % count == 0, name,
              " must have shape [..., ", count, " * hidden], with hidden >= 1, got ",
              streams.sizes());
  return streams.size(-1) / count;
}

Tensor dense(const Tensor& operand) {
  return rows::with_dense_rows(operand, operand.size(-1));
}

int64_t check_mix(const Tensor& streams, const Tensor& logits, int64_t count) {
  const int64_t hidden = checked_width(streams, "streams", count);
  float_dtype(logits, "logits");
  check_shape(logits, "logits", streams.sizes());
  return hidden;
}

Tensor mix(const Tensor& streams, const Tensor& logits, int64_t count) {
  const int64_t hidden = check_mix(streams, logits, count);
  Tensor out = empty(with_last_size(streams, hidden), streams.scalar_type());
  const Walk walk({out, dense(streams), dense(logits)});
  run_flushing({streams, Factor::term(logits)}, {out}, [&] {
    walk.visit_in_parallel(3 * count, [&](cpu::Extent extent, const Walk::Operands& at) {
      PYPTO_LOOP(mix_streams)({extent.rows, count, hidden}, at[1], at[2], at[0]);
    });
  });
  return out;
}

std::tuple<Tensor, Tensor> mix_backward(const Tensor& grad, const Tensor& streams,
                                        const Tensor& logits, int64_t count) {
  const int64_t hidden = check_mix(streams, logits, count);
  check_dtype(grad, "grad", streams.scalar_type());
  check_shape(grad, "grad", with_last_size(streams, hidden));
  const Tensor grad_streams = empty(streams.sizes(), streams.scalar_type());
  const Tensor grad_logits = empty(streams.sizes(), logits.scalar_type());
  const Walk walk({grad_streams, grad_logits, dense(grad), dense(streams), dense(logits)});
  run_flushing({grad, streams, Factor::term(logits)}, {grad_streams, grad_logits}, [&] {
    walk.visit_in_parallel(4, [&](cpu::Extent extent, const Walk::Operands& at) {
      PYPTO_LOOP(mix_streams_backward)({extent.rows, count, hidden}, at[2], at[3], at[4], at[0],
                                       at[1]);
    });
  });
  return {grad_streams, grad_logits};
}

// The backward passes the streams' gradient as `streams`, under another `name`.
cpu::StreamExtent check_injection(const Tensor& x, const Tensor& streams, const char* name,
                                  const Tensor& weights) {
  float_dtype(weights, "weights");
  TORCH_CHECK(weights.dim() >= 1 && weights.size(-1) >= 1,
              "weights must have shape [..., count], with count >= 1, got ", weights.sizes());
  const int64_t count = weights.size(-1), hidden = checked_width(streams, name, count);
  check_shape(weights, "weights", with_last_size(streams, count));
  float_dtype(x, "x");
  check_shape(x, "x", with_last_size(streams, hidden));
  return {0, count, hidden};
}

Tensor inject(const Tensor& x, const Tensor& streams, const Tensor& weights) {
  const cpu::StreamExtent each = check_injection(x, streams, "streams", weights);
  Tensor out = empty(streams.sizes(), streams.scalar_type());
  const Walk walk({out, dense(x), dense(streams), dense(weights)});
  run_flushing({x, weights, Factor::term(streams)}, {out}, [&] {
    walk.visit_in_parallel(1, [&](cpu::Extent extent, const Walk::Operands& at) {
      PYPTO_LOOP(inject_streams)({extent.rows, each.count, each.hidden}, at[1], at[2], at[3],
                                 at[0]);
    });
  });
  return out;
}

std::tuple<Tensor, Tensor> inject_backward(const Tensor& grad, const Tensor& x,
                                           const Tensor& weights) {
  const cpu::StreamExtent each = check_injection(x, grad, "grad", weights);
  const Tensor grad_x = empty(x.sizes(), x.scalar_type());
  const Tensor grad_weights = empty(weights.sizes(), weights.scalar_type());
  const Walk walk({grad_x, grad_weights, dense(grad), dense(x), dense(weights)});
  run_flushing({grad, x, weights}, {grad_x, grad_weights}, [&] {
    walk.visit_in_parallel(2 * each.count, [&](cpu::Extent extent, const Walk::Operands& at) {
      PYPTO_LOOP(inject_streams_backward)({extent.rows, each.count, each.hidden}, at[2], at[3],
                                          at[4], at[0], at[1]);
    });
  });
  return {grad_x, grad_weights};
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("mix_streams", mix);
  m.impl("_mix_streams_backward", mix_backward);
  m.impl("inject_streams", inject);
  m.impl("_inject_streams_backward", inject_backward);
}

}  // namespace pypto_ops::streams
