// Lets an op flush subnormal numbers to zero, which avoids x86's stalls, but only where the loss
// vanishes in the rounding of its results.
//
// The op runs first, and is checked afterwards. The processor's sticky underflow flag tells whether
// anything was flushed, so an ordinary call pays for no check. If something was, the operands are
// read to find how far they could have magnified the loss. If that is too far for the size of the
// results, the op runs again and keeps its subnormal numbers, as ATen does.
//
// No flag records a flushed operand. So operands are flushed only if a sample of them has tiny
// elements, and such a call is always checked.
//
// An op that updates a state in place cannot run twice, and so never flushes. Nor do the decoding
// blocks, for which a check would read all the weights and so cost more than the stalls.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <functional>

#include "cpu/shared/subnormals.h"
#include "ops/shared/common.h"

namespace pypto_ops {

// Something that an op multiplies by: a number, or a tensor, which must outlive this. An absent
// tensor, or one of integers, counts as 1. A divisor such as `eps` is listed by its reciprocal.
struct Factor {
  using Parts = c10::function_ref<std::vector<Tensor>()>;

  Factor(const Tensor& tensor) : tensor(&tensor) {}
  Factor(const OptionalTensor& tensor) : tensor(tensor ? &*tensor : nullptr) {}
  Factor(double number) : number(number) {}

  // For a large tensor of which the call reads only some `parts`, such as a paged KV cache.
  Factor(const Tensor& sample, Parts parts) : tensor(&sample), parts(parts) {}

  // An operand that may have subnormal elements but magnifies nothing, such as an additive mask.
  static Factor term(Factor operand) {
    operand.is_term = true;
    return operand;
  }

  const Tensor* tensor = nullptr;
  Parts parts;
  double number = 1;
  bool is_term = false;
};

using TensorRefs = std::initializer_list<std::reference_wrapper<const Tensor>>;

// Runs `body` once or twice, and flushes in the loops that it starts through the two functions
// below. It must compute all of `results` from scratch. The first tensor among the factors is
// sampled most widely, so it should be the incoming gradient or the main input.
void run_flushing(std::initializer_list<Factor> factors, TensorRefs results,
                  c10::function_ref<void()> body);

namespace flushing {

// What the threads of one `run_flushing` share.
struct Attempt {
  const cpu::Flush mode;
  std::atomic<bool> has_underflowed = false;
};

// That of the calling thread. It is null where subnormal numbers are kept.
Attempt* current();

template <class Body>
void run_in(Attempt* attempt, const Body& body) {
  if (!attempt) return body();
  const cpu::FlushScope scope(attempt->mode);
  body();
  if (scope.has_underflowed()) attempt->has_underflowed = true;
}

}  // namespace flushing

// Runs an inner loop on this thread.
template <class Body>
void on_this_thread(const Body& body) {
  flushing::run_in(flushing::current(), body);
}

// at::parallel_for, for a body of inner loops.
template <class Body>
void parallel_for(int64_t begin, int64_t end, int64_t grain, const Body& body) {
  flushing::Attempt* const attempt = flushing::current();
  at::parallel_for(begin, end, grain, [&](int64_t first, int64_t last) {
    flushing::run_in(attempt, [&] { body(first, last); });
  });
}

}  // namespace pypto_ops
