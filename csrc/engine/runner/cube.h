// Reading results out of the cube's accumulator.
#pragma once

#include "runner/chip.h"

namespace engine {

// Writes `count` elements of a row from `col` on to `to`, as `dtype`.
void finish_row(const Matrix& product, int row, int col, int count, const Epilogue&, Dtype dtype,
                char* to);

}  // namespace engine
