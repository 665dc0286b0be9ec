// Decides whether a call may take subnormal numbers for zero, and carries that to its threads.
#pragma once

#include "cpu/shared/subnormals.h"
#include "ops/shared/common.h"

namespace pypto_ops {

// Something that a call's results are in proportion to: a tensor, which must outlive this, or a
// number. An absent tensor, or one of integers, counts as 1.
struct Factor {
  Factor(const Tensor& tensor) : tensor(&tensor) {}
  Factor(const OptionalTensor& tensor) : tensor(tensor ? &*tensor : nullptr) {}
  Factor(double number) : number(number) {}

  // A tensor that acts through a sigmoid, so that very negative values are small ones.
  static Factor gate(const Tensor& tensor) {
    Factor factor(tensor);
    factor.is_gate = true;
    return factor;
  }

  const Tensor* tensor = nullptr;
  double number = 1;
  bool is_gate = false;
};

// While it lives, the two functions below flush subnormal numbers, provided that the factors are
// large enough for the loss to vanish in the results' rounding. Otherwise they keep them, as ATen
// does. An op that divides by a sum plus `eps` can magnify the loss, and lists `eps` as a factor.
class MayFlush {
 public:
  explicit MayFlush(std::initializer_list<Factor> factors);
  ~MayFlush();
  MayFlush(const MayFlush&) = delete;

  static bool is_allowed();

  // The same decision, for work that runs later.
  static bool would_allow(std::initializer_list<Factor> factors);

 private:
  const bool before_;
};

// Runs an inner loop on this thread.
template <class Body>
void on_this_thread(const Body& body) {
  const cpu::SubnormalsAsZero zero(MayFlush::is_allowed());
  body();
}

// at::parallel_for, for a body of inner loops.
template <class Body>
void parallel_for(int64_t begin, int64_t end, int64_t grain, const Body& body) {
  const bool flushes = MayFlush::is_allowed();
  at::parallel_for(begin, end, grain, [&](int64_t first, int64_t last) {
    const cpu::SubnormalsAsZero zero(flushes);
    body(first, last);
  });
}

}  // namespace pypto_ops
