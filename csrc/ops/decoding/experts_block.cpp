#include "ops/decoding/experts_block.h"

#include <cmath>

#include "cpu/experts/moe_experts.h"
#include "cpu/experts/moe_route.h"
#include "cpu/pointwise/swiglu.h"

namespace pypto_ops::experts_block {

using namespace blocks;

Block::Block(Call& call, const Table& x, const InputNorm& input, const Weights& weights,
             int64_t top_k, bool renormalize)
    : input_(input),
      x_(x),
      rows_(call.rows),
      top_k_(top_k),
      renormalize_(renormalize),
      router_(call, weights.router, "router_", call.hidden) {
  const int64_t count = router_.features(), hidden = call.hidden, pairs = rows_ * top_k;
  TORCH_CHECK(1 <= top_k && top_k <= count, "top_k must be between 1 and the ", count,
              " experts, got ", top_k);
  TORCH_CHECK(call.gating.is_silu, R"(activation must be "silu" for a layer with experts)");
  constexpr std::array<moe::Names, 2> kNames{
      {{"experts_gate_up_weight", "experts_gate_up_"}, {"experts_down_weight", "experts_down_"}}};
  stacks_.emplace(weights.gate_up, weights.down, kNames, call.dtype, hidden, call.quantize_input);
  const int64_t inner = stacks_->inner;
  TORCH_CHECK(inner > 0 && stacks_->count == count, "experts_down_weight must have the router's ",
              count, " experts, and a column or more");

  const at::ScalarType wide = c10::promoteTypes(call.dtype, at::kFloat);
  logits_ = call.table(count), wide_logits_ = call.work.table(rows_, count, wide);
  wide_weights_ = call.work.table(rows_, top_k, wide);
  weights_ = call.work.table(rows_, top_k, at::kDouble);
  terms_ = call.work.table(pairs + 2 * rows_, hidden, call.dtype);
  both_ = call.work.table(pairs, 2 * inner, call.dtype);
  first_.push_back(router_.product(call, input.out, logits_));
  if (weights.shared) {
    shared_.emplace(call, input, *weights.shared, Table(), terms_.recut(hidden, pairs + rows_));
    shared_gate_.emplace(call, weights.shared_gate, "shared_", hidden);
    shared_gate_->check_features(1);
    shared_logits_ = call.table(1);
    first_.push_back(shared_gate_->product(call, input.out, shared_logits_));
  }
  call.cost += pairs * cost_of(cpu::Product{.rows = 1, .features = 3 * inner, .depth = hidden});
}

void Block::route() {
  const int64_t count = logits_.width, inner = both_.width / 2;
  std::vector<int64_t> chosen(rows_ * top_k_);
  PYPTO_LOOP(widen_row)(rows_ * count, logits_.rows, 0, wide_logits_.rows);
  PYPTO_LOOP(moe_route)({wide_logits_.rows, count, top_k_, false, renormalize_}, {}, 0, rows_,
                        wide_weights_.rows, chosen.data());
  PYPTO_LOOP(widen_row)(chosen.size(), wide_weights_.rows, 0, weights_.rows);
  pairs_ = moe::Pairs(chosen, top_k_, count);
  gate_up_products_ = pairs_.products(terms_, stacks_->gate_up, both_);
  Table gated = both_;  // The activation takes the gate's place.
  gated.width = inner;
  down_products_ = pairs_.products(gated, stacks_->down, terms_);
}

void Block::add_up(int64_t row) const {
  const int64_t* const own = pairs_.places() + row * top_k_;
  const auto* const own_weights = reinterpret_cast<const double*>(weights_.from(row).data);
  std::vector<int64_t> places(own, own + top_k_);
  std::vector<double> weights(own_weights, own_weights + top_k_);
  if (shared_) {
    double logit;
    const cpu::Rows wide{reinterpret_cast<char*>(&logit), 0, cpu::DType::f64};
    PYPTO_LOOP(widen_row)(1, shared_logits_.from(row), 0, wide);
    places.push_back(pairs_.size() + rows_ + row), weights.push_back(1 / (1 + std::exp(-logit)));
  }
  places.push_back(pairs_.size() + row), weights.push_back(1);
  std::memcpy(terms_.from(places.back()).data, x_.from(row).data, x_.rows.stride);
  PYPTO_LOOP(moe_sum)(x_.width, terms_.rows, places.data(), weights.data(), places.size(),
                      x_.from(row));
}

void Block::run(Member& member) {
  const int64_t inner = both_.width / 2;
  input_.run(member, first_);
  member.multiply(first_);
  member.share(1, [&](int64_t) { route(); });
  member.share(rows_, [&](int64_t row) {
    for (int64_t i = 0; i < top_k_; ++i) pairs_.spread(row * top_k_ + i, input_.out.rows, terms_);
  });
  // That stage has waited for the routing, so its products may be read from here on.
  member.expect(gate_up_products_);
  member.multiply(gate_up_products_);
  member.expect(down_products_);
  member.share(rows_, [&](int64_t row) {
    for (int64_t i = row * top_k_; i < (row + 1) * top_k_; ++i) {
      PYPTO_LOOP(swiglu)(inner, INFINITY, both_.from(i), both_.from(i, inner), both_.from(i));
    }
  });
  member.multiply(down_products_);
  if (shared_) shared_->run(member);
  member.share(rows_, [&](int64_t row) { add_up(row); });
}

}  // namespace pypto_ops::experts_block
