// The inner loops of mhc_pre and mhc_post. Every tensor is contiguous. One marked "wide" is fp64
// if the streams are, and otherwise fp32; the others have the streams' dtype.
#pragma once

#include "cpu/shared/rows.h"

namespace pypto_ops::cpu {

constexpr int64_t kMhcMostStreams = 32;
// The projection runs fastest on whole groups of tokens and of the weight's rows.
constexpr int64_t kMhcTokenGroup = 6, kMhcRowGroup = 4;

struct MhcStreams {
  const void* data;  // [tokens, n, hidden]
  int64_t tokens, n, hidden;
  DType dtype;
};

struct MhcPreArgs {
  MhcStreams streams;
  const void* weight;  // [rows, n * hidden], wide or not
  DType weight_dtype;
  const void *bias, *scale;  // wide
  int64_t rows, num_iters;   // rows is n * (n + 2): pre, post, then comb
  double eps, norm_eps;
  // Wide [tokens, rows + 1]: the product of the weight with the streams as they are, then their
  // sum of squares. The norm is one factor per token, so it can be applied afterwards.
  void* products;
};

struct MhcPreResults {
  void *post, *comb;  // wide
  void* collapsed;
};

struct MhcPreGrads {
  const void *post, *comb;  // wide
  const void* collapsed;
  // Wide, passed from mhc_gates_backward to the two later steps.
  void* logits;    // [tokens, rows]
  void* products;  // [tokens, rows + 1]
  void* pre;       // [tokens, n]: the gates themselves
  void* streams;
  void *weight, *bias, *scale;  // wide
};

// Fills those rows of `products`; the call that has row 0 also writes the sum of squares.
template <Isa>
void mhc_project(const MhcPreArgs& args, Range tokens, Range rows);

template <Isa>
void mhc_gates(const MhcPreArgs& args, const MhcPreResults& results, Range tokens);

template <Isa>
void mhc_gates_backward(const MhcPreArgs& args, const MhcPreGrads& grads, Range tokens);

// The gradients of the streams and the weight, in some channels of one stream, for all tokens.
template <Isa>
void mhc_project_backward(const MhcPreArgs& args, const MhcPreGrads& grads, int64_t stream,
                          Range channels);

// The gradients of the bias and the scale.
template <Isa>
void mhc_affine_backward(const MhcPreArgs& args, const MhcPreGrads& grads);

struct MhcPostArgs {
  MhcStreams streams;
  const void* x;
  const void *post, *comb;  // wide
};

struct MhcPostGrads {
  const void* result;
  void *x, *streams;
  void *post, *comb;  // wide
};

template <Isa>
void mhc_post(const MhcPostArgs& args, void* result, Range tokens);

template <Isa>
void mhc_post_backward(const MhcPostArgs& args, const MhcPostGrads& grads, Range tokens);

}  // namespace pypto_ops::cpu
