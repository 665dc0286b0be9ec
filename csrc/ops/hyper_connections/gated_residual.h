#pragma once

#include "cpu/hyper_connections/streams.h"
#include "ops/decoding/blocks.h"

namespace pypto_ops::gated_residual {

struct Weights {
  Operands down, up;
  std::optional<Operands> inject;
};

// The prefixes of the arguments' names.
struct Names {
  const char *down, *up, *inject;
};

// Mixes a token's streams into the input of a layer's attention or MLP.
class Block {
 public:
  // `norm` has a group for each of the `count` streams, and must outlive this. `weights` gets a
  // number for each stream, if there is an `inject`.
  Block(blocks::Call& call, const Table& streams, int64_t count, const rms_norm::Norm& norm,
        const Weights& given, Names names, const Table& mixed, const Table& weights);

  // `next` are the products that follow.
  void run(Member& member, Products next = {}) const;

  // Adds that branch's result to the streams, by the weights that `run` has found.
  void inject(Member& member, const Table& result) const;

 private:
  // A stage that calls `body` with runs of `each` tokens, and with the first token of a run.
  void for_tokens(Member& member, int64_t each,
                  c10::function_ref<void(cpu::StreamExtent, int64_t)> body) const;

  const rms_norm::Norm& norm_;
  const cpu::StreamExtent extent_;
  const Table streams_, mixed_, weights_;
  const blocks::Projection down_, up_;
  std::optional<blocks::Projection> inject_;
  Table normed_, low_, logits_;
  c10::SmallVector<cpu::Product, 2> first_;
  cpu::Product second_;
};

}  // namespace pypto_ops::gated_residual
