#include <deque>

#include "ops/attention_aten.h"
#include "ops/flushing.h"

namespace pypto_ops::attention {

// Decoding has few tasks, so their keys are split. The splits do not depend on the number of
// threads, and so neither does the result.
constexpr int64_t kEnoughTasks = 64, kKeysPerSplit = 512;
// Backward sums over strips of rows, whose size does not depend on the threads either.
constexpr int64_t kStripRows = 96;

// A part's tasks, which the threads draw.
struct Job {
  const Part& part;
  int64_t tasks = 0;
  std::atomic<int64_t> next = 0;
};

struct ForwardJob : Job {
  cpu::AttentionOutput output;
  Tensor partials;

  // Each of the `other_parts` has at least one task to keep a thread busy.
  ForwardJob(const Problem& problem, const Part& part, const Results& results, int64_t other_parts)
      : Job{part},
        output{.out = part.place(results.out),
               .tile_rows = cpu::kAttentionRows,
               .splits = 1,
               .partials = nullptr,
               .top = part.place(results.top),
               .total = part.place(results.total)} {
    const cpu::AttentionArgs& args = part.args;
    if (part.rows() < kManyRows && !args.is_causal && !results.top.defined()) {
      output.splits =
          std::max<int64_t>(1, std::min(kEnoughTasks / part.heads(), args.keys / kKeysPerSplit));
    }
    // A row's result is the same in a tile of any size.
    while (output.tile_rows > cpu::kFewestAttentionRows &&
           part.tasks(output.tile_rows) * output.splits + other_parts < 2 * at::get_num_threads()) {
      output.tile_rows /= 2;
    }
    if (output.splits > 1) {
      partials = empty({part.heads(), part.rows(), output.splits, args.value_size + 2},
                       problem.sum_type());
      output.partials = partials.mutable_data_ptr();
    }
    tasks = part.tasks(output.tile_rows) * output.splits;
  }

  void run() { PYPTO_LOOP(attention)(part.args, output, next); }
};

struct BackwardJob : Job {
  cpu::AttentionGradients grads;
  Tensor sums;
  std::vector<std::atomic<int32_t>> turns;

  // `cost` is that of all the parts together.
  BackwardJob(const Problem& problem, const Part& part, const Tensor& grad, const Results& kept,
              const std::array<Tensor, 3>& results, double cost)
      : Job{part, part.heads()},
        grads{.out = part.place(grad),
              .top = part.place(kept.top),
              .total = part.place(kept.total),
              .query = part.place(results[0]),
              .key = part.place(results[1]),
              .value = part.place(results[2]),
              .strip_rows = part.tasks(kStripRows) < kEnoughTasks ? kStripRows / 2 : kStripRows,
              .sums = nullptr,
              .turns = nullptr} {
    const cpu::AttentionArgs& args = part.args;
    // Whole heads keep their sums in one core's cache, so they are split only if threads would
    // idle.
    const int64_t threads = at::get_num_threads();
    if (part.heads() % threads == 0 || part.cost() * 4 * threads <= cost * part.heads()) return;
    turns = decltype(turns)(part.heads() * at::divup(args.keys, cpu::kKeyBlock));
    sums = empty({part.heads(), args.keys, args.head_size + args.value_size}, problem.sum_type());
    grads.sums = sums.zero_().mutable_data_ptr();
    grads.turns = turns.data();
    tasks = part.tasks(grads.strip_rows);
  }

  void run() { PYPTO_LOOP(attention_backward)(part.args, grads, next); }
};

// A thread moves on as soon as a job has no task left to draw.
template <class Jobs>
void run_all(Jobs& jobs) {
  int64_t tasks = 0;
  double cost = 0;
  for (const Job& job : jobs) tasks += job.tasks, cost += job.part.cost();
  if (tasks == 0) return;
  parallel_for(0, tasks, grain(std::min(cost / tasks, 1e9)), [&](int64_t, int64_t) {
    for (auto& job : jobs) {
      if (job.next < job.tasks) job.run();
    }
  });
}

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
  std::deque<ForwardJob> jobs;
  for (const Part& part : problem.parts) {
    if (suits_aten(problem, part, for_backward)) {
      aten_forward(problem, part, results);
    } else {
      jobs.emplace_back(problem, part, results, problem.parts.size() - 1);
    }
  }
  run_all(jobs);
  for (const ForwardJob& job : jobs) {
    if (job.output.splits > 1)
      on_this_thread([&] { PYPTO_LOOP(attention_merge)(job.part.args, job.output); });
  }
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
  for (const Part& part : problem.parts) cost += part.cost();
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
