// Copies between device memory and the chip.
#include <algorithm>

#include "runner/cube.h"
#include "runner/memory.h"
#include "runner/pipes.h"

namespace engine {
namespace {

// A transfer's count of bursts is a 12-bit field.
constexpr int kMaxBursts = 4095;
// A load into the cube's blocked layout has 16 bits for a row's length, and for its pitch.
constexpr int kLongestCubeRow = 65535;

// A cube load reads all of its window, and PyPTO 0.2.0 makes that as large as the static tile.
void check_cube_load(const Tile& out, const Window& from) {
  const uint64_t item_size = size_of(from.dtype);
  device_memory->require_readable({Use::read, from.address, from.shape[4] * item_size,
                                   uint64_t(from.shape[3]), from.stride[3] * item_size});
  Matrix{out, out.rows, out.cols, Use::write};
}

// Checks the rows of device memory that a transfer of `tile` covers, and visits them in turn.
// A row of an argument that holds no values is null.
template <class Visit>
void for_each_row(const Window& window, const Tile& tile, Use use, Visit visit) {
  // The vector buffer's transfers take their rows from the window, and the cube's from the tile.
  int64_t shape[] = {1, 1, 1, tile.valid_rows};
  if (tile.buffer == Buffer::Vec) std::copy_n(window.shape, 4, shape);
  const Matrix matrix(tile, shape[0] * shape[1] * shape[2] * shape[3], tile.valid_cols,
                      use == Use::read ? Use::write : Use::read);
  if (matrix.rows == 0 || matrix.cols == 0) return;
  if (tile.order != Order::nz) {
    require_valid_within(tile,
                         window.shape[0] * window.shape[1] * window.shape[2] * window.shape[3],
                         window.shape[4]);
    require(shape[3] <= kMaxBursts, "moves ", shape[3], " rows, and at most 4095 fit");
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
    char* data =
        device_memory->touch({use, address, matrix.cols * item_size, uint64_t(shape[3]), pitch});
    for (int i = 0; i < shape[3]; ++i) visit(matrix, row + i, data ? data + i * pitch : nullptr);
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
  const bool into_cube = out.order == Order::nz && !is_empty(out);
  require(!into_cube || std::max(from.shape[4], from.stride[3]) <= kLongestCubeRow,
          "into the cube takes rows of at most 65535 elements, and got ", from.stride[3]);
  for_each_row(from, out, Use::read, [](const Matrix& matrix, int row, const char* data) {
    if (!device_memory->has_values && matrix.tile.buffer == Buffer::Mat) return;
    if (!data) return void(std::memset(matrix.at(row, 0), 0, matrix.cols * matrix.item_size));
    const int strip = matrix.tile.order == Order::rows ? matrix.cols : 32 / matrix.item_size;
    for (int col = 0; col < matrix.cols; col += strip) {
      std::memcpy(matrix.at(row, col), data + col * matrix.item_size,
                  std::min(strip, matrix.cols - col) * matrix.item_size);
    }
  });
  if (into_cube) check_cube_load(out, from);
}

void store(const Window& to, const Tile& a, bool add, const Epilogue& epilogue) {
  std::vector<char> line;
  for_each_row(to, a, add ? Use::add : Use::write, [&](const Matrix& matrix, int row, char* data) {
    if (!data) return;
    const size_t bytes = matrix.cols * size_of(to.dtype);
    const char* values = matrix.at(row, 0);
    if (a.buffer == Buffer::Acc && !device_memory->has_values && !epilogue.scales) {
      if (!add) std::memset(data, 0, bytes);
      return;
    }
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
  issue(to_chip ? "a raw load" : "a raw store", to_chip ? Pipe::MTE2 : Pipe::MTE3);
  require(count <= kMaxBursts, "moves ", count, " rows, and at most 4095 fit");
  const uint64_t chip_pitch = ((bytes + 31) / 32 + uint64_t{chip_gap}) * 32;
  const Access access{to_chip ? Use::read : Use::write, reinterpret_cast<uint64_t>(device), bytes,
                      uint64_t(count), uint64_t{bytes} + device_gap};
  char* far = device_memory->touch(access, false);
  char* near = vector_bytes(reinterpret_cast<uint64_t>(chip), (count - 1) * chip_pitch + bytes,
                            to_chip ? Use::write : Use::read);
  for (int i = 0; i < count; ++i, near += chip_pitch) {
    if (far) {
      char* row = far + i * access.pitch;
      std::memcpy(to_chip ? near : row, to_chip ? row : near, bytes);
    } else if (to_chip) {
      std::memset(near, 0, bytes);
    }
  }
}

}  // namespace engine
