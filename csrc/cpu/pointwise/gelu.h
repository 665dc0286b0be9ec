// GELU is x times the normal distribution's CDF. These give that CDF and its derivative.
#pragma once

#include "cpu/shared/vec.h"

namespace pypto_ops::cpu {
namespace {

template <Register V>
struct Cdf {
  V value, slope;
};

// The tanh form, since (1 + tanh(u)) / 2 is sigmoid(2u).
template <Register V>
PYPTO_INLINE Cdf<V> tanh_gelu_cdf(V x) {
  constexpr Lane<V> kLinear = 1.5957691216057308, kCubic = 0.07135481627260025;
  const V square = x * x, cdf = sigmoid(x * (kLinear + kCubic * square));
  return {cdf, cdf * (1 - cdf) * (kLinear + 3 * kCubic * square)};
}

// The normal distribution's tail is exp(-x^2 / 2) times a polynomial in 1 / (1 + 0.3 |x|), which
// is a minimax fit with a relative error of 1.5e-7 up to |x| = 14. Past 13 it counts as zero, since
// subnormal numbers are slow.
PYPTO_INLINE Cdf<F32> gelu_cdf(F32 x) {
  const F32 size = max(x, -x), t = 1 / (1 + 0.3f * size);
  const F32 bell = exp(size > 13.f ? splat<float>(-INFINITY) : -0.5f * x * x);
  F32 p = splat<float>(0.0356787207f);
  for (const float term : {-0.157219189f, 0.206380756f, -0.0537083319f, 0.128574514f, 0.0999096303f,
                           0.120754569f, 0.119629259f}) {
    p = p * t + term;
  }
  const F32 tail = p * t * bell;
  return {x > 0.f ? 1 - tail : tail, bell * 0.3989422804f};
}

PYPTO_INLINE Cdf<F64> gelu_cdf(F64 x) {
  F64 cdf;
  for (int lane = 0; lane < kLanes<double>; ++lane) cdf[lane] = std::erfc(-x[lane] * M_SQRT1_2) / 2;
  return {cdf, exp(-0.5 * x * x) * 0.3989422804014327};
}

}  // namespace
}  // namespace pypto_ops::cpu
