#pragma once

#include "cpu/shared/rows.h"

namespace pypto_ops::cpu {

// Added to the sum that renormalises, since every chosen sigmoid may be 0.
constexpr double kRoutingEps = 1e-20;

// What the forward and backward loops share. Every operand has a row for each token.
struct Routing {
  Rows logits;
  int64_t count, top_k;
  bool sigmoid, renormalize;
  // Experts are chosen from the best `top_groups`, by the sum of each group's best `group_top`.
  int64_t groups = 1, top_groups = 1, group_top = 1;
};

// `bias` is one row, or absent.
template <Isa>
void moe_route(const Routing& routing, Rows bias, int64_t begin, int64_t end, Rows weights,
               int64_t* experts);

template <Isa>
void moe_route_backward(const Routing& routing, Rows grad, const int64_t* experts, int64_t begin,
                        int64_t end, Rows grad_logits);

}  // namespace pypto_ops::cpu
