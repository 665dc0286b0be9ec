#include "cpu/experts/moe_route.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "cpu/shared/row_access.h"
#include "cpu/shared/scratch.h"

namespace pypto_ops::cpu {
namespace {

template <class Row, class Real = typename Row::Real>
void find_scores(const Routing& routing, Row logits, Real* scores) {
  const int64_t size = routing.count;
  if (routing.sigmoid) {
    return for_each_vec<Real>(
        size, PYPTO_VEC_BODY(i, count) { store(scores + i, sigmoid(logits.get(i, count))); });
  }
  constexpr Real kLowest = -std::numeric_limits<Real>::infinity();
  Vec<Real> tops = splat<Real>(kLowest), totals{};
  for_each_vec<Real>(
      size, PYPTO_VEC_BODY(i, count) {
        tops = max(tops, first_lanes(logits.get(i, count), count, kLowest));
      });
  const Real top = reduce_max(tops);
  for_each_vec<Real>(
      size, PYPTO_VEC_BODY(i, count) {
        const Vec<Real> powers = first_lanes(exp(logits.get(i, count) - top), count);
        store(scores + i, powers);
        totals += powers;
      });
  const Real total = reduce_sum(totals);
  for (int64_t i = 0; i < size; i += kLanes<Real>) store(scores + i, load(scores + i) / total);
}

template <class Real>
struct Candidate {
  Real key;
  int64_t expert;

  bool operator<(const Candidate& other) const {
    return key > other.key || (key == other.key && expert < other.expert);
  }
};

// Keys are ranked as finite numbers, with NaN among the largest.
template <class Real>
Real finite(Real key) {
  constexpr Real kLargest = std::numeric_limits<Real>::max();
  return std::max(key < kLargest ? key : kLargest, -kLargest);
}

// Leaves the best groups first.
template <class Real>
void rank_groups(const Routing& routing, const Real* biased, Candidate<Real>* groups) {
  const int64_t size = routing.count / routing.groups;
  for (int64_t group = 0; group < routing.groups; ++group, biased += size) {
    int64_t best = 0, second = size > 1;
    if (finite(biased[second]) > finite(biased[best])) std::swap(best, second);
    for (int64_t i = 2; i < size; ++i) {
      const Real key = finite(biased[i]);
      if (key > finite(biased[second]))
        second = key > finite(biased[best]) ? std::exchange(best, i) : i;
    }
    groups[group] = {finite(biased[best] + (routing.group_top == 2 ? biased[second] : 0)), group};
  }
  std::partial_sort(groups, groups + routing.top_groups, groups + routing.groups);
}

// Leaves the best `top_k` experts of those groups first.
template <class Real>
void rank(const Routing& routing, const Real* keys, const Candidate<Real>* groups,
          Candidate<Real>* candidates) {
  const int64_t size = routing.count / routing.groups;
  Candidate<Real>* end = candidates;
  for (int64_t i = 0; i < routing.top_groups; ++i) {
    const int64_t first = (groups ? groups[i].expert : i) * size;
    for (int64_t expert = first; expert < first + size; ++expert)
      *end++ = {finite(keys[expert]), expert};
  }
  std::partial_sort(candidates, candidates + routing.top_k, end);
}

// Copies the chosen experts' scores, and returns what renormalising divides by.
template <class Real>
Real gather(const Routing& routing, const Real* scores, const int64_t* experts, Real* chosen) {
  Real total = 0;
  for (int64_t slot = 0; slot < routing.top_k; ++slot)
    total += chosen[slot] = scores[experts[slot]];
  return routing.renormalize ? total + Real(kRoutingEps) : 1;
}

template <class Row>
void forward(const Routing& routing, Rows bias, int64_t begin, int64_t end, Rows weights,
             int64_t* all_experts) {
  using Real = typename Row::Real;
  const Zeros<Real> scratch(3, routing.count);
  Real *const scores = scratch[0], *const keys = scratch[1], *const chosen = scratch[2];
  const auto candidates = std::make_unique<Candidate<Real>[]>(routing.count + routing.groups);
  auto* const groups = routing.top_groups < routing.groups ? &candidates[routing.count] : nullptr;
  for (int64_t token = begin; token < end; ++token) {
    const Row logits(routing.logits, token), shift(bias, 0), out(weights, token);
    find_scores(routing, logits, scores);
    for_each_vec<Real>(
        routing.count, PYPTO_VEC_BODY(i, count) {
          store(keys + i,
                bias.data ? load(scores + i) + shift.get(i, count) : logits.get(i, count));
        });
    if (groups) rank_groups(routing, bias.data ? keys : scores, groups);
    rank(routing, keys, groups, candidates.get());
    int64_t* const experts = all_experts + token * routing.top_k;
    for (int64_t slot = 0; slot < routing.top_k; ++slot) experts[slot] = candidates[slot].expert;
    const Real total = gather(routing, scores, experts, chosen);
    for_each_vec<Real>(
        routing.top_k, PYPTO_VEC_BODY(i, count) { out.set(i, count, load(chosen + i) / total); });
  }
}

template <class Row>
void backward(const Routing& routing, Rows grads, const int64_t* all_experts, int64_t begin,
              int64_t end, Rows grad_logits) {
  using Real = typename Row::Real;
  const Zeros<Real> scratch(4, routing.count);
  Real *const scores = scratch[0], *const spread = scratch[1];
  Real *const chosen = scratch[2], *const grad = scratch[3];
  const auto dot_with_chosen = [&] {
    Real sum = 0;
    for (int64_t slot = 0; slot < routing.top_k; ++slot) sum += grad[slot] * chosen[slot];
    return sum;
  };
  for (int64_t token = begin; token < end; ++token) {
    const Row given(grads, token), out(grad_logits, token);
    const int64_t* const experts = all_experts + token * routing.top_k;
    find_scores(routing, Row(routing.logits, token), scores);
    for_each_vec<Real>(
        routing.top_k, PYPTO_VEC_BODY(i, count) { store(grad + i, given.get(i, count)); });
    const Real total = gather(routing, scores, experts, chosen);
    const Real through_total = routing.renormalize ? dot_with_chosen() / total : 0;
    std::fill_n(spread, routing.count, 0);
    for (int64_t slot = 0; slot < routing.top_k; ++slot) {
      grad[slot] = (grad[slot] - through_total) / total;
      spread[experts[slot]] += grad[slot];
    }
    const Real mean = dot_with_chosen();
    for_each_vec<Real>(
        routing.count, PYPTO_VEC_BODY(i, count) {
          const Vec<Real> s = load(scores + i), g = load(spread + i);
          out.set(i, count, routing.sigmoid ? g * s * (1 - s) : s * (g - mean));
        });
  }
}

}  // namespace

template <>
void moe_route<kIsa>(const Routing& routing, Rows bias, int64_t begin, int64_t end, Rows weights,
                     int64_t* experts) {
  with_row_type({routing.logits, bias}, false,
                [&]<class Row>() { forward<Row>(routing, bias, begin, end, weights, experts); });
}

template <>
void moe_route_backward<kIsa>(const Routing& routing, Rows grad, const int64_t* experts,
                              int64_t begin, int64_t end, Rows grad_logits) {
  with_row_type({routing.logits}, false, [&]<class Row>() {
    backward<Row>(routing, grad, experts, begin, end, grad_logits);
  });
}

}  // namespace pypto_ops::cpu
