// Sorting and merging lists of values with their indices. Equal values keep their order.
#include <algorithm>
#include <limits>

#include "runner/chip.h"
#include "runner/pipes.h"

namespace engine {
namespace {

struct Pair {
  uint32_t value;  // A float, or a half in the low bits.
  uint32_t index;
};
using List = std::vector<Pair>;

// Sorting sorted lists stably is merging them. NaN counts as the largest value.
void sort_descending(List::iterator first, List::iterator last, Dtype dtype) {
  const auto value = [dtype](Pair pair) -> float {
    if (dtype == Dtype::f32) return same_bits<float>(pair.value);
    return same_bits<half>(uint16_t(pair.value));
  };
  std::stable_sort(first, last, [&](Pair a, Pair b) {
    const float x = value(a), y = value(b);
    return x > y || (x != x && y == y);
  });
}

int pairs_in(int cols, Dtype dtype) {
  return cols * size_of(dtype) / sizeof(Pair);
}

void append(List& list, const Tile& tile) {
  const int count = pairs_in(tile.valid_cols, tile.dtype);
  const auto* first =
      reinterpret_cast<Pair*>(vector_bytes(tile.address, count * sizeof(Pair), Use::read));
  list.insert(list.end(), first, first + count);
}

void write_list(uint64_t address, const List& list) {
  std::ranges::copy(
      list, reinterpret_cast<Pair*>(vector_bytes(address, list.size() * sizeof(Pair), Use::write)));
}

}  // namespace

void sort_blocks_of_32(const Tile& out, const Tile& values, const Tile& indices) {
  if (is_empty(values)) return;
  const Matrix source(values, out.valid_rows, values.valid_cols), numbers(indices, 1, source.cols);
  const float lowest = -std::numeric_limits<float>::infinity();
  const uint32_t filler =
      values.dtype == Dtype::f32 ? same_bits<uint32_t>(lowest) : half(lowest).bits;
  for (int row = 0; row < source.rows; ++row) {
    List list((source.cols + 31) / 32 * 32, Pair{filler, ~0u});
    for (int col = 0; col < source.cols; ++col) {
      list[col] = {0, *reinterpret_cast<uint32_t*>(numbers.at(0, col))};
      std::memcpy(&list[col].value, source.at(row, col), source.item_size);
    }
    for (auto block = list.begin(); block != list.end(); block += 32) {
      sort_descending(block, block + 32, values.dtype);
    }
    write_list(out.address + Matrix(out, Use::write).row_offset(row), list);
  }
}

void merge_in_fours(const Tile& out, const Tile& lists, int list_cols) {
  const int groups = lists.valid_cols / (4 * list_cols);
  require(list_cols % 64 == 0 && groups > 0 && groups <= 255,
          "takes 1 to 255 groups of four lists, each a multiple of 64 columns, and got ",
          lists.valid_cols, " columns in lists of ", list_cols);
  const int group = 4 * pairs_in(list_cols, lists.dtype);
  List list;
  append(list, lists);
  list.resize(groups * group);
  for (auto first = list.begin(); first != list.end(); first += group) {
    sort_descending(first, first + group, lists.dtype);
  }
  write_list(out.address, list);
}

void merge(const Tile& out, const Tile* const* lists, int count) {
  List list;
  for (int i = 0; i < count; ++i) append(list, *lists[i]);
  sort_descending(list.begin(), list.end(), out.dtype);
  list.resize(std::min<size_t>(list.size(), (pairs_in(out.valid_cols, out.dtype) + 3) / 4 * 4));
  write_list(out.address, list);
}

}  // namespace engine
