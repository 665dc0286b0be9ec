// What the forward and the backward of the loss both do to a product, to make logits of it.
#pragma once

#include "cpu/loss/linear_cross_entropy.h"
#include "cpu/products/sweep.h"
#include "cpu/shared/cap.h"

namespace pypto_ops::cpu {
namespace {

static_assert(kWordBlock == Sweep<float>::kColumns);

template <class A>
constexpr A kNever = -std::numeric_limits<A>::infinity();

// For a factor beside an exponential. A word that is left out then adds zero, and not NaN.
template <class A>
PYPTO_INLINE Vec<A> at_least_finite(Vec<A> exponents) {
  return max(exponents, splat<A>(std::numeric_limits<A>::lowest()));
}

// Calls body(W{}) with the words that this file's products are made of, or else `on_bf16_dots`.
template <class Body, class Other>
void with_loss_words(const LossArgs& args, Body body, [[maybe_unused]] Other on_bf16_dots) {
  if constexpr (kIsa == Isa::avx512) {
    if (args.input.dtype == DType::bf16 && uses(Extension::bf16_dots)) return on_bf16_dots();
  }
  args.input.dtype == DType::f64 ? body(double{}) : body(float{});
}

}  // namespace
}  // namespace pypto_ops::cpu
