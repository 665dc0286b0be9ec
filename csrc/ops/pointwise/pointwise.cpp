#include "ops/pointwise/pointwise.h"

#include <ATen/Dispatch_v2.h>
#include <ATen/TensorIterator.h>

namespace pypto_ops {
namespace pointwise {

constexpr int kMostOperands = 5;
constexpr int64_t kBufferSize = 1024;  // elements
constexpr int64_t kShortRow = 256;     // Shorter rows are joined into one run.

using Body = c10::function_ref<void(char* const*, int64_t)>;

// Rows of an operand or of its buffer. Strides are in bytes.
struct Block {
  char* data;
  int64_t column_stride, row_stride;
};

template <int64_t Size>
void copy_elements(Block to, Block from, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    char* const target = to.data + row * to.row_stride;
    const char* const source = from.data + row * from.row_stride;
    if (from.column_stride == Size && to.column_stride == Size) {
      std::memcpy(target, source, columns * Size);
    } else if (Size == 1 && from.column_stride == 0 && to.column_stride == 1) {
      std::memset(target, *source, columns);
    } else {
#pragma GCC unroll 4
      for (int64_t i = 0; i < columns; ++i) {
        std::memcpy(target + i * to.column_stride, source + i * from.column_stride, Size);
      }
    }
  }
}

void copy_block(Block to, Block from, int64_t rows, int64_t columns, int64_t size) {
  const auto copy = size == 1   ? copy_elements<1>
                    : size == 2 ? copy_elements<2>
                    : size == 4 ? copy_elements<4>
                    : size == 8 ? copy_elements<8>
                                : copy_elements<16>;
  copy(to, from, rows, columns);
}

// One of TensorIterator's two-dimensional blocks.
void run_block(const at::TensorIterator& iter, char** data, const int64_t* strides, int64_t columns,
               int64_t rows, Body body) {
  const int operands = iter.ntensors();
  const bool join_rows = columns < kShortRow && rows > 1;
  int64_t sizes[kMostOperands];
  bool buffered[kMostOperands], any_buffered = false;
  for (int k = 0; k < operands; ++k) {
    sizes[k] = iter.element_size(k);
    buffered[k] = (strides[k] != sizes[k] && columns > 1) ||
                  (join_rows && strides[operands + k] != columns * sizes[k]);
    any_buffered |= buffered[k];
  }
  const int64_t row_step = join_rows ? kBufferSize / columns : 1;
  const int64_t column_step = any_buffered ? kBufferSize : columns;

  alignas(64) char buffers[kMostOperands][kBufferSize * sizeof(Element)];
  const char* held[kMostOperands] = {};
  for (int64_t row = 0; row < rows; row += row_step) {
    const int64_t height = std::min(row_step, rows - row);
    for (int64_t column = 0; column < columns; column += column_step) {
      const int64_t width = std::min(column_step, columns - column);
      const auto operand = [&](int k) {
        const int64_t row_stride = strides[operands + k];
        return Block{data[k] + row * row_stride + column * strides[k], strides[k], row_stride};
      };
      const auto buffer = [&](int k) { return Block{buffers[k], sizes[k], width * sizes[k]}; };
      char* run[kMostOperands];
      for (int k = 0; k < operands; ++k) {
        run[k] = buffered[k] ? buffers[k] : operand(k).data;
        // A broadcast operand repeats its address, and is gathered once.
        const bool repeats = held[k] == operand(k).data && (join_rows || columns <= column_step);
        if (k > 0 && buffered[k] && !repeats) {
          copy_block(buffer(k), operand(k), height, width, sizes[k]);
          held[k] = operand(k).data;
        }
      }
      body(run, height * width);
      if (buffered[0]) copy_block(operand(0), buffer(0), height, width, sizes[0]);
    }
  }
}

}  // namespace pointwise

void for_each_run(const Tensor& out, c10::ArrayRef<Tensor> inputs, pointwise::Body body) {
  if (out.numel() == 0) return;
  const auto is_flat = [&](const Tensor& tensor) {
    return tensor.is_contiguous() && tensor.numel() == out.numel();
  };
  if (is_flat(out) && std::all_of(inputs.begin(), inputs.end(), is_flat)) {
    char* const target = static_cast<char*>(out.mutable_data_ptr());
    return at::parallel_for(0, out.numel(), grain(1), [&](int64_t begin, int64_t end) {
      char* run[pointwise::kMostOperands] = {target + begin * out.element_size()};
      for (size_t k = 0; k < inputs.size(); ++k) {
        run[k + 1] = static_cast<char*>(const_cast<void*>(inputs[k].const_data_ptr())) +
                     begin * inputs[k].element_size();
      }
      body(run, end - begin);
    });
  }
  at::TensorIteratorConfig config;
  config.set_check_mem_overlap(false).check_all_same_dtype(false).resize_outputs(false);
  config.add_output(out);
  for (const Tensor& input : inputs) config.add_const_input(input);
  at::TensorIterator iter = config.build();
  iter.for_each([&](char** data, const int64_t* strides, int64_t columns, int64_t rows) {
    pointwise::run_block(iter, data, strides, columns, rows, body);
  });
}

bool may_overlap_itself(const Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return false;
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> axes;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.size(axis) > 1) axes.emplace_back(tensor.stride(axis), tensor.size(axis));
  }
  std::sort(axes.begin(), axes.end());
  int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

Element to_element(const at::Scalar& scalar, const char* name, at::ScalarType dtype) {
  Element element{};
  const auto convert = [&]<class T>(T) {
    try {
      const T value = scalar.to<T>();
      std::memcpy(element.bytes, &value, sizeof value);
    } catch (const std::exception&) {
      TORCH_CHECK(false, name, " cannot be converted to type ", dtype, " without overflow");
    }
  };
  AT_DISPATCH_V2(dtype, "to_element", AT_WRAP([&] { convert(scalar_t{}); }),
                 AT_EXPAND(AT_ALL_TYPES_AND_COMPLEX), AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES),
                 AT_EXPAND(AT_FLOAT8_TYPES), at::kBool, at::kHalf, at::kBFloat16, at::kComplexHalf);
  return element;
}

}  // namespace pypto_ops
