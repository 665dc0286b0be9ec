#include "ops/decoding/delta_block.h"

#include <cmath>

#include "ops/linear_attention/causal_conv1d.h"
#include "ops/linear_attention/gated_delta_rule.h"
#include "ops/shared/strided.h"

namespace pypto_ops::delta_block {

using namespace blocks;
using causal_conv1d::kMostTaps;
using gated_delta_rule::kLargestHead;

void check_state(const Call& call, const Tensor& state, bool keeps_history) {
  check_dtype(state, "state", c10::promoteTypes(call.dtype, at::kFloat));
  const at::IntArrayRef shape = state.sizes().slice(keeps_history);
  const auto fits = [&](int axis) { return 0 < shape[axis] && shape[axis] <= kLargestHead; };
  TORCH_CHECK(shape.size() == 4 && shape[0] == call.batch && shape[1] > 0 && fits(2) && fits(3),
              "state must have shape [", call.batch,
              ", heads, key_size, value_size], with at least one head and sizes of 1 to ",
              kLargestHead, ", got ", shape);
  if (keeps_history) {
    check_shape(state, "state", {call.tokens + 1, shape[0], shape[1], shape[2], shape[3]});
  }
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

// A table as [batch, tokens, heads, size], from feature `first` on.
cpu::Strided heads_of(const Table& table, int64_t tokens, int64_t size, int64_t first = 0) {
  const int64_t row = table.rows.stride;
  return {table.from(0, first).data,
          {tokens * row, row, size * table.element, table.element},
          table.rows.dtype};
}

// A table as [batch, channels, tokens].
cpu::Strided channels_of(const Table& table, int64_t tokens) {
  const int64_t row = table.rows.stride;
  return {table.rows.data, {tokens * row, table.element, row}, table.rows.dtype};
}

Block::Block(Call& call, const Table& x, const Weights& weights, const Tensor& conv_state,
             const Tensor& state, bool keeps_history)
    : input_(call, x, weights.norm, "norm_weight"),
      qkv_(call, weights.qkv, "qkv_", call.hidden),
      z_(call, weights.z, "z_", call.hidden),
      b_(call, weights.b, "b_", call.hidden),
      a_(call, weights.a, "a_", call.hidden),
      conv_weight_(weights.conv),
      offsets_{0, call.tokens} {
  check_state(call, state, keeps_history);
  const int64_t heads = state.size(-3), key_size = state.size(-2), value_size = state.size(-1);
  const int64_t channels = qkv_.features(), values = heads * value_size, tokens = call.tokens;
  const int64_t key_heads = (channels - values) / (2 * key_size), keys = key_heads * key_size;
  TORCH_CHECK(key_heads > 0 && channels == 2 * keys + values && heads % key_heads == 0,
              "qkv_weight must have 2 * key_heads * ", key_size, " + ", values,
              " rows, where key_heads divides ", heads, ", got ", channels);
  z_.check_features(values);
  b_.check_features(heads);
  a_.check_features(heads);
  check_convolution(call.x, channels, conv_weight_, conv_state);
  for (const auto& [given, name] :
       {std::pair{&weights.a_log, "a_log"}, {&weights.dt_bias, "dt_bias"}}) {
    float_dtype(*given, name);
    check_shape(*given, name, {heads});
  }
  head_norm_ = call.norm(weights.head_norm, "head_norm_weight", value_size, "cast_first");
  head_norm_->set_activation(weights.activation);

  // These are widened while the states are written.
  const auto apart = [&](const Tensor& given) {
    return copy_if_overlapping(copy_if_overlapping(given, conv_state), state).contiguous();
  };
  a_log_ = apart(weights.a_log), dt_bias_ = apart(weights.dt_bias);
  for (Table* each : {&logs_, &biases_}) *each = call.work.table(1, heads, at::kDouble);
  mixed_ = call.table(channels), convolved_ = call.table(channels), gate_ = call.table(values);
  bs_ = call.table(heads), as_ = call.table(heads);
  for (Table* each : {&decays_, &betas_}) *each = call.work.table(call.rows, heads, at::kDouble);
  const Table& normed = input_.out;
  products_ = {qkv_.product(call, normed, mixed_), z_.product(call, normed, gate_),
               b_.product(call, normed, bs_), a_.product(call, normed, as_)};
  conv_ = {.x = channels_of(mixed_, tokens),
           .weight = strided(conv_weight_, "conv_weight"),
           .batch = call.batch,
           .channels = channels,
           .tokens = tokens,
           .taps = conv_weight_.size(1),
           .silu = true,
           .offsets = offsets_.data(),
           .documents = 1};
  conv_state_ = {strided(call.dense_in_place(conv_state), "conv_state"), conv_state.size(2)};
  delta_ = {.q = heads_of(convolved_, tokens, key_size),
            .k = heads_of(convolved_, tokens, key_size, keys),
            .v = heads_of(convolved_, tokens, value_size, 2 * keys),
            .g = heads_of(decays_, tokens, 1),
            .beta = heads_of(betas_, tokens, 1),
            .tokens = keeps_history ? 1 : tokens,
            .key_heads = key_heads,
            .value_heads = heads,
            .key_size = key_size,
            .value_size = value_size,
            .l2norm = true};
  state_ = static_cast<char*>(call.dense_in_place(state).mutable_data_ptr());
  if (keeps_history) history_step_ = state.nbytes() / state.size(0);
  call.cost += 4.0 * call.rows * values * key_size;
}

// The delta rule's g and beta. There is one for each head and token, so fp64 costs nothing.
void Block::find_gates() const {
  constexpr double kLinearFrom = 20;  // As in torch's softplus.
  const int64_t heads = delta_.value_heads, count = conv_.batch * conv_.tokens * heads;
  PYPTO_LOOP(widen_row)(count, as_.rows, 0, decays_.rows);
  PYPTO_LOOP(widen_row)(count, bs_.rows, 0, betas_.rows);
  PYPTO_LOOP(widen_row)(heads, rows_of(a_log_), 0, logs_.rows);
  PYPTO_LOOP(widen_row)(heads, rows_of(dt_bias_), 0, biases_.rows);
  double* const decays = reinterpret_cast<double*>(decays_.rows.data);
  double* const betas = reinterpret_cast<double*>(betas_.rows.data);
  const double* const logs = reinterpret_cast<double*>(logs_.rows.data);
  const double* const biases = reinterpret_cast<double*>(biases_.rows.data);
  for (int64_t i = 0; i < count; ++i) {
    const double step = decays[i] + biases[i % heads];
    const double softplus = step > kLinearFrom ? step : std::log1p(std::exp(step));
    decays[i] = -std::exp(logs[i % heads]) * softplus;
    betas[i] = 1 / (1 + std::exp(-betas[i]));
  }
}

// Takes one head of one sequence through its tokens, and through the gated norm.
void Block::recur(int64_t sequence, int64_t head) const {
  const int64_t tokens = conv_.tokens, size = delta_.value_size;
  const int64_t parts = at::divup(size, cpu::kDeltaColumns);
  const int64_t first = (sequence * delta_.value_heads + head) * parts;
  cpu::DeltaInputs in = delta_;
  cpu::DeltaResults results{heads_of(out, tokens, size)};
  for (int64_t token = 0; token < tokens; token += in.tokens) {
    in.initial_state = state_ + token * history_step_;
    results.state = state_ + (token + 1) * history_step_;
    PYPTO_LOOP(gated_delta_rule)(in, results, first, first + parts);
    for (cpu::Strided* each : {&in.q, &in.k, &in.v, &in.g, &in.beta, &results.out}) {
      each->data += each->strides[1];
    }
  }
  const cpu::Rows rows = out.from(sequence * tokens, head * size);
  head_norm_->forward({tokens, size}, rows, gate_.from(sequence * tokens, head * size), rows);
}

void Block::run(Member& member, Products next) const {
  const int64_t tiles = at::divup(conv_.channels, cpu::kConvChannels), heads = delta_.value_heads;
  input_.run(member, products_);
  member.multiply(products_);
  member.share(conv_.batch * tiles + 1, [&](int64_t task) {
    if (task == conv_.batch * tiles) return find_gates();
    const cpu::ConvTile tile{task / tiles, task % tiles * cpu::kConvChannels, 0, conv_.tokens};
    PYPTO_LOOP(causal_conv1d)(conv_, conv_state_, channels_of(convolved_, conv_.tokens), tile);
  });
  member.share(conv_.batch * heads, [&](int64_t task) { recur(task / heads, task % heads); });
  member.expect(next);
}

void forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Arguments args(op, *stack);
  const Tensor x = args.tensor();
  Weights weights{args.tensor(), args.operands(), args.operands(), args.operands(), args.operands(),
                  args.tensor(), args.tensor(),   args.tensor(),   args.tensor()};
  const Tensor conv_state = args.tensor(), state = args.tensor();
  Call call{x, true, args.real(), args.text(), args.flag()};
  check_apart(state, "state", conv_state, "conv_state");
  // Only this is still read while a state is written.
  weights.conv = copy_if_overlapping(weights.conv, conv_state);
  Block block(call, call.x, weights, conv_state, state);
  const Tensor out = empty({call.batch, call.tokens, block.features()}, call.dtype);
  block.out = out;
  call.run([&](Member& member) { block.run(member); });
  stack->push_back(out);
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("delta_block", torch::CppFunction::makeFromBoxedFunction<forward>());
}

}  // namespace pypto_ops::delta_block
