// The inner loops of Qwen4's gated residual. A row of streams has `count` of them side by side.
#pragma once

#include "cpu/shared/rows.h"

namespace pypto_ops::cpu {

struct StreamExtent {
  int64_t rows, count, hidden;
};

// The mean over the streams of sigmoid(logits) * streams.
template <Isa>
void mix_streams(StreamExtent extent, Rows streams, Rows logits, Rows out);

template <Isa>
void mix_streams_backward(StreamExtent extent, Rows grad, Rows streams, Rows logits,
                          Rows grad_streams, Rows grad_logits);

// Adds x to each stream, times that stream's weight. `out` may be `streams`.
template <Isa>
void inject_streams(StreamExtent extent, Rows x, Rows streams, Rows weights, Rows out);

template <Isa>
void inject_streams_backward(StreamExtent extent, Rows grad, Rows x, Rows weights, Rows grad_x,
                             Rows grad_weights);

// In place: silu(low / count) on rows of `rank`, and 2 * sigmoid(weights / count) on rows of
// `count`. `weights` may be absent.
template <Isa>
void activate_stream_gates(StreamExtent extent, int64_t rank, Rows low, Rows weights);

}  // namespace pypto_ops::cpu
