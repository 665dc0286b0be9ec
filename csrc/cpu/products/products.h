// The matrix products (GEMMs) of every op: out = epilogue(x weight^T). The weights are read in
// place, and no packed or decoded copy is kept between calls. "Depth" is the axis that is summed
// over.
//
// choice.cpp picks the arithmetic from the operands and the processor. The shape then picks a
// routine:
// - few_rows.h, for up to 32 rows, takes dot products at the speed of reading the weights.
// - many_rows.h packs x, and multiplies it by blocks of weights in tiles.
// - `transposed_product` in floating.h serves gradients, and weights whose columns are contiguous.
#pragma once

#include "cpu/shared/rows.h"

namespace pypto_ops::cpu {

// All but `plain` hold numbers q, which stand for (q - zero point) * scale.
enum class Format {
  plain,
  int8,
  packed8,  // A byte holds q + 128.
  packed4,  // A byte holds two of q + 8, the first in its lower half.
  fp8,      // float8_e4m3fn, with no zero points. The last group of a row may be short.
};

struct Weight {
  Rows rows;                // A row for each feature. Only the plain format looks at the dtype.
  bool transposed = false;  // A row for each step of the depth instead: the product is x weight.
  Format format = Format::plain;
  int64_t group = 0;  // How many elements of a row share a scale. If packed, whole 32-bit words.
  Rows scales;        // For each row, a floating number for each group.
  int64_t block_rows = 1;  // How many rows of FP8 weights share a row of scales.
  // Optional. As `scales` for int8. If packed, a 32-bit word for each group holds the zero points
  // of 4 or 8 rows, coded as q is.
  Rows zero_points;
};

// The matrix left^T right, with zeros wherever the optional `dropped` has a byte that is not zero.
// Both factors have `rank` rows, of the dtype of the sums. A register may be read from any place in
// a row of `right`.
struct LowRank {
  Rows left, right, dropped;
  int64_t rank = 0;
};

// out = sum * scale + bias + residual + low_rank, rounded once. Each term is optional, and `bias`
// and `residual` have any floating dtype. `residual` may be `out` itself.
struct Epilogue {
  double scale = 1;
  Rows bias;  // One row, with a stride of zero.
  Rows residual;
  LowRank low_rank;
};

// x is [rows, depth] and out is [rows, features]. Sums are fp32, or fp64 if x is. x, plain weights
// and out may differ in dtype, but fp64 weights go with fp64 x. Equal dtypes are fastest.
struct Product {
  Rows x;
  Weight weight;
  Rows out;
  int64_t rows, features, depth;
  bool x_transposed = false;  // x is stored as [depth, rows]. The weight must be transposed too.
  // Rounds each row of x to int8, and sums exactly. For int8 weights that are not transposed, have
  // one group and no zero points, and are at most 65,536 deep.
  bool quantize_x = false;
  Rows x_scale;  // Optional. A static quantisation scale for all rows of x.
  Epilogue epilogue;
};

// Parts that begin at multiples of these waste no lanes, and share no cache line of `out`.
constexpr int64_t kRowStep = 64, kFeatureStep = 32;

// For a few rows, a part's features are cut into this many stretches that are read side by side.
constexpr int kStreams = 4;

// Computes one part of a product, on the calling thread. The depth is never cut, and the routine
// depends only on the whole product, so no bit of the result depends on the parts or on the number
// of threads. Each call converts its rows of x anew, so give it many features. Transposed packed4
// weights must be cut at even features.
template <Isa>
void run_product(const Product& product, Range rows, Range features);

}  // namespace pypto_ops::cpu
