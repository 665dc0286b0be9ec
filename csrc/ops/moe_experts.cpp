#include "cpu/moe_experts.h"

#include "ops/gating.h"
#include "ops/moe.h"
#include "ops/moe_pairs.h"
#include "ops/product_lists.h"
#include "ops/products.h"
#include "ops/rows.h"

namespace pypto_ops::moe_experts {

using cpu::Rows;
using moe::Matrices;

void check(const Tensor& x, const Tensor& experts, const Tensor& weights, const Tensor& gate_up,
           const Tensor& down) {
  float_dtype(x, "x");
  check_dtype(experts, "experts", at::kLong);
  float_dtype(weights, "weights");
  check_dtype(gate_up, "gate_up", x.scalar_type());
  check_dtype(down, "down", x.scalar_type());
  TORCH_CHECK(x.dim() >= 1, "x must have shape [..., hidden], got []");
  TORCH_CHECK(experts.dim() >= 1, "experts must have shape [..., top_k], got []");
  check_shape(experts, "experts", with_last_size(x, experts.size(-1)));
  check_shape(weights, "weights", experts.sizes());
  TORCH_CHECK(down.dim() == 3 && down.size(0) > 0,
              "down must have shape [experts, hidden, inner], with an expert, got ", down.sizes());
  check_shape(down, "down", {down.size(0), x.size(-1), down.size(2)});
  check_shape(gate_up, "gate_up", {down.size(0), 2 * down.size(2), x.size(-1)});
}

Gating checked_gating(std::optional<double> limit, std::string_view activation) {
  TORCH_CHECK(activation == "silu" || activation == "gelu_tanh",
              R"(activation must be "silu" or "gelu_tanh", got ")", activation, '"');
  TORCH_CHECK(!limit || activation == "silu", R"(limit is only for the activation "silu")");
  return Gating(activation, checked_limit(limit));
}

template <class Body>
void for_each(int64_t count, int64_t cost, Body body) {
  parallel_for(0, count, grain(cost), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

// The steps of the op, each shared between threads.
class Pairs : public moe::Pairs {
 public:
  Pairs(const Tensor& experts, int64_t count)
      : moe::Pairs(all_of(moe::checked_experts(experts, count)), experts.size(-1), count) {}

  // One with a row for each pair, which lives as long as this.
  Table table(int64_t width, at::ScalarType dtype) { return work_.table(size(), width, dtype); }

  // Each token's row, once for each of its pairs.
  Table spread(const Tensor& tokens) {
    const Tensor dense = as_dense_rows(tokens);
    const Rows from = pypto_ops::rows_of(dense);
    const Table to = table(tokens.size(-1), tokens.scalar_type());
    for_each(size(), to.width / 8, [&](int64_t pair) { moe::Pairs::spread(pair, from, to); });
    return to;
  }

  // Writes the sum of each token's rows, weighted if there are `weights`.
  void add_up(const Table& rows, const double* weights, const Table& out) const {
    for_each(size() / top_k(), top_k() * rows.width / 2, [&](int64_t token) {
      const int64_t first = token * top_k();
      PYPTO_LOOP(moe_add_up)(rows.width, rows.from(0), places() + first,
                             weights ? weights + first : nullptr, top_k(), out.from(token));
    });
  }

  void multiply(const Table& in, const Tensor& stack, const Table& out) const {
    run_all_in_parallel(products(in, Matrices(stack), out));
  }

  // Writes each expert's `left^T right`, over the rows that are its own.
  void outer_sums(const Table& left, const Table& right, const Tensor& out) const {
    std::vector<cpu::Product> sums;
    const Matrices matrices(out);
    for (int64_t expert = 0; expert < out.size(0); ++expert) {
      const cpu::Range rows = rows_of(expert);
      sums.push_back({.x = left.from(rows.begin),
                      .weight = {.rows = right.from(rows.begin), .transposed = true},
                      .out = matrices.of(expert).rows,
                      .rows = left.width,
                      .features = right.width,
                      .depth = rows.size(),
                      .x_transposed = true});
    }
    run_all_in_parallel(sums);
  }

 private:
  static c10::ArrayRef<int64_t> all_of(const Tensor& dense) {
    return {dense.const_data_ptr<int64_t>(), size_t(dense.numel())};
  }

  Workspace work_;
};

// The work for each element of an activation, with an addition as 1.
constexpr int64_t kCost = 3;

Tensor forward(const Tensor& x, const Tensor& experts, const Tensor& weights, const Tensor& gate_up,
               const Tensor& down, std::optional<double> limit, std::string_view activation) {
  check(x, experts, weights, gate_up, down);
  const Gating gating = checked_gating(limit, activation);
  Pairs pairs(experts, down.size(0));
  const at::ScalarType dtype = x.scalar_type();
  const Tensor out = empty(x.sizes(), dtype);
  if (pairs.size() == 0 || down.numel() == 0) return out.zero_();

  // x and gate_up enter twice, through the gate and through up.
  const MayFlush flush({x, x, gate_up, gate_up, down, weights});
  const int64_t inner = down.size(2);
  const Table rows = pairs.spread(x), both = pairs.table(2 * inner, dtype);
  const Table hidden = pairs.table(inner, dtype);
  pairs.multiply(rows, gate_up, both);
  for_each(pairs.size(), kCost * inner, [&](int64_t row) {
    gating.forward(inner, both.from(row), both.from(row, inner), hidden.from(row));
  });
  pairs.multiply(hidden, down, rows);
  const Tensor shares = rows::in_double(weights);
  pairs.add_up(rows, shares.const_data_ptr<double>(), out);
  return out;
}

// Computes gate and up again, which costs less than the memory to keep them.
std::tuple<Tensor, Tensor, Tensor, Tensor> backward(const Tensor& grad, const Tensor& x,
                                                    const Tensor& experts, const Tensor& weights,
                                                    const Tensor& gate_up, const Tensor& down,
                                                    bool frozen, std::optional<double> limit,
                                                    std::string_view activation) {
  check(x, experts, weights, gate_up, down);
  const Gating gating = checked_gating(limit, activation);
  const at::ScalarType dtype = x.scalar_type();
  check_dtype(grad, "grad", dtype);
  check_shape(grad, "grad", x.sizes());
  Pairs pairs(experts, down.size(0));
  const int64_t count = frozen ? 0 : down.size(0), width = down.size(1), inner = down.size(2);
  const Tensor grad_x = empty(x.sizes(), dtype), grad_shares = empty(weights.sizes(), at::kDouble);
  const Tensor grad_gate_up = empty({count, 2 * inner, width}, dtype);
  const Tensor grad_down = empty({count, width, inner}, dtype);
  if (pairs.size() == 0 || down.numel() == 0) {
    return {grad_x.zero_(), grad_shares.zero_().to(weights.scalar_type()), grad_gate_up.zero_(),
            grad_down.zero_()};
  }

  const MayFlush flush({grad, x, x, gate_up, gate_up, down, weights});
  const Table rows = pairs.spread(x), grad_rows = pairs.spread(grad);
  const Table both = pairs.table(2 * inner, dtype), grad_both = pairs.table(2 * inner, dtype);
  const Table hidden = pairs.table(inner, dtype), grad_hidden = pairs.table(inner, dtype);
  pairs.multiply(rows, gate_up, both);
  pairs.multiply(grad_rows, down.mT(), grad_hidden);
  const Tensor shares = rows::in_double(weights);
  const double* const share = shares.const_data_ptr<double>();
  double* const grad_share = grad_shares.mutable_data_ptr<double>();
  for_each(pairs.size(), 3 * kCost * inner, [&](int64_t pair) {
    const int64_t row = pairs.places()[pair];
    const Rows gate = both.from(row), up = both.from(row, inner), pulled = grad_hidden.from(row);
    gating.forward(inner, gate, up, hidden.from(row));
    grad_share[pair] = PYPTO_LOOP(moe_weigh)(inner, share[pair], hidden.from(row), pulled);
    gating.backward(inner, pulled, gate, up, grad_both.from(row), grad_both.from(row, inner));
  });
  pairs.outer_sums(grad_both, rows, grad_gate_up);
  pairs.outer_sums(grad_rows, hidden, grad_down);
  pairs.multiply(grad_both, gate_up.mT(), rows);
  pairs.add_up(rows, nullptr, grad_x);
  return {grad_x, grad_shares.to(weights.scalar_type()), grad_gate_up, grad_down};
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("moe_experts", forward);
  m.impl("_moe_experts_backward", backward);
}

}  // namespace pypto_ops::moe_experts
