#pragma once

#include <c10/core/ScalarType.h>

namespace pypto_ops {

// Whether this processor multiplies `dtype` with instructions that ATen uses and our products do
// not: AMX, or Arm's for bf16 and fp16. With many rows ATen is then faster, so `linear` and the
// inference of `attention` call it. Their results may then depend on the number of threads.
bool has_matrix_units(c10::ScalarType dtype);

}  // namespace pypto_ops
