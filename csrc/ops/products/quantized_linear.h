#pragma once

#include "ops/products/products.h"

namespace pypto_ops::quantized_linear {

// A checked weight, whose tensors have dense rows. With three axes, the first counts experts.
struct Stored {
  // The arguments' names begin with `prefix`, unless the weight has a `name`.
  Stored(const Tensor& q, const Tensor& s, const OptionalTensor& z, int64_t bits,
         const std::string& prefix = "", const char* name = nullptr, int64_t axes = 2);

  cpu::Weight described(bool transposed, int64_t expert = 0) const;
  void check_takes_int8_input() const;

  Tensor weight, scale, zero_point;
  cpu::Format format;
  int64_t features, size;
};

// The bits per weight, given that each row holds `depth` weights.
inline int64_t bits_of(const Tensor& weight, int64_t depth) {
  return weight.scalar_type() == at::kInt && weight.size(-1) * 8 == depth ? 4 : 8;
}

// Returns it contiguous, or undefined if there is none. With `experts`, it has a number for each.
Tensor checked_input_scale(const OptionalTensor& input_scale, bool quantize_input,
                           const std::string& prefix = "", at::IntArrayRef experts = {});

// Checks the operands of the op. `bias` may be undefined.
void check(const Tensor& x, const Stored& stored, const Tensor& bias, bool quantize_input);

}  // namespace pypto_ops::quantized_linear
