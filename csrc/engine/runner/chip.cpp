#include "runner/chip.h"

#include <sys/mman.h>

#include "runner/pipes.h"

namespace engine {
namespace {

// PyPTO's helpers cut some addresses to 32 bits, so the buffers lie below 4 GB. Nothing else does,
// and stray scalar code therefore faults.
constexpr uint64_t kFirstAddress = uint64_t{1} << 30, kSpacing = 64 << 20;

char* map_buffer(uint64_t bytes) {
  static uint64_t address = kFirstAddress - kSpacing;
  return static_cast<char*>(mmap(reinterpret_cast<void*>(address += kSpacing), bytes,
                                 PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

struct Storage {
  const char* name;
  uint64_t bytes;
  char* data = map_buffer(bytes);
};

// An Atlas A2's, in the order of `Buffer`.
const Storage kStorages[kBuffers] = {
    {"vector buffer", 192 << 10}, {"L1 buffer", 512 << 10},  {"L0A buffer", 64 << 10},
    {"L0B buffer", 64 << 10},     {"L0C buffer", 128 << 10}, {"bias buffer", 1 << 10},
    {"scale buffer", 2 << 10},
};

// As `touch_chip`, for an operand of the instruction in progress.
char* locate(Buffer buffer, const Access& access) {
  char* data = touch_chip(current_pipe(), buffer, access);
  if (const uint64_t offset = access.address - chip_origin; offset % kBlockBytes) {
    fault("misaligned address: offset ", offset, " of the ", name_of(buffer),
          " is no multiple of 32 bytes");
  }
  return data;
}

// From a row-major tile's first valid byte to its last.
uint64_t valid_span(const Tile& tile) {
  return (uint64_t(tile.valid_rows - 1) * tile.cols + tile.valid_cols) * size_of(tile.dtype);
}

}  // namespace

uint64_t chip_origin = reinterpret_cast<uint64_t>(kStorages[0].data);

void poison_chip(bool cube) {
  for (const Storage& storage : kStorages) {
    if (cube == (&storage != kStorages)) std::memset(storage.data, 0xff, storage.bytes);
  }
}

bool is_near_chip(uint64_t address) {
  return address >= kFirstAddress / 2 && address < 4 * kFirstAddress;
}

char* touch_chip(Pipe pipe, Buffer buffer, Access access) {
  const Storage& storage = kStorages[static_cast<int>(buffer)];
  const uint64_t offset = access.address -= chip_origin, bytes = access.end() - offset;
  if (offset > storage.bytes || bytes > storage.bytes - offset) {
    fault("out-of-bounds access on chip: ", bytes, " bytes at offset ", int64_t(offset), " of the ",
          storage.name, ", which has ", storage.bytes);
  }
  if (bytes) order_on_chip(pipe, buffer, access);
  return storage.data + offset;
}

uint64_t size_of(Buffer buffer) {
  return kStorages[static_cast<int>(buffer)].bytes;
}

const char* name_of(Buffer buffer) {
  return kStorages[static_cast<int>(buffer)].name;
}

int size_of(Dtype dtype) {
  constexpr int sizes[] = {4, 2, 2, 1, 1, 2, 2, 4, 4, 8, 8};
  return sizes[static_cast<int>(dtype)];
}

bool is_float(Dtype dtype) {
  return dtype <= Dtype::bf16;
}

const char* name_of(Dtype dtype) {
  constexpr const char* names[] = {"fp32",   "fp16",  "bf16",   "int8",  "uint8", "int16",
                                   "uint16", "int32", "uint32", "int64", "uint64"};
  return names[static_cast<int>(dtype)];
}

Matrix::Matrix(const Tile& tile, int rows, int cols, Use use)
    : tile(tile), rows(rows), cols(cols), item_size(size_of(tile.dtype)) {
  if (rows == 0 || cols == 0) return;
  // PyPTO's helpers walk long rows through one-row tiles whose declared width means nothing.
  const bool too_wide = cols > tile.cols && tile.rows > 1;
  if (rows < 0 || cols < 0 || rows > tile.rows || too_wide) {
    fault("out-of-bounds access on chip: ", rows, " x ", cols, " elements of a ", tile.rows, " x ",
          tile.cols, " tile in the ", name_of(tile.buffer));
  }
  // In any other layout, all from the first element to the last counts as touched.
  const uint64_t runs = tile.order == Order::rows ? rows : 1;
  const uint64_t bytes = row_offset(rows - runs) + col_offset(cols - 1) + item_size;
  data = locate(tile.buffer, {use, tile.address, bytes, runs, uint64_t(row_offset(1))});
}

int64_t Matrix::row_offset(int row) const {
  const int64_t bytes = int64_t{row} * item_size;
  switch (tile.order) {
    case Order::rows:
      return bytes * tile.cols;
    case Order::columns:
      return bytes;
    case Order::nz:
      return int64_t{row} * kBlockBytes;
    default:
      return bytes / kBlockBytes * kBlockBytes * tile.cols + bytes % kBlockBytes;
  }
}

int64_t Matrix::col_offset(int col) const {
  const int64_t bytes = int64_t{col} * item_size;
  switch (tile.order) {
    case Order::rows:
      return bytes;
    case Order::columns:
      return bytes * tile.rows;
    case Order::zn:
      return int64_t{col} * kBlockBytes;
    default:
      return bytes / kBlockBytes * kBlockBytes * tile.rows + bytes % kBlockBytes;
  }
}

template <class Wide>
void Matrix::read(int row, Wide* values) const {
  with_type(tile.dtype, [&, count = cols]<class T>(T) {
    if constexpr (std::is_integral_v<T> == std::is_integral_v<Wide>) {
      const T* first = reinterpret_cast<T*>(at(row, 0));
      if (tile.order == Order::rows) {
        for (int col = 0; col < count; ++col) values[col] = first[col];
      } else {
        for (int col = 0; col < count; ++col) values[col] = *reinterpret_cast<T*>(at(row, col));
      }
    } else {
      fault("unsupported instruction: it mixes ", name_of(tile.dtype),
            " with another kind of dtype");
    }
  });
}

template <class Wide>
void Matrix::write(int row, const Wide* values) const {
  with_type(tile.dtype, [&, count = cols]<class T>(T) {
    if constexpr (std::is_integral_v<T> == std::is_integral_v<Wide>) {
      T* first = reinterpret_cast<T*>(at(row, 0));
      if (tile.order == Order::rows) {
        for (int col = 0; col < count; ++col) first[col] = values[col];
      } else {
        for (int col = 0; col < count; ++col) *reinterpret_cast<T*>(at(row, col)) = values[col];
      }
    } else {
      fault("unsupported instruction: it mixes ", name_of(tile.dtype),
            " with another kind of dtype");
    }
  });
}

template void Matrix::read(int, float*) const;
template void Matrix::read(int, int64_t*) const;
template void Matrix::write(int, const float*) const;
template void Matrix::write(int, const int64_t*) const;

char* vector_bytes(uint64_t address, uint64_t bytes, Use use) {
  return locate(Buffer::Vec, {use, address, bytes, 1, 0});
}

void use_scratch(const Tile& scratch) {
  if (!is_empty(scratch)) Matrix{scratch, Use::write};
}

void require_apart(const Tile& out, const Tile& operand) {
  if (is_empty(out) || is_empty(operand)) return;
  if (out.address < operand.address + valid_span(operand) &&
      operand.address < out.address + valid_span(out)) {
    fault("overlap on chip: ", instruction_name(),
          " writes over an operand that it has yet to read");
  }
}

void require_inside(const Tile& part, const Tile& whole, int row, int col) {
  require(row + part.rows <= whole.rows && col + part.cols <= whole.cols, "moves ", part.rows,
          " x ", part.cols, " elements at ", row, ", ", col, " of a ", whole.rows, " x ",
          whole.cols, " tile");
}

void require_valid_within(const Tile& operand, int rows, int cols) {
  if (operand.valid_rows < rows || operand.valid_cols < cols)
    require_valid_shape(operand, rows, cols);
}

void require_valid_shape(const Tile& operand, int rows, int cols) {
  require(operand.valid_rows == rows && operand.valid_cols == cols, "needs a valid shape of ", rows,
          " x ", cols, ", and an operand has ", operand.valid_rows, " x ", operand.valid_cols);
}

}  // namespace engine
