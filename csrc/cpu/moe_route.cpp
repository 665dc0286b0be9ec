#include "cpu/moe_route.h"

#include <algorithm>
#include <limits>

#include "cpu/row_access.h"
#include "cpu/scratch.h"

namespace pypto_ops::cpu {
namespace {

// Added to the sum that renormalises: every chosen sigmoid may be 0.
constexpr double kTiny = 1e-20;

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

// Leaves the best `top_k` first. Keys are made finite, with NaN among the largest.
template <class Real>
void rank(const Real* keys, int64_t count, int64_t top_k, Candidate<Real>* candidates) {
  constexpr Real kLargest = std::numeric_limits<Real>::max();
  for (int64_t expert = 0; expert < count; ++expert) {
    const Real key = keys[expert] < kLargest ? keys[expert] : kLargest;
    candidates[expert] = {key > -kLargest ? key : -kLargest, expert};
  }
  std::partial_sort(candidates, candidates + top_k, candidates + count);
}

// Copies the chosen experts' scores, and returns what renormalising divides by.
template <class Real>
Real gather(const Routing& routing, const Real* scores, const int64_t* experts, Real* chosen) {
  Real total = 0;
  for (int64_t slot = 0; slot < routing.top_k; ++slot)
    total += chosen[slot] = scores[experts[slot]];
  return routing.renormalize ? total + Real(kTiny) : 1;
}

template <class Row>
void forward(const Routing& routing, Rows bias, int64_t begin, int64_t end, Rows weights,
             int64_t* all_experts) {
  using Real = typename Row::Real;
  const Zeros<Real> scratch(3, routing.count);
  Real *const scores = scratch[0], *const keys = scratch[1], *const chosen = scratch[2];
  const auto candidates = std::make_unique<Candidate<Real>[]>(routing.count);
  for (int64_t token = begin; token < end; ++token) {
    const Row logits(routing.logits, token), shift(bias, 0), out(weights, token);
    find_scores(routing, logits, scores);
    for_each_vec<Real>(
        routing.count, PYPTO_VEC_BODY(i, count) {
          store(keys + i,
                bias.data ? load(scores + i) + shift.get(i, count) : logits.get(i, count));
        });
    rank(keys, routing.count, routing.top_k, candidates.get());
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
