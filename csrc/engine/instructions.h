// What a task calls to compute. `task/` maps the device's instruction set onto these functions,
// and `runner/` implements them, so that a kernel's own compile stays short.
#pragma once

#include <cstdint>

namespace engine {

enum class Dtype { f32, f16, bf16, i8, u8, i16, u16, i32, u32, i64, u64 };
enum class Buffer { Vec, Mat, Left, Right, Acc, Bias, Scaling };

// `nz` is row-major inside strips of 32 bytes, which lie one after another. `zn` is its transpose.
enum class Order { rows, columns, nz, zn };

// A matrix on chip. Instructions work on its valid part, which starts at its first element.
struct Tile {
  uint64_t address;
  Buffer buffer;
  Dtype dtype;
  Order order;
  int rows, cols;
  int valid_rows, valid_cols;
};

// Strided rows of device memory. The last axis is contiguous.
struct Window {
  uint64_t address;
  Dtype dtype;
  int64_t shape[5], stride[5];
};

// `exp_sub` is exp(a - b), and `leaky` is a where that is positive and else a * b.
enum class Binary {
  add,
  sub,
  mul,
  div,
  max,
  min,
  fmod,
  rem,
  exp_sub,
  leaky,
  bit_and,
  bit_or,
  bit_xor,
  shl,
  shr
};
enum class Unary { abs, exp, log, sqrt, rsqrt, bit_not };
enum class Axis { rows, columns };
enum class Comparison { EQ, NE, LT, LE, GT, GE };
enum class Rounding {
  CAST_NONE,
  CAST_RINT,
  CAST_ROUND,
  CAST_FLOOR,
  CAST_CEIL,
  CAST_TRUNC,
  CAST_ODD
};
enum class Padding { Null, Zero, Max, Min };
// A core's units, which run side by side: scalar, vector, cube, and four kinds of transfer.
enum class Pipe { S, V, M, MTE1, MTE2, MTE3, FIX, ALL };

// What happens to a product on its way out of the accumulator.
struct Epilogue {
  bool relu = false;
  uint64_t scale = 0;            // The bits of a float, where it is not zero.
  const Tile* scales = nullptr;  // The same for each column.
};

// The host address that stands for offset 0 on chip. Scalar code reads the vector buffer there.
extern uint64_t chip_origin;

// pipes.cpp. `issue` names the instruction that the next calls carry out, and its pipe.
void issue(const char* name, Pipe);
void set_flag(Pipe from, Pipe to, int number);
void wait_flag(Pipe from, Pipe to, int number);
void barrier(Pipe);

// chip.cpp. The instruction writes its result before it has read `operand`.
void require_apart(const Tile& out, const Tile& operand);
// The instruction uses the valid part of this tile as working space.
void use_scratch(const Tile&);

// vector.cpp
void binary(Binary, const Tile& out, const Tile& a, const Tile& b);
void binary(Binary, const Tile& out, const Tile& a, double b);
void binary(Binary, const Tile& out, double a, const Tile& b);
// Where only one operand is valid, the result is that operand.
void partial_binary(Binary, const Tile& out, const Tile& a, const Tile& b);
// One operand has a value, or a 32-byte block that repeats, for each row.
void row_binary(Binary, const Tile& out, const Tile& a, const Tile& b);
// Every row takes the first row of `b`, or that of `a` if its valid shape is not the result's.
void column_binary(Binary, const Tile& out, const Tile& a, const Tile& b);
void unary(Unary, const Tile& out, const Tile& a);
// `Axis::rows` gives one value for each row. `scratch` may be null.
void reduce(Binary, Axis, const Tile& out, const Tile& a, const Tile* scratch);
// A mask has one bit for each element, lowest first.
void compare(Comparison, const Tile& mask, const Tile& a, const Tile& b);
void compare(Comparison, const Tile& mask, const Tile& a, double b);
void fill(const Tile& out, double value);
void count_from(const Tile& out, int64_t first, int step);
void triangle(const Tile& out, bool upper, int diagonal);

// convert.cpp
void convert(const Tile& out, const Tile& a, Rounding, bool saturate);

// rearrange.cpp
void extract(const Tile& out, const Tile& a, int row, int col);
void copy(const Tile& out, const Tile& a);
void transpose(const Tile& out, const Tile& a, const Tile& scratch);
// Spreads the first value of each row along it, through the scalar unit.
void expand_rows(const Tile& out, const Tile& a);
// Repeats each value of a single row or column, to fill a row of 32 bytes.
void expand_to_blocks(const Tile& out, const Tile& a);
// Every row takes the first row of `a`.
void expand_columns(const Tile& out, const Tile& a);
void select(const Tile& out, const Tile& mask, const Tile& a, const Tile& b);
void pad(const Tile& out, const Tile& a, Padding);
void gather(const Tile& out, const Tile& a, const Tile& indices);
// Keeps the elements whose bit of `pattern` is set. The pattern has four bits, and repeats.
void gather(const Tile& out, const Tile& a, unsigned pattern);

// sort.cpp. A sorted list has 8-byte pairs of a value and its index, the largest value first.
void sort_blocks_of_32(const Tile& out, const Tile& values, const Tile& indices);
void merge_in_fours(const Tile& out, const Tile& lists, int list_cols);
void merge(const Tile& out, const Tile* const* lists, int count);

// cube.cpp. `start` is null, the accumulator itself, or a bias.
void matmul(const Tile& out, const Tile& a, const Tile& b, const Tile* start);
void insert_product(const Tile& out, const Tile& product, int row, int col, const Epilogue&);
void extract_product(const Tile& out, const Tile& product, int row, int col, const Epilogue&);

// transfer.cpp
void load(const Tile& out, const Window& from);
void store(const Window& to, const Tile& a, bool add, const Epilogue&);
// Raw transfers of `count` bursts. Gaps are in bytes on the device and in 32-byte blocks on chip.
void move_bursts(bool to_chip, const void* chip, const void* device, int count, uint32_t bytes,
                 uint32_t chip_gap, uint32_t device_gap);

// memory.cpp. The running task may touch these bytes of device memory.
void declare_tensor(const void* address, uint64_t bytes);

}  // namespace engine
