// The steps between a mixture of experts' products. Each takes single rows of `size` elements, but
// for `pairs`, and all its operands have one dtype.
#pragma once

#include "cpu/rows.h"

namespace pypto_ops::cpu {

// The sum of the `top_k` rows of `pairs` at `places`, each times its weight if there are any.
template <Isa>
void moe_add_up(int64_t size, Rows pairs, const int64_t* places, const double* weights,
                int64_t top_k, Rows out);

// Returns the dot product of the two rows, and then multiplies both by `weight`.
template <Isa>
double moe_weigh(int64_t size, double weight, Rows hidden, Rows grad_hidden);

}  // namespace pypto_ops::cpu
