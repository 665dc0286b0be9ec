// One core's buffers, and checked access to the tiles in them.
#pragma once

#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <vector>

#include "instructions.h"
#include "numbers.h"
#include "runner/memory.h"

namespace engine {

constexpr int kBlockBytes = 32, kBuffers = 7;

// Fills the buffers of a cube or a vector core with bytes that read as NaN.
void poison_chip(bool cube);
bool is_near_chip(uint64_t address);

// Checks an access to a buffer against its size and the other pipes. Returns its first byte.
char* touch_chip(Pipe, Buffer, Access);

uint64_t size_of(Buffer);
const char* name_of(Buffer);
int size_of(Dtype);
bool is_float(Dtype);
const char* name_of(Dtype);

// Calls `function` with a zero of the dtype's C++ type.
template <class Function>
void with_type(Dtype dtype, Function function) {
  switch (dtype) {
    case Dtype::f32:
      return function(float{});
    case Dtype::f16:
      return function(half{});
    case Dtype::bf16:
      return function(bfloat16_t{});
    case Dtype::i8:
      return function(int8_t{});
    case Dtype::u8:
      return function(uint8_t{});
    case Dtype::i16:
      return function(int16_t{});
    case Dtype::u16:
      return function(uint16_t{});
    case Dtype::i32:
      return function(int32_t{});
    case Dtype::u32:
      return function(uint32_t{});
    case Dtype::i64:
      return function(int64_t{});
    case Dtype::u64:
      return function(uint64_t{});
  }
}

// Calls `function` with a zero of the type that arithmetic on the dtype is done in.
template <class Function>
void with_wide_type(Dtype dtype, Function function) {
  is_float(dtype) ? function(float{}) : function(int64_t{});
}

// The first `rows` by `cols` elements of a tile. Making one proves that they may be touched.
class Matrix {
 public:
  Matrix(const Tile& tile, int rows, int cols, Use use = Use::read);
  explicit Matrix(const Tile& tile, Use use = Use::read)
      : Matrix(tile, tile.valid_rows, tile.valid_cols, use) {}

  // An element lies at `data + row_offset(row) + col_offset(col)`.
  int64_t row_offset(int row) const;
  int64_t col_offset(int col) const;
  char* at(int row, int col) const { return data + row_offset(row) + col_offset(col); }

  // `Wide` is float for floating dtypes, and int64_t for the others. Writing rounds or wraps.
  template <class Wide>
  void read(int row, Wide* values) const;
  template <class Wide>
  void write(int row, const Wide* values) const;

  const Tile& tile;
  const int rows, cols, item_size;
  char* data = nullptr;
};

// `bytes` of the vector buffer from `address`, checked in the same way.
char* vector_bytes(uint64_t address, uint64_t bytes, Use);

// The run-time condition of most vector instructions. Some do nothing at all if it is broken.
void require_valid_shape(const Tile& operand, int rows, int cols);
// For an instruction that reads only this much of a larger operand.
void require_valid_within(const Tile& operand, int rows, int cols);

// Moves between the cube's buffers take whole tiles, whatever is valid.
void require_inside(const Tile& part, const Tile& whole, int row, int col);

inline bool is_empty(const Tile& tile) {
  return tile.valid_rows == 0 || tile.valid_cols == 0;
}

}  // namespace engine
