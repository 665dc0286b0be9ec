// What the loops that work along a tensor's last axis are given.
#pragma once

#include "cpu/shared/types.h"

namespace pypto_ops::cpu {

// Equally spaced rows, each contiguous. An operand that is absent has no data.
struct Rows {
  char* data = nullptr;
  int64_t stride = 0;  // In bytes. Zero repeats one row.
  DType dtype = DType::f32;
};

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

struct Extent {
  int64_t rows, width;
};

}  // namespace pypto_ops::cpu
