// Runs many short stages of work in one parallel region. A team is its threads, and a member is one
// of them. Every member runs the same code, and each stage begins once all members have finished
// the one before it.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/products/product_lists.h"

namespace pypto_ops {

struct Team;

class Member {
 public:
  Member(Team& team, int64_t index, int64_t count) : team_(team), index_(index), count_(count) {}

  // A stage of independent tasks.
  void share(int64_t tasks, c10::function_ref<void(int64_t)> task);

  // A stage in which every member calls `body` once.
  void together(c10::function_ref<void()> body);

  // A stage of independent products.
  void multiply(Products products);

  // A stage of two products of one shape. Calls `finish` with each part that both have completed.
  void multiply_both(const cpu::Product& first, const cpu::Product& second,
                     c10::function_ref<void(cpu::Range rows, cpu::Range features)> finish);

  // Announces the next products, whose weights this member then prefetches while it waits.
  void expect(Products products);

 private:
  int64_t shares_of(Products products) const;
  void wait();

  Team& team_;
  const int64_t index_, count_;
  uint64_t stages_ = 0;
  // The beginnings of the weights that this member will read first, and how much of each is left.
  std::array<const char*, cpu::kStreams> ahead_{};
  int64_t bytes_ahead_ = 0;
};

// `cost` is that of all the stages, in the units of `cost_of`.
void run_as_team(double cost, c10::function_ref<void(Member&)> body);

}  // namespace pypto_ops
