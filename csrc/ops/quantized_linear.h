#pragma once

#include "ops/products.h"

namespace pypto_ops::quantized_linear {

// A checked weight, whose tensors have dense rows.
struct Stored {
  // The arguments' names begin with `prefix`.
  Stored(const Tensor& q, const Tensor& s, const OptionalTensor& z, int64_t bits,
         const std::string& prefix = "");

  cpu::Weight described(bool transposed) const;
  void check_takes_int8_input() const;

  Tensor weight, scale, zero_point;
  cpu::Format format;
  int64_t features, size;
};

// Checks the operands of the op. `bias` may be undefined.
void check(const Tensor& x, const Stored& stored, const Tensor& bias, bool quantize_input);

}  // namespace pypto_ops::quantized_linear
