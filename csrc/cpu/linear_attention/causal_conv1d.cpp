// Registers run across channels, which is how models lay x out, and a ring holds the last tokens.
#include "cpu/linear_attention/causal_conv1d.h"

#include "cpu/shared/strided_rows.h"

namespace pypto_ops::cpu {
namespace {

// One row of channels for each of the last `taps` tokens.
template <class A>
class Ring {
 public:
  Ring(int64_t taps, int64_t channels) : memory_(taps, channels), rows_(new A*[taps]), taps_(taps) {
    for (int64_t tap = 0; tap < taps; ++tap) rows_[tap] = memory_[tap];
  }

  // The row that this column of the weight multiplies. The last is the newest.
  A* operator[](int64_t tap) const { return rows_[tap]; }

  // Makes the oldest row the newest, and returns it.
  A* advance() {
    A* const oldest = rows_[0];
    std::copy(&rows_[1], &rows_[taps_], &rows_[0]);
    return rows_[taps_ - 1] = oldest;
  }

  void clear() const { memory_.clear(taps_); }

 private:
  const Zeros<A> memory_;
  const std::unique_ptr<A*[]> rows_;
  const int64_t taps_;
};

// Slides along the tokens of some channels. Those before the first that it reads are zero.
template <class A>
struct Window {
  Window(const ConvInputs& in, int64_t channel)
      : in(in),
        channel(channel),
        channels(std::min(kConvChannels, in.channels - channel)),
        weights(in.taps + 1, channels),
        ring(in.taps, channels) {
    for (int64_t tap = 0; tap < in.taps; ++tap) {
      read_row(weights[tap], in.weight.along(0, channel, tap), channels);
    }
    if (in.bias.data) read_row(weights[in.taps], in.bias.along(0, channel), channels);
  }

  void read(A* to, const Strided& from, int64_t batch, int64_t token) const {
    if (token + 2 < in.tokens) prefetch_row(from.along(1, batch, channel, token + 2), channels);
    read_row(to, from.along(1, batch, channel, token), channels);
  }

  void slide(int64_t batch, int64_t token) { read(ring.advance(), in.x, batch, token); }

  void convolve(A* out) const {
    set_scaled(out, A{1}, weights[in.taps], channels);
    for (int64_t tap = 0; tap < in.taps; ++tap) add_product(out, weights[tap], ring[tap]);
  }

  void add_product(A* to, const A* a, const A* b) const {
    for (int64_t i = 0, size = channels; i < size; i += kLanes<A>) {
      store(to + i, load(to + i) + load(a + i) * load(b + i));
    }
  }

