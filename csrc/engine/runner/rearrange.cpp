// Instructions that move elements on chip, and keep their bits.
#include <limits>

#include "runner/chip.h"
#include "runner/fault.h"

namespace engine {
namespace {

// Calls `function` with a zero of an unsigned type of that size.
template <class Function>
void with_size(int bytes, Function function) {
  if (bytes == 1) return function(uint8_t{});
  if (bytes == 2) return function(uint16_t{});
  bytes == 4 ? function(uint32_t{}) : function(uint64_t{});
}

// Sets each element of `result`, a row-major matrix, to the one at `source(row, col)`.
template <class Source>
void assign(const Matrix& result, Source source) {
  with_size(result.item_size, [&, cols = result.cols]<class T>(T) {
    for (int row = 0; row < result.rows; ++row) {
      T* to = reinterpret_cast<T*>(result.at(row, 0));
      for (int col = 0; col < cols; ++col) to[col] = *reinterpret_cast<const T*>(source(row, col));
    }
  });
}

template <class Offset>
std::vector<int64_t> tabulate(int count, Offset offset) {
  std::vector<int64_t> offsets(count);
  for (int i = 0; i < count; ++i) offsets[i] = offset(i);
  return offsets;
}

}  // namespace

void extract(const Tile& out, const Tile& a, int row, int col) {
  if (is_empty(out)) return;
  if (out.dtype != a.dtype) {  // A bias is widened on its way to the cube.
    return convert(out, a, Rounding::CAST_NONE, false);
  }
  const Matrix result(out), source(a, row + out.valid_rows, col + out.valid_cols);
  const auto rows = tabulate(result.rows, [&](int i) { return source.row_offset(row + i); });
  const auto cols = tabulate(result.cols, [&](int i) { return source.col_offset(col + i); });
  assign(result, [&](int i, int j) { return source.data + rows[i] + cols[j]; });
}

void transpose(const Tile& out, const Tile& a) {
  if (is_empty(a)) return;
  const Matrix source(a);
  // The two may share memory: the device goes through its scratch tile.
  const std::vector<char> copy(source.data, source.at(source.rows - 1, source.cols));
  const int64_t pitch = source.row_offset(1);
  assign(Matrix(out, source.cols, source.rows),
         [&](int row, int col) { return &copy[col * pitch + row * source.item_size]; });
}

void expand(Axis axis, const Tile& out, const Tile& a) {
  if (is_empty(out)) return;
  if (axis == Axis::columns) {
    const Matrix source(a, 1, out.valid_cols);
    return assign(Matrix(out), [&](int, int col) { return source.data + col * source.item_size; });
  }
  // A single row can also hold a column's values, one after another.
  const bool packed = a.order == Order::rows && a.rows == 1;
  const Matrix source(a, packed ? 1 : out.valid_rows, packed ? out.valid_rows : 1);
  std::vector<uint64_t> values(out.valid_rows);
  for (int row = 0; row < out.valid_rows; ++row) {
    std::memcpy(&values[row], packed ? source.at(0, row) : source.at(row, 0), source.item_size);
  }
  assign(Matrix(out), [&](int row, int) { return &values[row]; });
}

void select(const Tile& out, const Tile& mask, const Tile& a, const Tile& b) {
  if (is_empty(out)) return;
  const Matrix result(out), bits(mask, result.rows, (result.cols + 7) / 8);
  const Matrix yes(a, result.rows, result.cols), no(b, result.rows, result.cols);
  assign(result, [&](int row, int col) {
    return (bits.at(row, 0)[col / 8] >> col % 8 & 1 ? yes : no).at(row, col);
  });
}

void pad(const Tile& out, const Tile& a, Padding padding) {
  // The vector unit fills whole rows, but only the valid ones. A cube core fills the whole tile.
  const bool on_vector_unit = out.buffer == Buffer::Vec;
  if (on_vector_unit && is_empty(out)) return;
  const Matrix result(out, on_vector_unit ? out.valid_rows : out.rows, out.cols), source(a);
  with_type(out.dtype, [&]<class T>(T value) {
    if (padding == Padding::Max || padding == Padding::Min) {
      using Limits = std::numeric_limits<T>;
      constexpr float infinity = std::numeric_limits<float>::infinity();
      if constexpr (std::is_integral_v<T>) {
        value = padding == Padding::Max ? Limits::max() : Limits::min();
      } else {
        value = padding == Padding::Max ? infinity : -infinity;
      }
    }
    for (int row = 0; row < result.rows; ++row) {
      const int kept = row < source.rows ? source.cols : 0;
      for (int col = source.data == result.data ? kept : 0; col < result.cols; ++col) {
        *reinterpret_cast<T*>(result.at(row, col)) =
            col < kept ? *reinterpret_cast<T*>(source.at(row, col)) : value;
      }
    }
  });
}

void gather(const Tile& out, const Tile& a, const Tile& indices) {
  if (is_empty(out)) return;
  const Matrix result(out), source(a, a.rows, a.cols), places(indices, result.rows, result.cols);
  assign(result, [&](int row, int col) {
    const int32_t index = *reinterpret_cast<int32_t*>(places.at(row, col));
    if (index < 0 || index >= a.rows * a.cols) {
      fault("out-of-bounds access on chip: a gather reads element ", index, " of a ", a.rows, " x ",
            a.cols, " tile");
    }
    return source.data + index * source.item_size;
  });
}

void gather(const Tile& out, const Tile& a, unsigned pattern) {
  if (is_empty(out)) return;
  const int period = 4 / __builtin_popcount(pattern), first = __builtin_ctz(pattern);
  const Matrix source(a, out.valid_rows, a.valid_cols);
  const int kept = std::min(out.valid_cols, (source.cols - first + period - 1) / period);
  assign(Matrix(out, out.valid_rows, kept),
         [&](int row, int col) { return source.at(row, first + col * period); });
}

}  // namespace engine
