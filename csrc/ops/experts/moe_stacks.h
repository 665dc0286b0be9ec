// The experts' two stacks of matrices, plain or quantised.
#pragma once

#include "ops/products/linear_layer.h"

namespace pypto_ops::moe {

// What errors call a stack's weight, and the prefix of its other tensors' names.
struct Names {
  const char *weight, *prefix;
};

struct Stacks {
  Stacks(const Operands& gate_up, const Operands& down, std::array<Names, 2> names,
         at::ScalarType dtype, int64_t hidden, bool quantize_input);

  int64_t inner, count;
  LinearLayer down, gate_up;
};

}  // namespace pypto_ops::moe
