#include "cpu/experts/moe_experts.h"

#include <cfloat>

#include "ops/decoding/blocks.h"
#include "ops/experts/moe.h"
#include "ops/experts/moe_pairs.h"
#include "ops/norms/rows.h"
#include "ops/products/product_lists.h"
#include "ops/products/products.h"

namespace pypto_ops::moe_experts {

using cpu::Rows;

// The arguments that the op and its backward share.
struct Given {
  Given(blocks::Arguments& args, bool is_backward)
      : x(args.tensor()), experts(args.tensor()), weights(args.tensor()) {
    gate_up.weight = args.tensor(), down.weight = args.tensor();
    frozen = is_backward && args.flag();
    limit = args.optional_real(), activation = args.text();
    for (Operands* stack : {&gate_up, &down}) {
      *stack = {stack->weight, args.optional(), args.optional(), args.optional(), args.optional()};
    }
    quantize_input = args.flag(), interleaved = args.flag();
    alpha = args.real(), expert_parallel = args.flag();
  }

  moe::Stacks checked_stacks() const {
    float_dtype(x, "x");
    check_dtype(experts, "experts", at::kLong);
    float_dtype(weights, "weights");
    TORCH_CHECK(x.dim() >= 1, "x must have shape [..., hidden], got []");
    TORCH_CHECK(experts.dim() >= 1, "experts must have shape [..., top_k], got []");
    check_shape(experts, "experts", with_last_size(x, experts.size(-1)));
    check_shape(weights, "weights", experts.sizes());
    moe::Stacks stacks(gate_up, down, {{{"gate_up", "gate_up_"}, {"down", "down_"}}},
                       x.scalar_type(), x.size(-1), quantize_input);
    TORCH_CHECK(!quantize_input || down.scale, "quantize_input needs scales");
    return stacks;
  }

  Gating checked_gating() const {
    TORCH_CHECK(activation == "silu" || activation == "gelu_tanh" || activation == "swiglu_oai",
                R"(activation must be "silu", "gelu_tanh" or "swiglu_oai", got ")", activation,
                '"');
    TORCH_CHECK(!limit || activation != "gelu_tanh",
                R"(limit is not for the activation "gelu_tanh")");
    const double bound = checked_limit(limit);
    TORCH_CHECK(FLT_MIN <= alpha && alpha <= FLT_MAX, "alpha must be positive and finite, got ",
                alpha);
    return activation == "swiglu_oai" ? Gating::oai(bound, alpha) : Gating(activation, bound);
  }

  Tensor x, experts, weights;
  Operands gate_up, down;
  std::optional<double> limit;
  std::string_view activation;
  double alpha;
  bool frozen, quantize_input, interleaved, expert_parallel;
};

template <class Body>
void for_each(int64_t count, int64_t cost, Body body) {
  parallel_for(0, count, grain(cost), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

// The steps of the op, each shared between threads.
class Pairs : public moe::Pairs {
 public:
  Pairs(const Given& given, int64_t count)
      : Pairs(moe::checked_experts(given.experts, count + given.expert_parallel), count,
              given.x.numel() == 0) {}

  // The entries of a stack that belong to experts with a row.
  std::vector<Tensor> used_entries(const Tensor& stack) const {
    std::vector<Tensor> entries;
    for (int64_t expert = 0; expert < stack.size(0); ++expert) {
      if (rows_of(expert).size() > 0) entries.push_back(stack[expert]);
    }
    return entries;
  }

  // One with a row for each pair, which lives as long as this.
  Table table(int64_t width, at::ScalarType dtype) { return work_.table(rows(), width, dtype); }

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
      PYPTO_LOOP(moe_sum)(rows.width, rows.from(0), places() + first,
                          weights ? weights + first : nullptr, top_k(), out.from(token));
    });
  }

  void multiply(const Table& in, const LinearLayer& stack, const Table& out,
                bool backward = false) const {
    run_all_in_parallel(products(in, stack, out, backward));
  }

  // Writes the sum of each expert's rows, weighted if there are `weights` for them.
  void sums(const Table& rows, const double* weights, const Tensor& out) const {
    std::vector<int64_t> places(size());
    std::iota(places.begin(), places.end(), 0);
    for_each(out.size(0), rows.width * at::divup(size(), out.size(0)), [&](int64_t expert) {
      const cpu::Range own = rows_of(expert);
      PYPTO_LOOP(moe_sum)(rows.width, rows.rows, places.data() + own.begin,
                          weights ? weights + own.begin : nullptr, own.size(),
                          Table(out).from(expert));
    });
  }

  // Writes each expert's `left^T right`, over the rows that are its own.
  void outer_sums(const Table& left, const Table& right, const Tensor& out) const {
    std::vector<cpu::Product> sums;
    for (int64_t expert = 0; expert < out.size(0); ++expert) {
      const cpu::Range rows = rows_of(expert);
      sums.push_back({.x = left.from(rows.begin),
                      .weight = {.rows = right.from(rows.begin), .transposed = true},
                      .out = matrix_of(out, expert),
                      .rows = left.width,
                      .features = right.width,
                      .depth = rows.size(),
                      .x_transposed = true});
    }
    run_all_in_parallel(sums);
  }

 private:
  // An empty call has no pairs, and takes no memory for each expert.
  Pairs(const Tensor& experts, int64_t count, bool is_empty)
      : moe::Pairs({experts.const_data_ptr<int64_t>(), is_empty ? 0 : size_t(experts.numel())},
                   experts.size(-1), is_empty ? 0 : count) {}

  Workspace work_;
};

