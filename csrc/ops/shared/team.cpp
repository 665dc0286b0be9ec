#include "ops/shared/team.h"

#include <omp.h>

#include <atomic>
#include <thread>

namespace pypto_ops {

struct Team {
  // Arrivals at the barrier, over all stages. Each counter has a cache line of its own.
  alignas(64) std::atomic<uint64_t> arrivals = 0;
  // The tasks that members have taken beyond their first. Stages alternate between the two.
  alignas(64) std::atomic<int64_t> drawn[2] = {};
  alignas(64) std::atomic<bool> has_failed = false;
  std::exception_ptr error;
};

namespace team {

// OpenMP's own barrier makes a system call each time, and a stage may last only a microsecond. So a
// member spins, but yields after this many spins, in case the thread it waits for needs its core.
constexpr int kSpins = 1 << 10;
constexpr int64_t kLine = 64, kMostBytesAhead = 32 << 10;
// A share of products costs at least this much, unless there are too few for the members. Each has
// to start its streams of weights anew, but a member that is ahead can take another.
constexpr double kShareCost = 16 << 20;

struct Abandoned {};

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace team

void Member::wait() {
  using namespace team;
  if (stages_++ == 0 || count_ == 1) return;
  const uint64_t all = (stages_ - 1) * count_;
  team_.arrivals.fetch_add(1, std::memory_order_acq_rel);
  for (int spins = 0; team_.arrivals.load(std::memory_order_acquire) < all;) {
    if (bytes_ahead_ > 0) {
      for (const char*& next : ahead_) __builtin_prefetch(std::exchange(next, next + kLine), 0, 2);
      bytes_ahead_ -= kLine;
    } else if (++spins < kSpins) {
      relax();
    } else {
      if (team_.has_failed) throw Abandoned{};
      std::this_thread::yield();
    }
  }
}

void Member::share(int64_t tasks, c10::function_ref<void(int64_t)> task) {
  wait();
  std::atomic<int64_t>& drawn = team_.drawn[stages_ % 2];
  if (auto& idle = team_.drawn[1 - stages_ % 2]; index_ == 0 && idle != 0) idle = 0;
  const bool has_more = tasks > count_;
  for (int64_t i = index_; i < tasks; i = has_more ? count_ + drawn++ : tasks) task(i);
}

void Member::together(c10::function_ref<void()> body) {
  share(count_, [&](int64_t) { body(); });
}

int64_t Member::shares_of(Products products) const {
  const double each = cost_of(products) / count_ / team::kShareCost;
  return count_ == 1 ? 1 : count_ * std::clamp<int64_t>(each, 1, kMostSharesPerThread);
}

void Member::multiply(Products products) {
  const int64_t shares = shares_of(products);
  share(shares, [&](int64_t i) { visit_share(products, i, shares, PYPTO_LOOP(run_product)); });
  bytes_ahead_ = 0;
}

void Member::multiply_both(const cpu::Product& first, const cpu::Product& second,
                           c10::function_ref<void(cpu::Range, cpu::Range)> finish) {
  const int64_t shares = shares_of(first);
  share(shares, [&](int64_t i) {
    visit_share(first, i, shares, [&](const cpu::Product&, cpu::Range rows, cpu::Range features) {
      for (const auto* each : {&first, &second}) PYPTO_LOOP(run_product)(*each, rows, features);
      finish(rows, features);
    });
  });
  bytes_ahead_ = 0;
}

void Member::expect(Products products) {
  bytes_ahead_ = 0;
  visit_share(products, index_, shares_of(products),
              [&](const cpu::Product& product, cpu::Range, cpu::Range features) {
                if (bytes_ahead_ > 0 || product.weight.transposed) return;
                const cpu::Rows& weight = product.weight.rows;
                const int64_t stretch = at::divup(features.size(), cpu::kStreams);
                for (int s = 0; s < cpu::kStreams; ++s) {
                  ahead_[s] = weight.data + (features.begin + s * stretch) * weight.stride;
                }
                bytes_ahead_ = std::min(stretch * weight.stride, team::kMostBytesAhead);
              });
}

void run_as_team(double cost, c10::function_ref<void(Member&)> body) {
  const int wanted = at::in_parallel_region() ? 1 : threads_for(cost);
  Team team;
  // OpenMP would destroy the threads that a smaller region leaves out, so they join and stay idle.
#pragma omp parallel if (wanted > 1)
  if (const int index = omp_get_thread_num(); index < wanted) {
    try {
      Member member(team, index, std::min(wanted, omp_get_num_threads()));
      body(member);
    } catch (...) {
      if (!team.has_failed.exchange(true)) team.error = std::current_exception();
    }
  }
  if (team.error) std::rethrow_exception(team.error);
}

}  // namespace pypto_ops
