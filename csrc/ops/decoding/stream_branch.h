// The gated residual around one branch (attention or MLP) of a layer in `decoder_layers`.
#pragma once

#include "ops/decoding/named_weights.h"
#include "ops/hyper_connections/gated_residual.h"
#include "ops/hyper_connections/streams.h"

namespace pypto_ops::decoder_layers {

// The name of the branch's norm weight, and the prefixes of its gated residual's products.
struct BranchNames {
  const char* norm;
  gated_residual::Names products;
};
constexpr BranchNames kBranchNames[]{
    {"norm_weight", {"mix_down_", "mix_up_", "inject_"}},
    {"mlp_norm_weight", {"mlp_mix_down_", "mlp_mix_up_", "mlp_inject_"}}};

// The width of one of a layer's streams. It has one for each row of `inject_weight`.
inline int64_t stream_width(const Tensor& x, NamedWeights named) {
  const Tensor weight = named.tensor("inject_weight");
  TORCH_CHECK(weight.dim() == 2 && weight.size(0) >= 2,
              "inject_weight must have a row for each of two or more streams, got shape ",
              weight.sizes());
  return streams::checked_width(x, "x", weight.size(0));
}

class StreamBranch {
 public:
  // `call.hidden` is the width of a stream. `input` gets their mix.
  StreamBranch(blocks::Call& call, const Table& streams, NamedWeights& named,
               const Tensor& norm_weight, const BranchNames& names, const Table& input)
      : input(input),
        result(call.table(call.hidden)),
        bytes_(call.rows * result.rows.stride),
        norm_(call.norm(norm_weight, names.norm, streams.width)) {
    const int64_t count = streams.width / call.hidden;
    const auto& [down, up, inject] = names.products;
    const gated_residual::Weights weights{named.operands(down), named.operands(up),
                                          named.operands(inject)};
    norm_.set_group_size(call.hidden);
    gates_.emplace(call, streams, count, norm_, weights, names.products, input, call.table(count));
  }

  // Writes `input`.
  void begin(Member& member) const { gates_->run(member); }

  // For a block that adds to its result.
  void clear(Member& member) const {
    member.share(1, [&](int64_t) { std::memset(result.rows.data, 0, bytes_); });
  }

  // Adds `result` to the streams.
  void end(Member& member) const { gates_->inject(member, result); }

  const Table input, result;

 private:
  const int64_t bytes_;
  rms_norm::Norm norm_;
  std::optional<gated_residual::Block> gates_;
};

}  // namespace pypto_ops::decoder_layers
