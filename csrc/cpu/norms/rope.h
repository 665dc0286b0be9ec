#pragma once

#include "cpu/shared/rows.h"

namespace pypto_ops::cpu {

struct Rotation {
  int64_t offset, channels;  // The range of each row that turns. The rest is copied.
  bool interleaved;
  bool transposed;  // Apply the transposed map, which takes gradients back.
};

template <Isa>
void rope(const Rotation& rotation, Extent extent, Rows x, Rows cos, Rows sin, Rows out);

}  // namespace pypto_ops::cpu
