// Matrices of working memory.
#pragma once

#include <vector>

#include "ops/shared/common.h"

namespace pypto_ops {

// A view of equally spaced rows of `width` elements.
struct Table {
  Table() = default;
  // A contiguous tensor, with its last axis as the width.
  Table(const Tensor& tensor) : Table(rows_of(tensor), tensor.size(-1), tensor.element_size()) {}
  Table(cpu::Rows rows, int64_t width, int64_t element)
      : rows{rows.data, width * element, rows.dtype}, width(width), element(element) {}

  cpu::Rows from(int64_t row, int64_t column = 0) const {
    return {rows.data + row * rows.stride + column * element, rows.stride, rows.dtype};
  }

  // The same memory, from a row on, in rows of another width.
  Table recut(int64_t new_width, int64_t row = 0) const { return {from(row), new_width, element}; }

  cpu::Rows rows;
  int64_t width = 0, element = 0;
};

// Owns tables. After `reuse`, it hands the same memory out again.
class Workspace {
 public:
  Table table(int64_t height, int64_t width, at::ScalarType dtype) {
    const size_t place = used_++;
    if (place == blocks_.size()) blocks_.emplace_back();
    std::vector<Tensor>& made = blocks_[place];
    const auto fits = [&](const Tensor& block) {
      return block.scalar_type() == dtype && block.numel() >= height * width;
    };
    auto found = std::ranges::find_if(made, fits);
    if (found == made.end()) found = made.insert(found, empty({height, width}, dtype));
    return Table(*found).recut(width);
  }

  void reuse() { used_ = 0; }

 private:
  std::vector<std::vector<Tensor>> blocks_;  // Those for the first table, the second and so on.
  size_t used_ = 0;
};

}  // namespace pypto_ops
