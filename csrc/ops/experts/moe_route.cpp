#include "cpu/experts/moe_route.h"

#include "ops/experts/moe.h"
#include "ops/products/products.h"

namespace pypto_ops::moe {

Tensor checked_experts(const Tensor& experts, int64_t count) {
  Tensor dense = experts.contiguous();
  for (const int64_t expert : c10::ArrayRef(dense.const_data_ptr<int64_t>(), dense.numel())) {
    TORCH_CHECK(0 <= expert && expert < count, "experts must be from 0 to ", count - 1, ", got ",
                expert);
  }
  return dense;
}

}  // namespace pypto_ops::moe

namespace pypto_ops::moe_route {

// The work for each logit, with an addition as 1.
constexpr int64_t kCost = 20;

void check(const Tensor& logits, int64_t top_k, std::string_view scoring) {
  float_dtype(logits, "logits");
  TORCH_CHECK(logits.dim() >= 1, "logits must have shape [..., experts], got []");
  TORCH_CHECK(1 <= top_k && top_k <= logits.size(-1), "top_k must be between 1 and the ",
              logits.size(-1), " experts, got ", top_k);
  TORCH_CHECK(scoring == "softmax" || scoring == "sigmoid",
              R"(scoring must be "softmax" or "sigmoid", got ")", scoring, '"');
}

void check_groups(int64_t count, int64_t top_k, int64_t groups, int64_t top_groups,
                  int64_t group_top) {
  TORCH_CHECK(groups >= 1 && count % groups == 0, "groups must divide the ", count,
              " experts, got ", groups);
  const int64_t size = count / groups;
  TORCH_CHECK(top_groups <= groups && top_groups >= at::divup(top_k, size),
              "top_groups must be at most ", groups, " and hold ", top_k, " experts, got ",
              top_groups);
  TORCH_CHECK(group_top == 1 || group_top == 2, "group_top must be 1 or 2, got ", group_top);
  TORCH_CHECK(top_groups == groups || group_top <= size,
              "group_top must be 1 for groups of one expert, got ", group_top);
}

// The most that renormalising multiplies by. Only sigmoids can all be tiny.
double largest_quotient(const cpu::Routing& routing) {
  return routing.sigmoid && routing.renormalize ? 1 / cpu::kRoutingEps : 1;
}

std::tuple<Tensor, Tensor> forward(const Tensor& logits, int64_t top_k, std::string_view scoring,
                                   bool renormalize, const OptionalTensor& optional_bias,
                                   int64_t groups, int64_t top_groups, int64_t group_top) {
  check(logits, top_k, scoring);
  const int64_t count = logits.size(-1);
  check_groups(count, top_k, groups, top_groups, group_top);
  Tensor bias = optional_bias.value_or(Tensor());
  if (bias.defined()) {
    float_dtype(bias, "bias");
    check_shape(bias, "bias", {count});
    // An fp64 bias would make the sums fp64, and could then break a tie that fp32 has.
    if (bias.scalar_type() == at::kDouble && logits.scalar_type() != at::kDouble) {
      bias = bias.to(at::kFloat);
    }
    bias = bias.contiguous();
  }
  const at::DimVector shape = with_last_size(logits, top_k);
  const Tensor weights = empty(shape, logits.scalar_type()), experts = empty(shape, at::kLong);
  const Tensor dense = as_dense_rows(logits);
  const cpu::Routing routing{rows_of(dense), count,  top_k,      scoring == "sigmoid",
                             renormalize,    groups, top_groups, group_top};
  int64_t* const chosen = experts.mutable_data_ptr<int64_t>();
  run_flushing(
      {Factor::term(logits), Factor::term(bias), largest_quotient(routing)}, {weights}, [&] {
        parallel_for(
            0, logits.numel() / count, grain(kCost * count), [&](int64_t begin, int64_t end) {
              PYPTO_LOOP(moe_route)(routing, rows_of(bias), begin, end, rows_of(weights), chosen);
            });
      });
  return {weights, experts};
}

Tensor backward(const Tensor& grad, const Tensor& logits, const Tensor& experts,
                std::string_view scoring, bool renormalize) {
  TORCH_CHECK(experts.dim() >= 1, "experts must have shape [..., top_k], got []");
  const int64_t top_k = experts.size(-1);
  check(logits, top_k, scoring);
  check_dtype(experts, "experts", at::kLong);
  check_shape(experts, "experts", with_last_size(logits, top_k));
  check_dtype(grad, "grad", logits.scalar_type());
  check_shape(grad, "grad", experts.sizes());
  const int64_t count = logits.size(-1);
  const Tensor chosen = moe::checked_experts(experts, count);
  const Tensor dense = as_dense_rows(logits), dense_grad = as_dense_rows(grad);
  const Tensor out = empty(logits.sizes(), logits.scalar_type());
  const cpu::Routing routing{rows_of(dense), count, top_k, scoring == "sigmoid", renormalize};
  run_flushing({grad, Factor::term(logits), largest_quotient(routing)}, {out}, [&] {
    parallel_for(0, logits.numel() / count, grain(kCost * count), [&](int64_t begin, int64_t end) {
      PYPTO_LOOP(moe_route_backward)(routing, rows_of(dense_grad), chosen.const_data_ptr<int64_t>(),
                                     begin, end, rows_of(out));
    });
  });
  return out;
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("moe_route", forward);
  m.impl("_moe_route_backward", backward);
}

}  // namespace pypto_ops::moe_route
