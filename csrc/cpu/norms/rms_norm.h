#pragma once

#include "cpu/shared/rows.h"

namespace pypto_ops::cpu {

struct Norm {
  // One row that multiplies the normalised input, in the dtype of the arithmetic: fp64 if any
  // operand is, and fp32 otherwise.
  Rows scale;
  double eps;
  bool round_unit;    // Round the normalised input to x's dtype before it is scaled.
  bool round_scaled;  // Round the product to x's dtype before it is gated.
  bool sigmoid_gate;  // The gate acts through a sigmoid, and not through SiLU.
};

// `gate` may be absent.
template <Isa>
void rms_norm(const Norm& norm, Extent extent, Rows x, Rows gate, Rows out);

struct NormGradients {
  Rows grad, x, grad_x;
  Rows gate = {}, grad_gate = {};
  Rows addend = {};  // Added to grad_x.
  // Single rows in the scale's dtype. The first is added to; the second is working memory.
  void *grad_scale = nullptr, *scratch = nullptr;
};

template <Isa>
void rms_norm_backward(const Norm& norm, Extent extent, const NormGradients& operands);

// scale = weight + shift, in fp32 or fp64. Other ops use it to convert any row.
template <Isa>
void widen_row(int64_t width, Rows weight, double shift, Rows scale);

template <Isa>
void add_rows(Extent extent, Rows a, Rows b, Rows sum);

}  // namespace pypto_ops::cpu
