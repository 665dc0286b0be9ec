// The calls of `attention` that go to ATen's flash kernel, which uses the matrix units.
//
// Training never does. ATen's backward takes each row's mean gradient from the rounded result,
// which ruins the gradients of query and key if the values have a large mean or the softmax is
// sharp. Our backward must recompute the very scores of the forward, so that is ours too.
#pragma once

#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include "ops/attention/attention_jobs.h"
#include "ops/attention/attention_problem.h"
#include "ops/shared/processor.h"

namespace pypto_ops::attention {

// With fewer keys than fill a register, ATen's kernel turns a row of NaN into zeros.
constexpr int64_t kFewestAtenKeys = 16;

// ATen's kernel scales after its causal mask, whose -inf only a positive scale preserves.
inline bool suits_aten(const Problem& problem, const Part& part) {
  const cpu::AttentionArgs& args = part.args;
  const bool is_plain =
      !args.window && !args.sinks && !args.softcap && !(args.is_causal && args.past);
  return has_matrix_units(problem.query.scalar_type()) && is_plain && part.rows() >= kManyRows &&
         args.keys >= kFewestAtenKeys && args.head_size == args.value_size && float(args.scale) > 0;
}

// ATen's kernel takes an additive mask of four axes, with its keys side by side.
inline OptionalTensor aten_mask(const Problem& problem, const Part& part) {
  if (!problem.mask.defined()) return std::nullopt;
  Tensor bias = part.of_queries(problem.mask).narrow(3, part.first_token, part.args.keys);
  for (int64_t axis = 0; axis < 3; ++axis) {
    if (bias.stride(axis) == 0) bias = bias.narrow(axis, 0, 1);
  }
  if (bias.scalar_type() == at::kBool) {
    bias = at::where(bias, at::scalar_tensor(0, problem.query.options()),
                     at::scalar_tensor(-INFINITY, problem.query.options()));
  }
  return with_contiguous_rows(bias);
}

// Writes the part's share of `out`, or replaces `out` by a result that has the very same layout.
inline void aten_forward(const Problem& problem, const Part& part, Tensor& out) {
  const Tensor result = std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(
      part.of_queries(problem.query), part.of_keys(problem.key), part.of_keys(problem.value), 0,
      part.args.is_causal, aten_mask(problem, part), part.args.scale));
  if (result.sizes() == out.sizes() && result.strides() == out.strides()) {
    out = result;
  } else {
    part.of_queries(out).copy_(result);
  }
}

}  // namespace pypto_ops::attention
