// The parts of `attention` that are left to ATen's flash kernel, which has the matrix units.
#pragma once

#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include "ops/attention/attention_jobs.h"
#include "ops/attention/attention_problem.h"
#include "ops/shared/matrix_units.h"

namespace pypto_ops::attention {

// With fewer keys than fill a register, ATen's kernel turns a row of NaN into zeros.
constexpr int64_t kFewestAtenKeys = 16;

// ATen's kernel scales after its causal mask, whose -inf only a positive scale preserves. Its
// gradient is wrong for a row whose every key has a huge negative bias.
inline bool suits_aten(const Problem& problem, const Part& part, bool for_backward) {
  const cpu::AttentionArgs& args = part.args;
  const bool is_additive = problem.mask.defined() && args.mask_dtype != cpu::DType::u8;
  const bool is_plain =
      !args.window && !args.sinks && !args.softcap && !(args.is_causal && args.past);
  return has_matrix_units(problem.query.scalar_type()) && is_plain && part.rows() >= kManyRows &&
         args.keys >= kFewestAtenKeys && args.head_size == args.value_size &&
         float(args.scale) > 0 && !(for_backward && is_additive);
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

// Puts a part's result into `whole`, or in its place if it has the very same layout.
inline void deliver(Tensor& whole, const Tensor& share, const Tensor& result) {
  if (result.sizes() == whole.sizes() && result.strides() == whole.strides()) {
    whole = result;
  } else {
    share.copy_(result);
  }
}

inline void aten_forward(const Problem& problem, const Part& part, Results& results) {
  const auto [out, logsumexp] = at::_scaled_dot_product_flash_attention_for_cpu(
      part.of_queries(problem.query), part.of_keys(problem.key), part.of_keys(problem.value), 0,
      part.args.is_causal, aten_mask(problem, part), part.args.scale);
  deliver(results.out, part.of_queries(results.out), out);
  if (results.top.defined()) {
    part.of_queries(results.top).copy_(logsumexp);
    part.of_queries(results.total).fill_(1);
  }
}

inline void aten_backward(const Problem& problem, const Part& part, const Tensor& grad,
                          const Results& kept, std::array<Tensor, 3>& grads) {
  const Tensor logsumexp =
      part.of_queries(kept.top).add(part.of_queries(kept.total).clamp_min(1).log());
  const auto [dq, dk, dv] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      part.of_queries(grad), part.of_queries(problem.query), part.of_keys(problem.key),
      part.of_keys(problem.value), with_contiguous_rows(part.of_queries(kept.out)), logsumexp, 0,
      part.args.is_causal, aten_mask(problem, part), part.args.scale);
  deliver(grads[0], part.of_queries(grads[0]), dq);
  deliver(grads[1], part.of_keys(grads[1]), dk);
  deliver(grads[2], part.of_keys(grads[2]), dv);
}

}  // namespace pypto_ops::attention
