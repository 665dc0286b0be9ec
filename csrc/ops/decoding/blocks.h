// What the blocks of a decoder layer share. A block is an object that checks its operands when it
// is made, and has a `run` for a team's members. Each is an op, and `decoder_layers` chains them.
#pragma once

#include <ATen/core/stack.h>

#include "ops/norms/rms_norm.h"
#include "ops/pointwise/gating.h"
#include "ops/products/linear_layer.h"
#include "ops/shared/table.h"
#include "ops/shared/team.h"

namespace pypto_ops::blocks {

// Reads a call's arguments in order. A block has too many to list in a signature.
class Arguments {
 public:
  Arguments(const c10::OperatorHandle& op, torch::jit::Stack& stack);

  Tensor tensor() { return next().toTensor(); }
  OptionalTensor optional();
  Operands operands() { return {tensor(), optional(), optional(), optional()}; }
  c10::ArrayRef<c10::IValue> list() { return next().toListRef(); }
  std::optional<double> optional_real() { return next().toOptional<double>(); }
  std::optional<std::vector<int64_t>> integers() {
    return next().toOptional<std::vector<int64_t>>();
  }
  int64_t integer() { return next().toInt(); }
  double real() { return next().toDouble(); }
  bool flag() { return next().toBool(); }
  std::string_view text() { return next().toStringRef(); }

 private:
  const c10::IValue& next() { return values_[read_++]; }

  std::vector<c10::IValue> values_;
  size_t read_ = 0;
};

// What all the blocks of a call have in common.
struct Call {
  // x is [batch, tokens, hidden] if `by_sequence`, and otherwise [..., hidden].
  Call(const Tensor& x, bool by_sequence, double eps, std::string_view style, bool quantize_input);

  // Working memory with a row for each token.
  Table table(int64_t width) { return work.table(rows, width, dtype); }

  // A norm of `width` elements. Unlike `rms_norm`, a block wants its weight in the dtype of x.
  rms_norm::Norm norm(const Tensor& weight, const char* name, int64_t width,
                      std::string_view own_style = {}) const;

  // Runs the stages, and then finishes the writes.
  void run(c10::function_ref<void(Member&)> body);

  // `state`, or a contiguous copy that `run` writes back.
  Tensor dense_in_place(const Tensor& state);

  Tensor x;  // Contiguous.
  at::ScalarType dtype;
  int64_t batch, tokens, rows, hidden;
  double eps;
  std::string_view style;
  bool quantize_input;
  Gating gating;
  Workspace work;
  double cost = 0;  // Each block adds its own.

 private:
  std::vector<std::pair<Tensor, Tensor>> copies_;
};

// A block's linear layer.
class Projection {
 public:
  // The arguments' names begin with `prefix`.
  Projection(const Call& call, const Operands& operands, const char* prefix, int64_t depth);

  int64_t features() const { return features_; }
  void check_features(int64_t wanted) const;

  cpu::Product product(Call& call, const Table& x, const Table& out, cpu::Rows residual = {}) const;

 private:
  const char* prefix_;
  LinearLayer layer_;
  int64_t features_;
};

// The norm with which a block begins. It does nothing if x holds residual streams, whose mix is
// already normalised.
class InputNorm {
 public:
  InputNorm(Call& call, const Table& x, const Tensor& weight, const char* name);

  // `next` are the products that follow.
  void run(Member& member, Products next) const;

  const rms_norm::Norm norm;
  const Table out;

 private:
  const Table x_;
  const int64_t rows_;
};

}  // namespace pypto_ops::blocks
