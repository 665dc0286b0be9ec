#include <cmath>

#include "ops/blocks.h"
#include "ops/causal_conv1d.h"
#include "ops/gated_delta_rule.h"
#include "ops/product_lists.h"
#include "ops/strided.h"

namespace pypto_ops::delta_block {

using namespace blocks;
using causal_conv1d::kMostTaps;
using gated_delta_rule::kLargestHead;

void check_state(const Tensor& x, const Tensor& state) {
  check_dtype(state, "state", c10::promoteTypes(x.scalar_type(), at::kFloat));
  const auto fits = [&](int axis) {
    return 0 < state.size(axis) && state.size(axis) <= kLargestHead;
  };
  TORCH_CHECK(
      state.dim() == 4 && state.size(0) == x.size(0) && state.size(1) > 0 && fits(2) && fits(3),
      "state must have shape [", x.size(0),
      ", heads, key_size, value_size], with a head or more and sizes of 1 to ", kLargestHead,
      ", got ", state.sizes());
  check_writable(state, "state");
}

void check_convolution(const Tensor& x, int64_t channels, const Tensor& weight,
                       const Tensor& state) {
  check_dtype(weight, "conv_weight", x.scalar_type());
  TORCH_CHECK(weight.dim() == 2 && weight.size(0) == channels && 0 < weight.size(1) &&
                  weight.size(1) <= kMostTaps,
              "conv_weight must have shape [", channels, ", taps], with 1 to ", kMostTaps,
              " taps, got ", weight.sizes());
  const int64_t kept = std::max(state.dim() ? state.size(-1) : 0, weight.size(1));
  check_like(state, "conv_state", x.scalar_type(), {x.size(0), channels, kept});
  check_writable(state, "conv_state");
}

// The delta rule's g and beta. There is one for each head and token, so fp64 costs nothing.
std::pair<Tensor, Tensor> gates(const Tensor& a, const Tensor& b, const Tensor& a_log,
                                const Tensor& dt_bias) {
  constexpr double kLinearFrom = 20;  // As in torch's softplus.
  const Tensor g = rows::in_double(a), beta = rows::in_double(b);
  const Tensor logs = rows::in_double(a_log), biases = rows::in_double(dt_bias);
  double *const decays = g.data_ptr<double>(), *const shares = beta.data_ptr<double>();
  for (int64_t i = 0; i < g.numel(); ++i) {
    const int64_t head = i % logs.numel();
    const double step = decays[i] + biases.data_ptr<double>()[head];
    const double softplus = step > kLinearFrom ? step : std::log1p(std::exp(step));
    decays[i] = -std::exp(logs.data_ptr<double>()[head]) * softplus;
    shares[i] = 1 / (1 + std::exp(-shares[i]));
  }
  return {g, beta};
}

// The heads of `size` that start at feature `first` of a [batch, tokens, features].
cpu::Strided heads_from(const Tensor& tensor, int64_t first, int64_t size) {
  cpu::Strided heads = strided(tensor, "an operand");
  heads.strides[3] = heads.strides[2];
  heads.strides[2] *= size;
  heads.data += first * heads.strides[3];
  return heads;
}

void forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Arguments args(op, *stack);
  const Tensor x = args.tensor(), norm_weight = args.tensor();
  const Operands operands[] = {args.operands(), args.operands(), args.operands(), args.operands()};
  const Tensor conv_weight = args.tensor(), a_log = args.tensor(), dt_bias = args.tensor();
  const Tensor head_weight = args.tensor();
  Tensor conv_state = args.tensor(), state = args.tensor();
  const double eps = args.real();
  const std::string_view style = args.text();
  const bool quantize_input = args.flag();

  check_input(x, true);
  const at::ScalarType dtype = x.scalar_type();
  const int64_t hidden = x.size(2);
  const auto norm = checked_norm(norm_weight, "norm_weight", dtype, hidden, eps, style);
  check_state(x, state);
  const int64_t heads = state.size(1), key_size = state.size(2), value_size = state.size(3);
  const Projection qkv(operands[0], "qkv_", dtype, hidden, quantize_input);
  const Projection z(operands[1], "z_", dtype, hidden, quantize_input);
  const Projection b(operands[2], "b_", dtype, hidden, quantize_input);
  const Projection a(operands[3], "a_", dtype, hidden, quantize_input);
  const int64_t values = heads * value_size, key_heads = (qkv.features() - values) / (2 * key_size);
  const int64_t keys = key_heads * key_size;
  TORCH_CHECK(key_heads > 0 && qkv.features() == 2 * keys + values && heads % key_heads == 0,
              "qkv_weight must have 2 * key_heads * ", key_size, " + ", values,
              " rows, where key_heads divides ", heads, ", got ", qkv.features());
  z.check_features(values);
  b.check_features(heads);
  a.check_features(heads);
  check_convolution(x, qkv.features(), conv_weight, conv_state);
  for (const auto& [tensor, name] : {std::pair{&a_log, "a_log"}, {&dt_bias, "dt_bias"}}) {
    float_dtype(*tensor, name);
    check_shape(*tensor, name, {heads});
  }
  const auto head_norm =
      checked_norm(head_weight, "head_norm_weight", dtype, value_size, eps, "cast_first");

  const Tensor out = z.result_for(x);
  stack->push_back(out);
  if (out.numel() == 0) return;
  const MayFlush flush(
      {x, norm.weight(), norm.eps(), qkv.factor(), z.factor(), conv_weight, head_weight});
  const Tensor n = normed(norm, x), mixed = qkv.result_for(x), gate = z.result_for(x);
  const Tensor bs = b.result_for(x), as = a.result_for(x);
  run_all_in_parallel(
      {qkv.product(n, mixed), z.product(n, gate), b.product(n, bs), a.product(n, as)});
  const auto [g, beta] = gates(as, bs, a_log, dt_bias);
  const Tensor convolved =
      causal_conv1d::update(mixed.transpose(1, 2), conv_state, conv_weight, {}, true)
          .transpose(1, 2);

  const Tensor dense_state = state.contiguous();
  void* const memory = dense_state.mutable_data_ptr();
  gated_delta_rule::run({.q = heads_from(convolved, 0, key_size),
                         .k = heads_from(convolved, keys, key_size),
                         .v = heads_from(convolved, 2 * keys, value_size),
                         .g = strided(g, "g"),
                         .beta = strided(beta, "beta"),
                         .initial_state = memory,
                         .tokens = x.size(1),
                         .key_heads = key_heads,
                         .value_heads = heads,
                         .key_size = key_size,
                         .value_size = value_size,
                         .l2norm = true},
                        {.out = heads_from(out, 0, value_size), .state = memory}, x.size(0));
  if (!dense_state.is_same(state)) state.copy_(dense_state);

  cpu::Rows results = rows_of(out), by_head = rows_of(gate);
  results.stride = by_head.stride = value_size * x.element_size();
  on_this_thread([&] {
    head_norm.forward({out.numel() / value_size, value_size}, results, by_head, results);
  });
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("delta_block", torch::CppFunction::makeFromBoxedFunction<forward>());
}

}  // namespace pypto_ops::delta_block