// The work for each element of an activation, with an addition as 1.
constexpr int64_t kCost = 3;

// The first half of each pair's MLP, which the forward and the backward both compute.
struct GateAndUp {
  GateAndUp(const Given& given, const moe::Stacks& stacks, const Gating& gating, Pairs& pairs)
      : rows(pairs.spread(given.x)) {
    const int64_t inner = stacks.inner;
    const at::ScalarType dtype = given.x.scalar_type();
    both = pairs.table(2 * inner, dtype), hidden = pairs.table(inner, dtype);
    stored = given.interleaved ? pairs.table(2 * inner, dtype) : both;
    if (inner > 0) pairs.multiply(rows, stacks.gate_up, stored);
    for_each(pairs.rows(), kCost * inner, [&](int64_t row) {
      if (given.interleaved)
        PYPTO_LOOP(moe_deinterleave)(inner, stored.from(row), both.from(row), false);
      gating.forward(inner, both.from(row), both.from(row, inner), hidden.from(row));
    });
  }

  // `both` has each pair's gate and then its up. `stored` has them in the order of the weight's
  // rows.
  Table rows, stored, both, hidden;
};

// `grad` is undefined in the forward pass.
void run_flushing(const Tensor& grad, const Given& given, const moe::Stacks& stacks,
                  const Pairs& pairs, TensorRefs results, c10::function_ref<void()> body) {
  const auto used_gate_up = [&] { return pairs.used_entries(stacks.gate_up.factor()); };
  const auto used_down = [&] { return pairs.used_entries(stacks.down.factor()); };
  const Factor gate_up(stacks.gate_up.factor(), used_gate_up),
      down(stacks.down.factor(), used_down);
  // x and gate_up enter twice, through the gate and through up.
  pypto_ops::run_flushing(
      {grad, given.x, given.x, gate_up, gate_up, down, given.weights, given.gate_up.bias,
       given.down.bias, Factor::term(given.gate_up.input_scale),
       Factor::term(given.down.input_scale)},
      results, body);
}

void forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  blocks::Arguments args(op, *stack);
  const Given given(args, false);
  const moe::Stacks stacks = given.checked_stacks();
  const Gating gating = given.checked_gating();
  Pairs pairs(given, stacks.count);
  const Tensor out = empty(given.x.sizes(), given.x.scalar_type());
  stack->push_back(out);
  if (pairs.rows() == 0) return void(out.zero_());

  run_flushing(Tensor(), given, stacks, pairs, {out}, [&] {
    const GateAndUp first(given, stacks, gating, pairs);
    pairs.multiply(first.hidden, stacks.down, first.rows);
    const Tensor weights = rows::in_double(given.weights);
    pairs.add_up(first.rows, weights.const_data_ptr<double>(), out);
  });
}

struct Gradients {
  Tensor x, weights, gate_up, down, gate_up_bias, down_bias;
};

