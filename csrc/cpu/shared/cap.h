// The soft cap of logits, limit * tanh(logits / limit). A limit of 0 means none.
#pragma once

#include "cpu/shared/vec.h"

namespace pypto_ops::cpu {
namespace {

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
  template <class Args>
  explicit Cap(const Args& args) : limit(args.softcap), scale(args.scale) {}

  PYPTO_INLINE Vec<A> operator()(Vec<A> logits) const {
    logits *= scale;
    return limit ? tanh(logits / limit) * limit : logits;
  }

  // The derivative, given the capped logits. It is finite for a masked logit of -inf.
  PYPTO_INLINE Vec<A> derivative(Vec<A> capped) const {
    if (!limit) return splat<A>(scale);
    const Vec<A> ratio = capped / limit;
    return max(Vec<A>{}, (1 - ratio) * (1 + ratio)) * scale;
  }

  A limit, scale;
};

}  // namespace
}  // namespace pypto_ops::cpu
