#include <ATen/ops/sum.h>

#include <deque>

#include "ops/attention/attention_aten.h"
#include "ops/shared/flushing.h"

namespace pypto_ops::attention {

Results attend(const Problem& problem, bool for_backward) {
  Results results = problem.empty_results(for_backward);
  const auto run = [&] {
    ForwardJobs jobs;
    for (const Part& part : problem.parts) {
      if (!for_backward && suits_aten(problem, part)) {
        aten_forward(problem, part, results.out);
        continue;
      }
      const int64_t splits = for_backward ? 1 : splits_for(part.args);
      jobs.emplace_back(part.args, part.place(results.out), splits, problem.parts.size() - 1);
      jobs.back().output.top = part.place(results.top);
      jobs.back().output.total = part.place(results.total);
    }
    run_and_merge(jobs);
  };
  problem.run_forward(results, run);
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

// Writes the gradients of query, key and value. `sink_grads` is optional.
void find_gradients(const Problem& problem, const Tensor& grad, const Results& kept,
                    const std::array<Tensor, 3>& grads, const Tensor& sink_grads) {
  double cost = 0;
  for (const Part& part : problem.parts) cost += part.args.cost();
  std::deque<BackwardJob> jobs;
  std::deque<SharedSums> shared;
  for (const Part& part : problem.parts) {
    const int64_t rows = part.tasks(kStripRows) < kEnoughTasks ? kStripRows / 2 : kStripRows;
    BackwardJob& job =
        jobs.emplace_back(part.args, part.gradients(grad, kept, grads[0], rows), part.heads());
    job.grads.key = part.place(grads[1]), job.grads.value = part.place(grads[2]);
    job.grads.sinks = part.place(sink_grads);
    // Whole heads keep their sums in one core's cache, so they are split only if threads would
    // idle.
    const int64_t threads = at::get_num_threads();
    if (part.heads() % threads == 0 || part.args.cost() * 4 * threads <= cost * part.heads()) {
      continue;
    }
    job.tasks = part.tasks(rows);
    shared.emplace_back(part.args, problem.sum_type());
    shared.back().start_queue(part.heads(), job.tasks / part.heads());
    shared.back().join(job, 0);
  }
  run_all(jobs);
}

// Without `out`, `top` and `total`, the forward runs again.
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
  const Tensor sink_grads =
      kTrainsSinks ? zeros(problem.rows_shape(), problem.sum_type()) : Tensor();
  const Results kept = given ? *given : attend(problem, true);
  const Tensor dq = empty_by_token(query), dk = empty_by_token(key), dv = empty_by_token(value);
  if (problem.parts.empty()) {
    dq.zero_(), dk.zero_(), dv.zero_();
  } else {
    const Tensor dense_grad = with_contiguous_rows(grad);
    problem.run_backward(grad, kept, {dq, dk, dv, sink_grads}, [&] {
      find_gradients(problem, dense_grad, kept, {dq, dk, dv}, sink_grads);
    });
  }
  if constexpr (kTrainsSinks) {
    return std::tuple{dq, dk, dv, at::sum(sink_grads, {0, 2}).to(sinks->scalar_type())};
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
