// The steps between the products of a mixture of experts. Every operand but `pairs` is a single row
// of `size` elements, and a function's operands have one dtype.
#pragma once

#include "cpu/shared/rows.h"

namespace pypto_ops::cpu {

// The sum of the `count` rows of `pairs` at `places`, each times its weight if there are any. A
// negative place is left out.
template <Isa>
void moe_sum(int64_t size, Rows pairs, const int64_t* places, const double* weights, int64_t count,
             Rows out);

template <Isa>
double moe_dot(int64_t size, Rows a, Rows b);

template <Isa>
void moe_scale(int64_t size, double weight, Rows row);

// Copies the even elements of `both` into the first half of `halves` and the odd ones into the
// second, or the other way `back`. Each has twice `size` elements.
template <Isa>
void moe_deinterleave(int64_t size, Rows both, Rows halves, bool back);

}  // namespace pypto_ops::cpu
