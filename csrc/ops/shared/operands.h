#pragma once

#include "ops/shared/common.h"

namespace pypto_ops {

// Those of `linear` if there is no scale, and otherwise of `quantized_linear`.
struct Operands {
  Tensor weight;
  OptionalTensor scale, zero_point, bias, input_scale;
};

}  // namespace pypto_ops
