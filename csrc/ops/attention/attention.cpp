#include <ATen/ops/sum.h>

#include <deque>

#include "ops/attention/attention_aten.h"
#include "ops/shared/flushing.h"

namespace pypto_ops::attention {

Results attend(const Problem& problem, bool for_backward) {
  Results results = problem.empty_results(for_backward);
  // Keys that score 87 below the best have subnormal weights.
  const MayFlush flush({problem.query, problem.key, problem.value});
  ForwardJobs jobs;
  for (const Part& part : problem.parts) {
    if (suits_aten(problem, part, for_backward)) {
      aten_forward(problem, part, results);
    } else {
      const int64_t splits = for_backward ? 1 : splits_for(part.args);
      jobs.emplace_back(part.args, part.place(results.out), splits, problem.parts.size() - 1);
      jobs.back().output.top = part.place(results.top);
      jobs.back().output.total = part.place(results.total);
    }
  }
  run_and_merge(jobs);
  return results;
}

Tensor forward(const Tensor& query, const Tensor& key, const Tensor& value,
               const OptionalTensor& mask, bool is_causal, std::optional<double> scale,
               const OptionalTensor& offsets, std::optional<int64_t> window,
               const OptionalTensor& sinks, std::optional<double> softcap) {
  const Options options{mask, is_causal, scale, offsets, window, sinks, softcap};
  return attend({query, key, value, options}, false).out;
}

std::tuple<Tensor, Tensor, Tensor> forward_for_backward(
    const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
    bool is_causal, std::optional<double> scale, const OptionalTensor& offsets,
    std::optional<int64_t> window, const OptionalTensor& sinks, std::optional<double> softcap) {
  const Options options{mask, is_causal, scale, offsets, window, sinks, softcap};
  const auto [out, top, total] = attend({query, key, value, options}, true);
  return {out, top, total};
}

// The gradients of query, key and value. `sink_shares` is optional.
std::array<Tensor, 3> gradients(const Problem& problem, const Tensor& grad, const Results& kept,
                                const Tensor& sink_shares) {
  const Tensor &query = problem.query, &key = problem.key, &value = problem.value;
  std::array grads{empty_by_token(query), empty_by_token(key), empty_by_token(value)};
  if (problem.parts.empty()) return {grads[0].zero_(), grads[1].zero_(), grads[2].zero_()};

  double cost = 0;
  for (const Part& part : problem.parts) cost += part.args.cost();
  const MayFlush flush({grad, query, key, value, problem.parts[0].args.scale});
  std::deque<BackwardJob> jobs;
  std::deque<SharedSums> shared;
  for (const Part& part : problem.parts) {
    if (suits_aten(problem, part, true)) {
      aten_backward(problem, part, grad, kept, grads);
      continue;
    }
    const int64_t rows = part.tasks(kStripRows) < kEnoughTasks ? kStripRows / 2 : kStripRows;
    BackwardJob& job =
        jobs.emplace_back(part.args, part.gradients(grad, kept, grads[0], rows), part.heads());
    job.grads.key = part.place(grads[1]), job.grads.value = part.place(grads[2]);
    job.grads.sinks = part.place(sink_shares);
    // Whole heads keep their sums in one core's cache, so they are split only if threads would
    // idle.
    const int64_t threads = at::get_num_threads();
    if (part.heads() % threads == 0 || part.args.cost() * 4 * threads <= cost * part.heads()) {
      continue;
    }
    job.tasks = part.tasks(rows);
    shared.emplace_back(part.args, problem.sum_type());
    shared.back().line_up(part.heads(), job.tasks / part.heads());
    shared.back().join(job, 0);
  }
  run_all(jobs);
  return grads;
}

// If the caller gives none of what the forward left, the forward runs again.
template <bool kTrainsSinks>
auto backward(const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
              const OptionalTensor& mask, bool is_causal, std::optional<double> scale,
              const OptionalTensor& out, const OptionalTensor& top, const OptionalTensor& total,
              const OptionalTensor& offsets, std::optional<int64_t> window,
              const OptionalTensor& sinks, std::optional<double> softcap) {
  TORCH_CHECK(!kTrainsSinks || (sinks && sinks->defined()), "sinks must be given");
  const Problem problem(query, key, value,
                        {mask, is_causal, scale, offsets, window, sinks, softcap});
  const std::optional<Results> given = problem.checked_results(grad, out, top, total);
  const Tensor shares = kTrainsSinks ? zeros(problem.rows_shape(), problem.sum_type()) : Tensor();
  const auto [dq, dk, dv] = gradients(problem, with_contiguous_rows(grad),
                                      given ? *given : attend(problem, true), shares);
  if constexpr (kTrainsSinks) {
    return std::tuple{dq, dk, dv, at::sum(shares, {0, 2}).to(sinks->scalar_type())};
  } else {
    return std::tuple{dq, dk, dv};
  }
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("attention", forward);
  m.impl("_attention_forward", forward_for_backward);
  m.impl("_attention_backward", backward<false>);
  m.impl("_attention_sinks_backward", backward<true>);
}

}  // namespace pypto_ops::attention
