// Attention and its backward, as jobs whose tasks are shared between threads.
#pragma once

#include <deque>

#include "cpu/attention/attention.h"
#include "ops/shared/flushing.h"

namespace pypto_ops::attention {

// Decoding has few tasks, so their keys are split. The splits do not depend on the number of
// threads, and so neither does the result.
constexpr int64_t kEnoughTasks = 64, kKeysPerSplit = 512;
// From this many rows a key head, products outweigh memory and matrix units pay.
constexpr int64_t kManyRows = 32;

inline int64_t splits_for(const cpu::AttentionArgs& args) {
  // All the heads of a latent query share its keys, so they count as few rows.
  if (args.queries * (args.rotary.data ? 4 : args.group) >= kManyRows) return 1;
  const int64_t heads = args.batch * args.key_heads;
  return std::max<int64_t>(1, std::min(kEnoughTasks / heads, args.seen().size() / kKeysPerSplit));
}

struct ForwardJob {
  // Each of the `other_jobs` has at least one task to keep a thread busy.
  ForwardJob(const cpu::AttentionArgs& args, cpu::Heads out, int64_t splits, int64_t other_jobs)
      : args(args), output{out, cpu::kAttentionRows, splits, nullptr} {
    const int64_t heads = args.batch * args.key_heads, rows = args.queries * args.group;
    const auto count = [&] { return heads * at::divup(rows, output.tile_rows) * splits; };
    // A row's result is the same in a tile of any size.
    while (output.tile_rows > cpu::kFewestAttentionRows &&
           count() + other_jobs < 2 * at::get_num_threads()) {
      output.tile_rows /= 2;
    }
    if (splits > 1) {
      const at::ScalarType wide = args.dtype == cpu::DType::f64 ? at::kDouble : at::kFloat;
      partials = empty({heads, rows, splits, args.value_size + 2}, wide);
      output.partials = partials.mutable_data_ptr();
    }
    tasks = count();
  }

  void run() { PYPTO_LOOP(attention)(args, output, next); }

  // For when all tasks are done.
  void merge() const {
    if (output.splits > 1) PYPTO_LOOP(attention_merge)(args, output);
  }

  const cpu::AttentionArgs args;
  cpu::AttentionOutput output;
  Tensor partials;
  int64_t tasks;
  std::atomic<int64_t> next = 0;
};

using ForwardJobs = std::deque<ForwardJob>;

// Backward sums over strips of rows, whose size does not depend on the threads either.
constexpr int64_t kStripRows = 96;

struct BackwardJob {
  void run() { PYPTO_LOOP(attention_backward)(args, grads, next); }

  const cpu::AttentionArgs args;
  cpu::AttentionGradients grads;
  int64_t tasks;
  std::atomic<int64_t> next = 0;
};

// The gradients of each head's keys and values, when several threads share a head. Its strips add
// to them in a fixed order, so that the result does not depend on the threads.
class SharedSums {
 public:
  SharedSums(const cpu::AttentionArgs& args, at::ScalarType dtype)
      : sums(zeros({args.batch, args.key_heads, args.keys, args.head_size + args.value_size},
                   dtype)) {
    TORCH_CHECK(args.keys < cpu::kAllPassed, "key has too many tokens for a gradient: ", args.keys);
  }

  // Starts a queue of `strips` for each of `heads`. The previous queue must have finished.
  void start_queue(int64_t heads, int64_t strips) {
    passed_ = decltype(passed_)(heads * (1 + strips));
    std::fill_n(passed_.begin(), heads, cpu::kAllPassed);
    used_ = heads;
  }

  // Gives the job's tasks the next places in the queue. Its heads begin at this entry of the batch.
  void join(BackwardJob& job, int64_t entry) {
    job.grads.sums = sums[entry].mutable_data_ptr();
    job.grads.sum_keys = sums.size(2);
    job.grads.passed = &passed_[std::exchange(used_, used_ + job.tasks)];
  }

  const Tensor sums;

 private:
  std::vector<std::atomic<int32_t>> passed_;
  int64_t used_ = 0;
};

// All threads call this at once. Each moves on as soon as a job has no task left.
template <class Jobs>
void draw_from(Jobs& jobs) {
  for (auto& job : jobs) {
    if (job.next < job.tasks) job.run();
  }
}

template <class Jobs>
void run_all(Jobs& jobs) {
  int64_t tasks = 0;
  double cost = 0;
  for (auto& job : jobs) job.next = 0, tasks += job.tasks, cost += job.args.cost();
  if (tasks == 0) return;
  parallel_for(0, tasks, grain(std::min(cost / tasks, 1e9)),
               [&](int64_t, int64_t) { draw_from(jobs); });
}

inline void run_and_merge(ForwardJobs& jobs) {
  run_all(jobs);
  on_this_thread([&] { std::ranges::for_each(jobs, &ForwardJob::merge); });
}

}  // namespace pypto_ops::attention
