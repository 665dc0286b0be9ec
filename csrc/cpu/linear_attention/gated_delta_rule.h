#pragma once

#include "cpu/shared/strided.h"

namespace pypto_ops::cpu {

// States are contiguous [batch * documents, value heads, key_size, value_size], in the dtype of the
// arithmetic: double if q is, and otherwise float.
struct DeltaInputs {
  Strided q, k, v, g, beta;
  const void* initial_state;  // null for zeros
  int64_t tokens, key_heads, value_heads, key_size, value_size;
  bool l2norm;
  // A row's `documents + 1` offsets, and how far on the next row's are. Null for whole rows.
  const int64_t* offsets = nullptr;
  int64_t documents = 1, offsets_step = 0;
};

struct DeltaResults {
  Strided out;
  void* state;
};

struct DeltaGradients {
  Strided out;
  const void* final_state;
  Strided q, k, v, g, beta;
  void* initial_state;
};

// A state's columns never mix, so threads can share a head in parts of this many.
constexpr int64_t kDeltaColumns = 32;

// Runs the parts from `begin` to `end`, counted through the batch and its value heads.
template <Isa>
void gated_delta_rule(const DeltaInputs& in, const DeltaResults& results, int64_t begin,
                      int64_t end);

// Runs the key heads from `begin` to `end`, counted through the batch.
template <Isa>
void gated_delta_rule_backward(const DeltaInputs& in, const DeltaGradients& grads, int64_t begin,
                               int64_t end);

}  // namespace pypto_ops::cpu
