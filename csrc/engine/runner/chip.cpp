#include "runner/chip.h"

#include <sys/mman.h>

#include "runner/fault.h"

namespace engine {
namespace {

constexpr int kBlockBytes = 32;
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
const Storage kStorages[] = {
    {"vector buffer", 192 << 10}, {"L1 buffer", 512 << 10},  {"L0A buffer", 64 << 10},
    {"L0B buffer", 64 << 10},     {"L0C buffer", 128 << 10}, {"bias buffer", 1 << 10},
    {"scale buffer", 2 << 10},
};

char* locate(Buffer buffer, uint64_t address, uint64_t bytes) {
  const Storage& storage = kStorages[static_cast<int>(buffer)];
  const uint64_t offset = address - chip_origin;
  if (offset > storage.bytes || bytes > storage.bytes - offset) {
    fault("out-of-bounds access on chip: ", bytes, " bytes at offset ", int64_t(offset), " of the ",
          storage.name, ", which has ", storage.bytes);
  }
  if (offset % kBlockBytes) {
    fault("misaligned address: offset ", offset, " of the ", storage.name,
          " is no multiple of 32 bytes");
  }
  return storage.data + offset;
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

Matrix::Matrix(const Tile& tile, int rows, int cols)
    : tile(tile), rows(rows), cols(cols), item_size(size_of(tile.dtype)) {
  if (rows == 0 || cols == 0) return;
  // PyPTO's helpers walk long rows through one-row tiles whose declared width means nothing.
  const bool too_wide = cols > tile.cols && tile.rows > 1;
  if (rows < 0 || cols < 0 || rows > tile.rows || too_wide) {
    fault("out-of-bounds access on chip: ", rows, " x ", cols, " elements of a ", tile.rows, " x ",
          tile.cols, " tile in the ", kStorages[static_cast<int>(tile.buffer)].name);
  }
  data = locate(tile.buffer, tile.address, row_offset(rows - 1) + col_offset(cols - 1) + item_size);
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

char* vector_bytes(uint64_t address, uint64_t bytes) {
  return locate(Buffer::Vec, address, bytes);
}

}  // namespace engine
