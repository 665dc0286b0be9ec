// The experts' matrices, plain or quantised, and what goes with them.
#pragma once

#include "ops/products/quantized_linear.h"
#include "ops/shared/operands.h"

namespace pypto_ops::moe {

// What errors call a stack's weight, and how the names of its other tensors begin.
struct Names {
  const char *weight, *prefix;
};

// A checked linear layer for each expert. A plain one is used where it lies if its rows or its
// columns are contiguous.
class Stack {
 public:
  Stack(const Operands& operands, Names names, at::ScalarType dtype, std::array<int64_t, 3> shape,
        bool quantize_input);

  // The product's weight, epilogue and rounding. `backward` gives the gradient of its input.
  cpu::Product product(int64_t expert, bool backward) const;

  // It has no data if there are no biases.
  cpu::Rows bias(int64_t expert) const { return entry(bias_, expert); }

  bool rounds_input() const { return rounds_; }

  // What the stack adds to its input's factors, for `MayFlush`.
  Factor factor() const { return quantized_ ? quantized_->scale : plain_; }

 private:
  static cpu::Rows entry(const Tensor& tensor, int64_t expert);

  std::optional<quantized_linear::Stored> quantized_;
  Tensor plain_, bias_, input_scale_;
  bool rounds_, transposed_ = false;  // `plain_` is the transpose of what was given.
};

struct Stacks {
  Stacks(const Operands& gate_up, const Operands& down, std::array<Names, 2> names,
         at::ScalarType dtype, int64_t hidden, bool quantize_input);

  int64_t inner, count;
  Stack down, gate_up;
};

}  // namespace pypto_ops::moe