  const ConvInputs& in;
  const int64_t channel, channels;
  const Zeros<A> weights;  // a row per tap, then the bias
  Ring<A> ring;
};

template <class A>
void move_into_state(const Window<A>& window, const ConvState& state, int64_t batch, A* row) {
  const int64_t tokens = window.in.tokens, kept = std::max<int64_t>(state.size - tokens, 0);
  if (kept > 0) {
    // One move shifts every channel. What crosses into a neighbour is overwritten below.
    const Row all = state.tokens.along(2, batch, window.channel);
    const int64_t moved = window.channels * state.size - tokens;
    std::memmove(all.data, all.data + tokens * all.stride, moved * all.stride);
  }
  for (int64_t slot = kept; slot < state.size; ++slot) {
    window.read(row, window.in.x, batch, tokens - state.size + slot);
    write_row(state.tokens.along(1, batch, window.channel, slot), row, window.channels);
  }
}

template <class A>
void forward(const ConvInputs& in, const ConvState& state, const Strided& out,
             const ConvTile& tile) {
  Window<A> window(in, tile.channel);
  const int64_t channels = window.channels;
  const Zeros<A> result(1, channels);
  A* const row = result[0];
  const int64_t* const offsets = in.offsets + tile.batch * in.offsets_step;
  const int64_t* next_document = std::upper_bound(offsets, offsets + in.documents, tile.token);
  for (int64_t token = tile.token - in.taps + 1; token < tile.token; ++token) {
    if (token >= next_document[-1]) {
      window.slide(tile.batch, token);
    } else if (state.size > 0) {
      const Row earlier = state.tokens.along(1, tile.batch, tile.channel, state.size + token);
      read_row(window.ring.advance(), earlier, channels);
    }
  }
  for (int64_t token = tile.token; token < tile.end_token; ++token) {
    if (token == *next_document) window.ring.clear();
    while (token == *next_document) ++next_document;
    if (token + 2 < tile.end_token) {
      prefetch_row(out.along(1, tile.batch, tile.channel, token + 2), channels);
    }
    window.slide(tile.batch, token);
    window.convolve(row);
    if (in.silu) {
      for (int64_t i = 0; i < channels; i += kLanes<A>) store(row + i, silu(load(row + i)));
    }
    write_row(out.along(1, tile.batch, tile.channel, token), row, channels);
  }
  move_into_state(window, state, tile.batch, row);
}

// Sums of the weight's and the bias's gradients go into doubles after this many tokens.
constexpr int64_t kTokensPerSum = 32;

template <class A>
void backward(const ConvInputs& in, const ConvGradients& grads, int64_t channel) {
  Window<A> window(in, channel);
  const int64_t channels = window.channels, taps = in.taps;
  Ring<A> d_x(taps, channels);
  const Zeros<A> rows(2, channels), sums(taps + 1, channels);
  const Zeros<double> totals(taps + 1, channels);
  A *const grad = rows[0], *const convolved = rows[1];

  for (int64_t document = 0; document < in.batch * in.documents; ++document) {
    const int64_t batch = document / in.documents;
    const int64_t* const bounds = in.offsets + batch * in.offsets_step + document % in.documents;
    const int64_t begin = bounds[0], end = bounds[1];
    if (begin == end) continue;
    window.ring.clear();
    // The gradient of a token is complete taps - 1 tokens later.
    for (int64_t token = begin; token < end + taps - 1; ++token) {
      std::fill_n(d_x.advance(), channels, A{});
      if (token < end) {
        window.slide(batch, token);
        window.read(grad, grads.out, batch, token);
        if (in.silu) {
          window.convolve(convolved);
          for (int64_t i = 0; i < channels; i += kLanes<A>) {
            const Vec<A> total = load(convolved + i), gate = sigmoid(total);
            store(grad + i, load(grad + i) * gate * (1 + total * (1 - gate)));
          }
        }
        for (int64_t tap = 0; tap < taps; ++tap) {
          window.add_product(d_x[tap], grad, window.weights[tap]);
          window.add_product(sums[tap], grad, window.ring[tap]);
        }
        add_scaled(sums[taps], A{1}, grad, channels);
      }
      if (token >= begin + taps - 1) {
        write_row(grads.x.along(1, batch, channel, token - taps + 1), d_x[0], channels);
      }
      if ((token + 1) % kTokensPerSum != 0 && token + 1 != end) continue;
      for (int64_t row = 0; row <= taps; ++row) {
        for (int64_t i = 0; i < channels; ++i) totals[row][i] += std::exchange(sums[row][i], A{});
      }
    }
  }
  for (int64_t row = 0; row <= taps; ++row) {
    std::copy_n(totals[row], channels, grad);
    write_row(row < taps ? grads.weight.along(0, channel, row) : grads.bias.along(0, channel), grad,
              channels);
  }
}

}  // namespace

template <>
void causal_conv1d<kIsa>(const ConvInputs& in, const ConvState& state, const Strided& out,
                         const ConvTile& tile) {
  (in.x.dtype == DType::f64 ? forward<double> : forward<float>)(in, state, out, tile);
}

template <>
void causal_conv1d_backward<kIsa>(const ConvInputs& in, const ConvGradients& grads,
                                  int64_t channel) {
  (in.x.dtype == DType::f64 ? backward<double> : backward<float>)(in, grads, channel);
}

}  // namespace pypto_ops::cpu
