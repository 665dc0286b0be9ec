// What the forward and the backward of the loss both do to a product, to make logits of it.
#pragma once

#include "cpu/linear_cross_entropy.h"
#include "cpu/products/sweep.h"

namespace pypto_ops::cpu {
namespace {

static_assert(kWordBlock == Sweep<float>::kColumns);

template <class A>
constexpr A kNever = -std::numeric_limits<A>::infinity();

// Within a few ulps, near zero too: a cap multiplies the error.
PYPTO_INLINE F32 tanh(F32 x) {
  const F32 size = max(x, -x), square = x * x, decay = exp(-2 * size);
  const I32 is_small = size < 0.75f;  // There, five levels of Lambert's continued fraction.
  const F32 above = is_small ? size * (945 + square * (105 + square)) : 1 - decay;
  const F32 below = is_small ? 945 + square * (420 + square * 15) : 1 + decay;
  return (x < 0 ? -above : above) / below;
}

PYPTO_INLINE F64 tanh(F64 x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = std::tanh(x[lane]);
  return x;
}

// The scale, and then the cap.
template <class A>
struct Cap {
  explicit Cap(const LossArgs& args) : limit(args.softcap), scale(args.scale) {}

  PYPTO_INLINE Vec<A> operator()(Vec<A> logits) const {
    logits *= scale;
    return limit ? tanh(logits / limit) * limit : logits;
  }

  // From the capped logits. It is finite for kNever, which stands for a word that is left out.
  PYPTO_INLINE Vec<A> derivative(Vec<A> capped) const {
    if (!limit) return splat<A>(scale);
    const Vec<A> share = capped / limit;
    return max(Vec<A>{}, (1 - share) * (1 + share)) * scale;
  }

  A limit, scale;
};

// For a factor beside an exponential. A word that is left out then adds zero, and not NaN.
template <class A>
PYPTO_INLINE Vec<A> at_least_finite(Vec<A> exponents) {
  return max(exponents, splat<A>(std::numeric_limits<A>::lowest()));
}

// Calls body(W{}) with the words that this file's products are made of, or else `on_bf16_dots`.
template <class Body, class Other>
void with_words(const LossArgs& args, Body body, [[maybe_unused]] Other on_bf16_dots) {
  if constexpr (kIsa == Isa::avx512) {
    if (args.input.dtype == DType::bf16 && uses(Extension::bf16_dots)) return on_bf16_dots();
  }
  args.input.dtype == DType::f64 ? body(double{}) : body(float{});
}

}  // namespace
}  // namespace pypto_ops::cpu
