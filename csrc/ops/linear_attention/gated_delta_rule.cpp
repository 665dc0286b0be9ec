#include "ops/linear_attention/gated_delta_rule.h"

#include "ops/shared/flushing.h"
#include "ops/shared/offsets.h"
#include "ops/shared/strided.h"

namespace pypto_ops::gated_delta_rule {

void check_heads(const Tensor& x, const char* name) {
  TORCH_CHECK(x.dim() == 4, name, " must have shape [batch, tokens, heads, size], got ", x.sizes());
  TORCH_CHECK(x.size(2) >= 1, name, " must have at least one head");
  TORCH_CHECK(1 <= x.size(3) && x.size(3) <= kLargestHead, name, " must have heads of size 1 to ",
              kLargestHead, ", got ", x.size(3));
}

// The checked arguments.
struct Call {
  Call(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta,
       const OptionalTensor& initial_state, bool l2norm, const OptionalTensor& offsets) {
    state_dtype = float_dtype(q, "q") == cpu::DType::f64 ? at::kDouble : at::kFloat;
    check_heads(q, "q");
    check_dtype(k, "k", q.scalar_type());
    check_shape(k, "k", q.sizes());
    check_dtype(v, "v", q.scalar_type());
    check_heads(v, "v");
    check_shape(v, "v", {q.size(0), q.size(1), v.size(2), v.size(3)});
    TORCH_CHECK(v.size(2) % k.size(2) == 0, "v has ", v.size(2),
                " heads, which is not a multiple of the ", k.size(2), " of k");
    check_shape(g, "g", v.sizes().slice(0, 3));
    check_shape(beta, "beta", v.sizes().slice(0, 3));
    documents.emplace(offsets, q.size(0), q.size(1));
    state_shape = {documents->size(), v.size(2), k.size(3), v.size(3)};
    if (initial_state) {
      float_dtype(*initial_state, "initial_state");
      check_shape(*initial_state, "initial_state", state_shape);
      dense_state = initial_state->to(state_dtype).contiguous();
    }
    inputs = {.q = strided(q, "q"),
              .k = strided(k, "k"),
              .v = strided(v, "v"),
              .g = strided(g, "g"),
              .beta = strided(beta, "beta"),
              .initial_state = initial_state ? dense_state.const_data_ptr() : nullptr,
              .tokens = q.size(1),
              .key_heads = k.size(2),
              .value_heads = v.size(2),
              .key_size = k.size(3),
              .value_size = v.size(3),
              .l2norm = l2norm,
              .offsets = documents->row(0),
              .documents = documents->per_row(),
              .offsets_step = documents->row_step()};
  }

  at::ScalarType state_dtype;
  std::array<int64_t, 4> state_shape;
  Tensor dense_state;
  std::optional<Documents> documents;
  cpu::DeltaInputs inputs;
};

void run(const cpu::DeltaInputs& in, const cpu::DeltaResults& results, int64_t batch) {
  const int64_t per_head = (in.value_size + cpu::kDeltaColumns - 1) / cpu::kDeltaColumns;
  parallel_for(
      0, batch * in.value_heads * per_head, grain(in.tokens * in.key_size * cpu::kDeltaColumns),
      [&](int64_t begin, int64_t end) { PYPTO_LOOP(gated_delta_rule)(in, results, begin, end); });
}

std::tuple<Tensor, Tensor> forward(const Tensor& q, const Tensor& k, const Tensor& v,
                                   const Tensor& g, const Tensor& beta,
                                   const OptionalTensor& initial_state, bool l2norm,
                                   const OptionalTensor& offsets) {
  const Call call(q, k, v, g, beta, initial_state, l2norm, offsets);
  Tensor out = empty(v.sizes(), v.scalar_type()), state = empty(call.state_shape, call.state_dtype);
  // A decaying state passes through the subnormal numbers. k both reads the state and writes it.
  run_flushing({v, q, k, k, beta, initial_state, Factor::term(g)}, {out, state}, [&] {
    run(call.inputs, {.out = strided(out, "out"), .state = state.mutable_data_ptr()}, v.size(0));
  });
  return {std::move(out), std::move(state)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> backward(
    const Tensor& grad_out, const Tensor& grad_state, const Tensor& q, const Tensor& k,
    const Tensor& v, const Tensor& g, const Tensor& beta, const OptionalTensor& initial_state,
    bool l2norm, const OptionalTensor& offsets) {
  const Call call(q, k, v, g, beta, initial_state, l2norm, offsets);
  const cpu::DeltaInputs& in = call.inputs;
  check_dtype(grad_out, "grad_out", v.scalar_type());
  check_shape(grad_out, "grad_out", v.sizes());
  check_dtype(grad_state, "grad_state", call.state_dtype);
  check_shape(grad_state, "grad_state", call.state_shape);

  const auto like = [](const Tensor& x) { return empty(x.sizes(), x.scalar_type()); };
  const Tensor dense_grad_state = grad_state.contiguous();
  const Tensor dq = like(q), dk = like(k), dv = like(v), dg = like(g), dbeta = like(beta);
  const Tensor dstate = like(grad_state);
  const cpu::DeltaGradients grads{.out = strided(grad_out, "grad_out"),
                                  .final_state = dense_grad_state.const_data_ptr(),
                                  .q = strided(dq, "q"),
                                  .k = strided(dk, "k"),
                                  .v = strided(dv, "v"),
                                  .g = strided(dg, "g"),
                                  .beta = strided(dbeta, "beta"),
                                  .initial_state = dstate.mutable_data_ptr()};
  // Without an initial state, nobody reads dstate, which has often decayed to nothing.
  const Tensor used_dstate = initial_state ? dstate : Tensor();
  run_flushing({grad_out, grad_state, q, k, k, v, beta, initial_state, Factor::term(g)},
               {dq, dk, dv, dg, dbeta, used_dstate}, [&] {
                 parallel_for(0, k.size(0) * in.key_heads,
                              grain(in.tokens * in.key_size * in.value_size),
                              [&](int64_t begin, int64_t end) {
                                PYPTO_LOOP(gated_delta_rule_backward)(in, grads, begin, end);
                              });
               });
  return {dq, dk, dv, dg, dbeta, dstate};
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("gated_delta_rule", forward);
  m.impl("_gated_delta_rule_backward", backward);
}

}  // namespace pypto_ops::gated_delta_rule
