// Instructions that move elements on chip, and keep their bits.
#include <limits>
#include <optional>

#include "runner/chip.h"
#include "runner/pipes.h"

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

int round_up(int count, int unit) {
  return (count + unit - 1) / unit * unit;
}

// Fills `result` from the part of `a` that starts at this row and column.
void copy_part(const Matrix& result, const Tile& a, int row, int col) {
  const Matrix source(a, row + result.rows, col + result.cols);
  if (a.buffer == Buffer::Mat && !device_memory->has_values) return;
  const auto rows = tabulate(result.rows, [&](int i) { return source.row_offset(row + i); });
  const auto cols = tabulate(result.cols, [&](int i) { return source.col_offset(col + i); });
  assign(result, [&](int i, int j) { return source.data + rows[i] + cols[j]; });
}

// Reads one value for each row, down a column or else along a single row.
std::vector<uint64_t> first_values(const Tile& a, int count, bool along_a_row) {
  const Matrix source(a, along_a_row ? 1 : count, along_a_row ? count : 1);
  std::vector<uint64_t> values(count);
  for (int i = 0; i < count; ++i) {
    std::memcpy(&values[i], along_a_row ? source.at(0, i) : source.at(i, 0), source.item_size);
  }
  return values;
}

}  // namespace

void extract(const Tile& out, const Tile& a, int row, int col) {
  require_inside(out, a, row, col);
  // It moves blocks of 16 by 32 bytes, or squares where it transposes.
  const bool left = out.buffer == Buffer::Left, transposes = (a.order == Order::nz) != left;
  const int depth = kBlockBytes / size_of(a.dtype), side = std::max(depth, 16);
  require((left ? row : col) % (transposes ? side : 16) == 0 &&
              (left ? col : row) % (transposes ? side : depth) == 0,
          "starts inside a block, at ", row, ", ", col);
  if (!is_empty(out)) copy_part(Matrix(out, Use::write), a, row, col);
}

void copy(const Tile& out, const Tile& a) {
  if (out.buffer == Buffer::Bias && out.dtype != a.dtype) {
    return convert(out, a, Rounding::CAST_NONE, false);
  }
  const Matrix result(out, std::min(out.valid_rows, a.valid_rows),
                      std::min(out.valid_cols, a.valid_cols), Use::write);
  if (result.data) copy_part(result, a, 0, 0);
}

void transpose(const Tile& out, const Tile& a, const Tile& scratch) {
  // The vector unit turns blocks of this many rows, and goes through the working space.
  const int item_size = size_of(a.dtype), height = item_size == 1 ? 32 : 16;
  std::optional<OnScalarUnit> detour;
  if (out.cols % height) detour.emplace();
  if (is_empty(a)) return;
  const Matrix source(a);
  const std::vector<char> copy(source.data, source.at(source.rows - 1, source.cols));
  if (detour) {
    require_apart(out, a);
  } else {
    // PyPTO declares too small a tile for it, but sets this much aside.
    const int bytes =
        round_up(source.rows, height) * round_up(source.cols * item_size, kBlockBytes);
    std::memset(vector_bytes(scratch.address, bytes, Use::write), 0xff, bytes);
  }
  const int64_t pitch = source.row_offset(1);
  assign(Matrix(out, source.cols, source.rows, Use::write),
         [&](int row, int col) { return &copy[col * pitch + row * source.item_size]; });
}

void expand_rows(const Tile& out, const Tile& a) {
  if (is_empty(out)) return;
  require_valid_shape(a, out.valid_rows, std::max(a.valid_cols, 1));
  const auto values = (OnScalarUnit(), first_values(a, out.valid_rows, false));
  assign(Matrix(out, Use::write), [&](int row, int) { return &values[row]; });
}

void expand_to_blocks(const Tile& out, const Tile& a) {
  const auto values = first_values(a, out.rows, a.order == Order::rows);
  assign(Matrix(out, Use::write), [&](int row, int) { return &values[row]; });
}

void expand_columns(const Tile& out, const Tile& a) {
  if (is_empty(out)) return;
  require_valid_shape(a, a.valid_rows, out.valid_cols);
  const Matrix source(a, 1, out.valid_cols);
  assign(Matrix(out, Use::write),
         [&](int, int col) { return source.data + col * source.item_size; });
}

void select(const Tile& out, const Tile& mask, const Tile& a, const Tile& b) {
  if (is_empty(out)) return;
  const Matrix result(out, Use::write), bits(mask, result.rows, (result.cols + 7) / 8);
  const Matrix yes(a, result.rows, result.cols), no(b, result.rows, result.cols);
  assign(result, [&](int row, int col) {
    return (bits.at(row, 0)[col / 8] >> col % 8 & 1 ? yes : no).at(row, col);
  });
}

void pad(const Tile& out, const Tile& a, Padding padding) {
  // The vector unit fills whole rows, but only the valid ones. A cube core fills the whole tile.
  const bool on_vector_unit = out.buffer == Buffer::Vec;
  if (on_vector_unit && is_empty(out)) return;
  const Matrix result(out, on_vector_unit ? out.valid_rows : out.rows, out.cols, Use::write);
  const Matrix source(a);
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
  require_apart(out, a);
  const Matrix result(out, Use::write), source(a, a.rows, a.cols);
  const Matrix places(indices, result.rows, result.cols);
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
  const int kept = (source.cols - first + period - 1) / period;
  // The result is packed, with no gap between its rows.
  require(out.valid_rows == 1 || kept == out.cols, "keeps ", kept,
          " elements of each row, and its result has ", out.cols, " columns");
  assign(Matrix(out, out.valid_rows, kept, Use::write),
         [&](int row, int col) { return source.at(row, first + col * period); });
}

}  // namespace engine