// Computes gate and up again, which costs less than the memory to keep them.
void find_gradients(const Tensor& grad, const Given& given, const moe::Stacks& stacks,
                    const Gating& gating, Pairs& pairs, const Gradients& out) {
  const int64_t inner = stacks.inner, width = given.x.size(-1);
  const at::ScalarType dtype = grad.scalar_type();
  const GateAndUp first(given, stacks, gating, pairs);
  const Table grad_rows = pairs.spread(grad), grad_hidden = pairs.table(inner, dtype);
  const Table grad_both = pairs.table(2 * inner, dtype);
  if (inner > 0) pairs.multiply(grad_rows, stacks.down, grad_hidden, true);
  // A routing weight's gradient is `grad` times its expert's result. `grad_hidden` gives that
  // without another product, unless the activations are quantised on the way.
  const bool rounds = stacks.down.quantizes_input();
  if (rounds) pairs.multiply(first.hidden, stacks.down, first.rows);

  const Tensor by_pair = rows::in_double(given.weights);
  std::vector<double> weights(pairs.rows());
  std::vector<int64_t> owners(pairs.rows());
  for (int64_t pair = 0; pair < pairs.size(); ++pair) {
    if (pairs.places()[pair] >= 0) owners[pairs.places()[pair]] = pair;
  }
  const double* const weight = by_pair.const_data_ptr<double>();
  double* const grad_weight = out.weights.mutable_data_ptr<double>();
  const auto dot = PYPTO_LOOP(moe_dot);
  for_each(pairs.rows(), 3 * kCost * inner, [&](int64_t row) {
    const int64_t pair = owners[row];
    const Rows hidden = first.hidden.from(row), bias = stacks.down.bias(pairs.expert_of(row));
    grad_weight[pair] = rounds ? dot(width, grad_rows.from(row), first.rows.from(row))
                               : dot(inner, hidden, grad_hidden.from(row)) +
                                     (bias.data ? dot(width, grad_rows.from(row), bias) : 0);
    weights[row] = weight[pair];
    if (!given.frozen) PYPTO_LOOP(moe_scale)(inner, weight[pair], hidden);
    PYPTO_LOOP(moe_scale)(inner, weight[pair], grad_hidden.from(row));
    gating.backward(inner, grad_hidden.from(row), first.both.from(row), first.both.from(row, inner),
                    grad_both.from(row), grad_both.from(row, inner));
    if (given.interleaved)
      PYPTO_LOOP(moe_deinterleave)(inner, first.stored.from(row), grad_both.from(row), true);
  });
  const Table grad_stored = given.interleaved ? first.stored : grad_both;
  if (out.down_bias.defined()) {
    pairs.sums(grad_stored, nullptr, out.gate_up_bias);
    pairs.sums(grad_rows, weights.data(), out.down_bias);
  }
  if (inner == 0) return void(out.x.zero_());
  pairs.outer_sums(grad_stored, first.rows, out.gate_up);
  pairs.outer_sums(grad_rows, first.hidden, out.down);
  pairs.multiply(grad_stored, stacks.gate_up, first.rows, true);
  pairs.add_up(first.rows, nullptr, out.x);
}

template <bool OfBiases>
void backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  blocks::Arguments args(op, *stack);
  const Tensor grad = args.tensor();
  const Given given(args, true);
  const moe::Stacks stacks = given.checked_stacks();
  const Gating gating = given.checked_gating();
  const at::ScalarType dtype = given.x.scalar_type();
  check_like(grad, "grad", dtype, given.x.sizes());
  TORCH_CHECK(given.frozen || !given.down.scale, "frozen must be True for quantised experts");
  Pairs pairs(given, stacks.count);
  const bool is_empty = pairs.rows() == 0;
  const auto make = is_empty ? zeros : empty;
  const auto like = [&](const Tensor& weight) {
    return make({given.frozen ? 0 : stacks.count, weight.size(1), weight.size(2)}, dtype);
  };
  Gradients out{make(grad.sizes(), dtype), zeros(given.weights.sizes(), at::kDouble),
                like(given.gate_up.weight), like(given.down.weight)};
  if (OfBiases) {
    out.gate_up_bias = make({stacks.count, 2 * stacks.inner}, dtype);
    out.down_bias = make({stacks.count, grad.size(-1)}, dtype);
  }
  if (!is_empty) {
    run_flushing(grad, given, stacks, pairs,
                 {out.x, out.weights, out.gate_up, out.down, out.gate_up_bias, out.down_bias},
                 [&] { find_gradients(grad, given, stacks, gating, pairs, out); });
  }
  torch::jit::push(*stack, out.x, out.weights.to(given.weights.scalar_type()), out.gate_up,
                   out.down);
  if (OfBiases) torch::jit::push(*stack, out.gate_up_bias, out.down_bias);
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("moe_experts", torch::CppFunction::makeFromBoxedFunction<forward>());
  m.impl("_moe_experts_backward", torch::CppFunction::makeFromBoxedFunction<backward<false>>());
  m.impl("_moe_experts_bias_backward", torch::CppFunction::makeFromBoxedFunction<backward<true>>());
}

}  // namespace pypto_ops::moe_experts
