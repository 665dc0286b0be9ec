// Copies between device memory and the chip.
#include <algorithm>

#include "runner/cube.h"
#include "runner/fault.h"
#include "runner/memory.h"

namespace engine {
namespace {

// A transfer's count of bursts is a 12-bit field.
constexpr int kMaxBursts = 4095;

// Checks the rows of device memory that a transfer of `tile` covers, and visits them in turn.
template <class Visit>
void for_each_row(const Window& window, const Tile& tile, Use use, Visit visit) {
  // The vector buffer's transfers take their rows from the window, and the cube's from the tile.
  int64_t shape[] = {1, 1, 1, tile.valid_rows};
  if (tile.buffer == Buffer::Vec) std::copy_n(window.shape, 4, shape);
  const Matrix matrix(tile, shape[0] * shape[1] * shape[2] * shape[3], tile.valid_cols);
  if (matrix.rows == 0 || matrix.cols == 0) return;
  if (tile.buffer == Buffer::Vec && shape[3] > kMaxBursts) {
    fault("unsupported instruction: a transfer has ", shape[3], " rows, and at most 4095 fit");
  }
  if (matrix.cols > tile.cols) {
    fault("out-of-bounds access on chip: ", matrix.cols, " columns of a tile with ", tile.cols);
  }
  const uint64_t item_size = size_of(window.dtype), pitch = window.stride[3] * item_size;
  for (int row = 0; row < matrix.rows; row += shape[3]) {
    uint64_t address = window.address;
    for (int axis = 2, rest = row / shape[3]; axis >= 0; rest /= shape[axis--]) {
      address += rest % shape[axis] * window.stride[axis] * item_size;
    }
    device_memory->touch({use, address, matrix.cols * item_size, uint64_t(shape[3]), pitch});
    for (int i = 0; i < shape[3]; ++i)
      visit(matrix, row + i, reinterpret_cast<char*>(address + i * pitch));
  }
}

void accumulate(char* to, const char* from, int count, Dtype dtype) {
  with_type(dtype, [&]<class T>(T) {
    for (int i = 0; i < count; ++i) {
      T& total = reinterpret_cast<T*>(to)[i];
      total = total + reinterpret_cast<const T*>(from)[i];
    }
  });
}

}  // namespace

void load(const Tile& out, const Window& from) {
  for_each_row(from, out, Use::read, [](const Matrix& matrix, int row, const char* data) {
    const int strip = matrix.tile.order == Order::rows ? matrix.cols : 32 / matrix.item_size;
    for (int col = 0; col < matrix.cols; col += strip) {
      std::memcpy(matrix.at(row, col), data + col * matrix.item_size,
                  std::min(strip, matrix.cols - col) * matrix.item_size);
    }
  });
}

void store(const Window& to, const Tile& a, bool add, const Epilogue& epilogue) {
  std::vector<char> line;
  for_each_row(to, a, add ? Use::add : Use::write, [&](const Matrix& matrix, int row, char* data) {
    const size_t bytes = matrix.cols * size_of(to.dtype);
    const char* values = matrix.at(row, 0);
    if (a.buffer == Buffer::Acc) {
      line.resize(bytes);
      finish_row(matrix, row, 0, matrix.cols, epilogue, to.dtype, line.data());
      values = line.data();
    }
    add ? accumulate(data, values, matrix.cols, to.dtype) : void(std::memcpy(data, values, bytes));
  });
}

void move_bursts(bool to_chip, const void* chip, const void* device, int count, uint32_t bytes,
                 uint32_t chip_gap, uint32_t device_gap) {
  if (count == 0 || bytes == 0) return;
  const uint64_t chip_pitch = ((bytes + 31) / 32 + uint64_t{chip_gap}) * 32;
  const Access access{to_chip ? Use::read : Use::write, reinterpret_cast<uint64_t>(device), bytes,
                      uint64_t(count), uint64_t{bytes} + device_gap};
  device_memory->touch(access, false);
  char* near = vector_bytes(reinterpret_cast<uint64_t>(chip), (count - 1) * chip_pitch + bytes);
  char* far = reinterpret_cast<char*>(access.address);
  for (int i = 0; i < count; ++i, near += chip_pitch, far += access.pitch) {
    std::memcpy(to_chip ? near : far, to_chip ? far : near, bytes);
  }
}

}  // namespace engine
