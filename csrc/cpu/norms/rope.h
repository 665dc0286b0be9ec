#pragma once

#include "cpu/shared/rows.h"

namespace pypto_ops::cpu {

struct Rotation {
  int64_t offset, channels;  // The range of each row that is rotated. The rest is copied.
  bool interleaved;
  bool transposed;  // Apply the transposed rotation, for the backward pass.
};

template <Isa>
void rope(const Rotation& rotation, Extent extent, Rows x, Rows cos, Rows sin, Rows out);

}  // namespace pypto_ops::cpu
