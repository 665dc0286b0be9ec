#pragma once

#include "cpu/types.h"

namespace pypto_ops::cpu {

// out = x weight^T + bias. All are contiguous, but that the rows of weight may lie apart.
struct LinearArgs {
  const void *x, *weight, *bias;  // bias may be null
  void* out;
  int64_t rows, in_features, out_features;
  int64_t weight_pitch;  // in elements
  DType dtype;
};

// Computes the output features from `begin` to `end`, reading each weight once.
template <Isa>
void linear(const LinearArgs& args, int64_t begin, int64_t end);

}  // namespace pypto_ops::cpu
