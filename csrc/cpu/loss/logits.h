// What the forward and the backward of the loss share.
#pragma once

#include "cpu/loss/linear_cross_entropy.h"
#include "cpu/products/chained_products.h"
#include "cpu/shared/cap.h"

namespace pypto_ops::cpu {
namespace {

static_assert(kVocabularyBlock == ChainedProducts<float>::kColumns);

template <class A>
constexpr A kMinusInfinity = -std::numeric_limits<A>::infinity();

// For x in x * exp(x). A logit of -inf then adds zero, and not NaN.
template <class A>
PYPTO_INLINE Vec<A> at_least_finite(Vec<A> exponents) {
  return max(exponents, splat<A>(std::numeric_limits<A>::lowest()));
}

// Calls body(W{}) with the type in which the products are computed, or else calls `on_bf16_dots`.
template <class Body, class Other>
void with_product_type(const LossArgs& args, Body body, [[maybe_unused]] Other on_bf16_dots) {
  if constexpr (kIsa == Isa::avx512) {
    if (args.input.dtype == DType::bf16 && uses(Extension::bf16_dots)) return on_bf16_dots();
  }
  args.input.dtype == DType::f64 ? body(double{}) : body(float{});
}

}  // namespace
}  // namespace pypto_ops::cpu
