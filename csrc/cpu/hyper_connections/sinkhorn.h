#pragma once

#include "cpu/shared/types.h"

namespace pypto_ops::cpu {

// A run of `count` contiguous n x n matrices. Runs of kSinkhornGroup fill every lane.
struct SinkhornArgs {
  const void* x;
  const void* grad;  // of the result; read by sinkhorn_backward only
  void* out;         // the result, or the gradient of x; may be x or grad
  int64_t count, n, num_iters;
  double eps;
  DType dtype;
};

constexpr int64_t kSinkhornGroup = 16;
// Larger matrices are taken one at a time.
constexpr int64_t kSinkhornLargestGrouped = 16;

template <Isa>
void sinkhorn(const SinkhornArgs& args);

template <Isa>
void sinkhorn_backward(const SinkhornArgs& args);

}  // namespace pypto_ops::cpu
