#include <deque>

#include "ops/attention_aten.h"
#include "ops/flushing.h"

namespace pypto_ops::attention {

// Backward sums over strips of rows, whose size does not depend on the threads either.
constexpr int64_t kStripRows = 96;

struct BackwardJob {
  const cpu::AttentionArgs& args;
  int64_t tasks;
  std::atomic<int64_t> next = 0;
  cpu::AttentionGradients grads;
  Tensor sums;
  std::vector<std::atomic<int32_t>> turns;

  // `cost` is that of all the parts together.
  BackwardJob(const Problem& problem, const Part& part, const Tensor& grad, const Results& kept,
              const std::array<Tensor, 3>& results, double cost)
      : args(part.args),
        tasks(part.heads()),
        grads{.out = part.place(grad),
              .top = part.place(kept.top),
              .total = part.place(kept.total),
              .query = part.place(results[0]),
              .key = part.place(results[1]),
              .value = part.place(results[2]),
              .strip_rows = part.tasks(kStripRows) < kEnoughTasks ? kStripRows / 2 : kStripRows,
              .sums = nullptr,
              .turns = nullptr} {
    // Whole heads keep their sums in one core's cache, so they are split only if threads would
    // idle.
    const int64_t threads = at::get_num_threads();
    if (part.heads() % threads == 0 || args.cost() * 4 * threads <= cost * part.heads()) return;
    turns = decltype(turns)(part.heads() * at::divup(args.keys, cpu::kKeyBlock));
    sums = empty({part.heads(), args.keys, args.head_size + args.value_size}, problem.sum_type());
    grads.sums = sums.zero_().mutable_data_ptr();
    grads.turns = turns.data();
    tasks = part.tasks(grads.strip_rows);
  }

  void run() { PYPTO_LOOP(attention_backward)(args, grads, next); }
};

Results attend(const Problem& problem, bool for_backward) {
  Results results;
  results.out = empty_by_token(problem.out_shape(), problem.query.scalar_type());
  if (for_backward) {
    results.top = empty(problem.rows_shape(), problem.sum_type());
    results.total = empty(problem.rows_shape(), problem.sum_type());
  }
  if (problem.parts.empty()) {
    for (const Tensor& each : {results.out, results.top, results.total}) {
      if (each.defined()) each.zero_();
    }
  }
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
               const OptionalTensor& offsets) {
  return attend({query, key, value, mask, is_causal, scale, offsets}, false).out;
}

std::tuple<Tensor, Tensor, Tensor> forward_for_backward(const Tensor& query, const Tensor& key,
                                                        const Tensor& value,
                                                        const OptionalTensor& mask, bool is_causal,
                                                        std::optional<double> scale,
                                                        const OptionalTensor& offsets) {
  const auto [out, top, total] = attend({query, key, value, mask, is_causal, scale, offsets}, true);
  return {out, top, total};
}

// What the forward left. If the caller gives none of it, the forward runs again.
Results checked_results(const Problem& problem, const OptionalTensor& out,
                        const OptionalTensor& top, const OptionalTensor& total) {
  TORCH_CHECK(out.has_value() == top.has_value() && out.has_value() == total.has_value(),
              "out, top and total must be given together");
  if (!out) return attend(problem, true);
  check_dtype(*out, "out", problem.query.scalar_type());
  check_shape(*out, "out", problem.out_shape());
  for (const auto& [tensor, name] : {std::pair{&*top, "top"}, {&*total, "total"}}) {
    check_dtype(*tensor, name, problem.sum_type());
    check_shape(*tensor, name, problem.rows_shape());
  }
  return {*out, *top, *total};
}

std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad, const Tensor& query,
                                            const Tensor& key, const Tensor& value,
                                            const OptionalTensor& mask, bool is_causal,
                                            std::optional<double> scale, const OptionalTensor& out,
                                            const OptionalTensor& top, const OptionalTensor& total,
                                            const OptionalTensor& offsets) {
  const Problem problem(query, key, value, mask, is_causal, scale, offsets);
  check_dtype(grad, "grad", query.scalar_type());
  check_shape(grad, "grad", problem.out_shape());
  const Results kept = checked_results(problem, out, top, total);
  const Tensor out_grad = with_contiguous_rows(grad);
  std::array grads{empty_by_token(query), empty_by_token(key), empty_by_token(value)};
  if (problem.parts.empty()) return {grads[0].zero_(), grads[1].zero_(), grads[2].zero_()};

  double cost = 0;
  for (const Part& part : problem.parts) cost += part.args.cost();
  const MayFlush flush({grad, query, key, value, problem.parts[0].args.scale});
  std::deque<BackwardJob> jobs;
  for (const Part& part : problem.parts) {
    if (suits_aten(problem, part, true)) {
      aten_backward(problem, part, out_grad, kept, grads);
    } else {
      jobs.emplace_back(problem, part, out_grad, kept, grads, cost);
    }
  }
  run_all(jobs);
  return {grads[0], grads[1], grads[2]};
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("attention", forward);
  m.impl("_attention_forward", forward_for_backward);
  m.impl("_attention_backward", backward);
}

}  // namespace pypto_ops::attention
