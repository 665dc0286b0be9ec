// The range of magnitudes in a row. It is read from the bits, so subnormal numbers cannot stall it.
#pragma once

#include <algorithm>
#include <climits>

#include "cpu/shared/strided.h"

namespace pypto_ops::cpu {

// Binary exponents. Zeros do not count for `least`. Infinities and NaN have the largest of all.
struct Exponents {
  int least = INT_MAX, most = INT_MIN;

  Exponents operator|(Exponents other) const {
    return {std::min(least, other.least), std::max(most, other.most)};
  }
};

// The row is fp32, bf16 or fp64.
template <Isa>
Exponents exponents_of(Row row, int64_t size);

}  // namespace pypto_ops::cpu
