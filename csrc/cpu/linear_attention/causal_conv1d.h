#pragma once

#include "cpu/shared/strided.h"

namespace pypto_ops::cpu {

// The arithmetic is in double if x is, and otherwise in float.
struct ConvInputs {
  Strided x, weight, bias;
  int64_t batch, channels, tokens, taps;
  bool silu;
  // Each sequence has `documents + 1` offsets, which start `offsets_step` after the last one's.
  const int64_t* offsets = nullptr;
  int64_t documents = 0, offsets_step = 0;
};

// The `size` tokens before x, contiguous. The loop moves x's tokens into it.
struct ConvState {
  Strided tokens;
  int64_t size = 0;
};

struct ConvGradients {
  Strided out, x, weight, bias;
};

// Channels that are taken together, so that their weights and last tokens stay in the L1 cache.
constexpr int64_t kConvChannels = 512;

// At most kConvChannels channels of some of a sequence's tokens: all of them, if there is a state.
struct ConvTile {
  int64_t batch, channel, token, end_token;
};

template <Isa>
void causal_conv1d(const ConvInputs& in, const ConvState& state, const Strided& out,
                   const ConvTile& tile);

// Takes the whole batch, for at most kConvChannels channels.
template <Isa>
void causal_conv1d_backward(const ConvInputs& in, const ConvGradients& grads, int64_t channel);

}  // namespace pypto_ops::cpu
