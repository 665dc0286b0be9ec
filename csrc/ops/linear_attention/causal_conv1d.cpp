#include "ops/linear_attention/causal_conv1d.h"

#include <ATen/EmptyTensor.h>

#include "cpu/linear_attention/causal_conv1d.h"
#include "ops/shared/flushing.h"
#include "ops/shared/offsets.h"
#include "ops/shared/strided.h"

namespace pypto_ops::causal_conv1d {

// Long enough that reading a tile's weights and earlier tokens costs little.
constexpr int64_t kTokensPerTile = 256;

cpu::ConvInputs checked(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                        bool silu) {
  TORCH_CHECK(x.dim() == 3, "x must have shape [batch, channels, tokens], got ", x.sizes());
  TORCH_CHECK(weight.dim() == 2, "weight must have shape [channels, taps], got ", weight.sizes());
  const int64_t taps = weight.size(1);
  check_shape(weight, "weight", {x.size(1), taps});
  TORCH_CHECK(1 <= taps && taps <= kMostTaps, "weight must have 1 to ", kMostTaps, " taps, got ",
              taps);
  if (bias) check_shape(*bias, "bias", {x.size(1)});
  return {.x = strided(x, "x"),
          .weight = strided(weight, "weight"),
          .bias = bias ? strided(*bias, "bias") : cpu::Strided{},
          .batch = x.size(0),
          .channels = x.size(1),
          .tokens = x.size(2),
          .taps = taps,
          .silu = silu};
}

cpu::ConvInputs cut_into(const Documents& documents, cpu::ConvInputs in) {
  in.offsets = documents.row(0);
  in.documents = documents.per_row();
  in.offsets_step = documents.row_step();
  return in;
}

Tensor channels_innermost_like(const Tensor& x) {
  return at::detail::empty_strided_cpu(x.sizes(), {x.size(2) * x.size(1), 1, x.size(1)},
                                       x.scalar_type());
}

int64_t channel_blocks(const cpu::ConvInputs& in) {
  return (in.channels + cpu::kConvChannels - 1) / cpu::kConvChannels;
}

void run(const cpu::ConvInputs& in, const cpu::ConvState& state, const Tensor& out) {
  if (out.numel() == 0) return;
  const cpu::Strided results = strided(out, "out");
  const int64_t span = state.size > 0 ? in.tokens : std::min(in.tokens, kTokensPerTile);
  const int64_t spans = (in.tokens + span - 1) / span, blocks = channel_blocks(in);
  const int64_t cost = (span + 2) * in.taps * std::min(in.channels, cpu::kConvChannels);
  parallel_for(0, in.batch * spans * blocks, grain(cost), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t token = i / blocks % spans * span;
      const cpu::ConvTile tile{.batch = i / blocks / spans,
                               .channel = i % blocks * cpu::kConvChannels,
                               .token = token,
                               .end_token = std::min(token + span, in.tokens)};
      PYPTO_LOOP(causal_conv1d)(in, state, results, tile);
    }
  });
}

Tensor forward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, bool silu,
               const OptionalTensor& offsets) {
  const cpu::ConvInputs in = checked(x, weight, bias, silu);
  const Documents documents(offsets, in.batch, in.tokens);
  Tensor out = channels_innermost_like(x);
  run_flushing({x, weight, Factor::term(bias)}, {out},
               [&] { run(cut_into(documents, in), {}, out); });
  return out;
}

Tensor update(const Tensor& given_x, Tensor& state, const Tensor& given_weight,
              const OptionalTensor& given_bias, bool silu) {
  const Tensor x = copy_if_overlapping(given_x, state);
  const Tensor weight = copy_if_overlapping(given_weight, state);
  const OptionalTensor bias = given_bias ? copy_if_overlapping(*given_bias, state) : given_bias;
  const cpu::ConvInputs in = checked(x, weight, bias, silu);
  TORCH_CHECK(state.dim() == 3, "state must have shape [batch, channels, tokens], got ",
              state.sizes());
  const int64_t size = state.size(2);
  check_shape(state, "state", {in.batch, in.channels, size});
  TORCH_CHECK(size >= in.taps - 1, "state must hold at least ", in.taps - 1, " tokens, got ", size);
  check_writable(state, "state");

  const Tensor dense_state = state.contiguous();
  dense_state.mutable_data_ptr();  // A lazy clone must stop sharing its memory.
  Tensor out = channels_innermost_like(x);
  const Documents documents(std::nullopt, in.batch, in.tokens);
  run(cut_into(documents, in), {.tokens = strided(dense_state, "state"), .size = size}, out);
  if (!dense_state.is_same(state)) state.copy_(dense_state);
  return out;
}

std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad, const Tensor& x,
                                            const Tensor& weight, const OptionalTensor& bias,
                                            bool silu, const OptionalTensor& offsets) {
  const cpu::ConvInputs in = checked(x, weight, bias, silu);
  check_dtype(grad, "grad", x.scalar_type());
  check_shape(grad, "grad", x.sizes());
  const Documents documents(offsets, in.batch, in.tokens);
  const Tensor dx = channels_innermost_like(x);
  const Tensor dweight = empty(weight.sizes(), weight.scalar_type());
  const Tensor dbias = empty({in.channels}, c10::promoteTypes(x.scalar_type(), at::kFloat));
  if (x.numel() == 0) return {dx, dweight.zero_(), dbias.zero_()};
  const cpu::ConvGradients grads{.out = strided(grad, "grad"),
                                 .x = strided(dx, "x"),
                                 .weight = strided(dweight, "weight"),
                                 .bias = strided(dbias, "bias")};
  run_flushing({grad, x, weight, Factor::term(bias)}, {dx, dweight, dbias}, [&] {
    const int64_t cost = in.batch * in.tokens * in.taps * cpu::kConvChannels;
    parallel_for(0, channel_blocks(in), grain(cost), [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) {
        PYPTO_LOOP(causal_conv1d_backward)(cut_into(documents, in), grads,
                                           block * cpu::kConvChannels);
      }
    });
  });
  return {dx, dweight, dbias};
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("causal_conv1d", forward);
  m.impl("causal_conv1d_update", update);
  m.impl("_causal_conv1d_backward", backward);
}

}  // namespace pypto_ops::causal_conv1d
