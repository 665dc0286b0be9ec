// How the forward and the backward of the gated delta rule read their inputs.
#pragma once

#include "cpu/linear_attention/gated_delta_rule.h"
#include "cpu/shared/strided_rows.h"

namespace pypto_ops::cpu {
namespace {

// A document: its tokens within the row, and which of the states is its own.
struct Span {
  int64_t begin, end, state;
};

inline Span document(const DeltaInputs& in, int64_t batch, int64_t index) {
  if (!in.offsets) return {0, in.tokens, batch};
  const int64_t* const bounds = in.offsets + batch * in.offsets_step + index;
  return {bounds[0], bounds[1], batch * in.documents + index};
}

// How many tokens ahead of the one being read are prefetched.
constexpr int64_t kTokensAhead = 4;

// Reads `size` elements of a token's head, from `column` on.
template <class A>
PYPTO_INLINE void read_head(A* to, const DeltaInputs& in, const Strided& x, int64_t batch,
                            int64_t token, int64_t head, int64_t size, int64_t column = 0) {
  if (token + kTokensAhead < in.tokens) {
    prefetch_row(x.along(3, batch, token + kTokensAhead, head, column), size);
  }
  read_row(to, x.along(3, batch, token, head, column), size);
}

template <class A>
PYPTO_INLINE A query_scale(const DeltaInputs& in) {
  return 1 / std::sqrt(double(in.key_size));
}

// Reads a query or key, normalised if asked and times `scale`. Returns what it was multiplied by.
template <class A>
A read_query_or_key(A* to, const DeltaInputs& in, const Strided& x, int64_t batch, int64_t token,
                    int64_t head, A scale) {
  read_head(to, in, x, batch, token, head, in.key_size);
  if (in.l2norm) scale /= std::sqrt(dot(to, to, in.key_size) + A(1e-6));
  for_each_vec<A>(in.key_size,
                  [&](int64_t i, int64_t n) { store(to + i, scale * load(to + i), n); });
  return scale;
}

}  // namespace
}  // namespace pypto_ops::cpu
