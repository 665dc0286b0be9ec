#include "ops/norms/rows.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <c10/core/CPUAllocator.h>

#include "cpu/norms/rms_norm.h"

namespace pypto_ops::rows {

constexpr int64_t kBlockElements = 2048;

void check_rows(const Tensor& x, const char* name) {
  float_dtype(x, name);
  TORCH_CHECK(x.dim() >= 1, name, " must have at least one axis");
}

void check_operand(const Tensor& operand, const char* name, const Tensor& x) {
  float_dtype(operand, name);
  check_broadcasts_to(operand, name, x.sizes());
}

void check_grad(const Tensor& grad, const char* name, const Tensor& x, at::ScalarType dtype) {
  check_dtype(grad, name, dtype);
  check_shape(grad, name, x.sizes());
}

Tensor empty_like(const Tensor& x, at::ScalarType dtype) {
  if (x.is_non_overlapping_and_dense()) {
    return at::detail::empty_strided_cpu(x.sizes(), x.strides(), dtype);
  }
  return at::detail::empty_strided_cpu(x.sizes(), at::infer_dense_strides(x.sizes(), x.strides()),
                                       dtype);
}

Tensor empty_rows(const Tensor& x, at::ScalarType dtype) {
  Tensor result = rows::empty_like(x, dtype);
  return result.stride(-1) == 1 || x.size(-1) == 1 ? result : empty(x.sizes(), dtype);
}

Tensor with_dense_rows(const Tensor& operand, int64_t width) {
  if (width <= 1 || (operand.dim() > 0 && operand.size(-1) == width && operand.stride(-1) == 1)) {
    return operand;
  }
  at::DimVector shape(operand.sizes());
  shape.resize(std::max<size_t>(shape.size(), 1));
  shape.back() = width;
  return operand.expand(shape).contiguous();
}

Tensor in_double(const Tensor& tensor) {
  const Tensor dense = tensor.contiguous(), out = empty(tensor.sizes(), at::kDouble);
  on_this_thread([&] { PYPTO_LOOP(widen_row)(out.numel(), rows_of(dense), 0, rows_of(out)); });
  return out;
}

Scratch::Scratch(cpu::Extent extent, at::ScalarType dtype) {
  rows_.stride = extent.width * c10::elementSize(dtype);
  memory_ = c10::GetCPUAllocator()->allocate(extent.rows * rows_.stride);
  rows_.data = static_cast<char*>(memory_.get());
  rows_.dtype = dtype == at::kFloat      ? cpu::DType::f32
                : dtype == at::kBFloat16 ? cpu::DType::bf16
                : dtype == at::kHalf     ? cpu::DType::f16
                                         : cpu::DType::f64;
}

Walk::Walk(std::initializer_list<Tensor> tensors, bool elementwise) {
  std::copy(tensors.begin(), tensors.end(), tensors_.begin());
  const Tensor& result = tensors_[0];
  const int64_t width = elementwise ? 1 : result.size(-1);
  if (result.numel() == 0) {
    rows_ = 0;
    block_ = {1, width};
    return;
  }

  c10::SmallVector<Axis, 4> axes;
  for (int64_t from_end = elementwise ? 1 : 2; from_end <= result.dim(); ++from_end) {
    Axis axis{.size = result.size(-from_end), .strides = {}};
    if (axis.size == 1) continue;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const Tensor& tensor = tensors_[i];
      if (tensor.defined() && from_end <= tensor.dim() && tensor.size(-from_end) > 1) {
        axis.strides[i] = tensor.stride(-from_end) * tensor.element_size();
      }
    }
    axes.push_back(axis);
    rows_ *= axis.size;
  }
  std::sort(axes.begin(), axes.end(),
            [](const Axis& a, const Axis& b) { return a.strides[0] < b.strides[0]; });

  const auto continues = [](const Axis& inner, const Axis& outer) {
    return std::equal(inner.strides.begin(), inner.strides.end(), outer.strides.begin(),
                      [&](int64_t step, int64_t next) { return step * inner.size == next; });
  };
  for (const Axis& axis : axes) {
    if (!axes_.empty() && continues(axes_.back(), axis)) {
      axes_.back().size *= axis.size;
    } else {
      axes_.push_back(axis);
    }
  }
  if (axes_.empty()) axes_.push_back({.size = 1, .strides = {}});

  for (size_t i = 0; i < tensors.size(); ++i) {
    origins_[i] = rows_of(tensors_[i]);
    origins_[i].stride = axes_[0].strides[i];
  }
  block_ = {std::clamp<int64_t>(kBlockElements / width, 1, axes_[0].size), width};
}

void Walk::visit(int64_t begin, int64_t end, Body body) const {
  while (begin < end) {
    Operands operands = origins_;
    int64_t rest = begin;
    for (const Axis& axis : axes_) {
      const int64_t index = rest % axis.size;
      rest /= axis.size;
      for (size_t i = 0; i < kMostOperands; ++i) operands[i].data += index * axis.strides[i];
    }
    const int64_t run_end = std::min(end, begin + axes_[0].size - begin % axes_[0].size);
    while (begin < run_end) {
      const int64_t count = std::min(block_.rows, run_end - begin);
      body({count, block_.width}, operands);
      for (cpu::Rows& operand : operands) operand.data += count * operand.stride;
      begin += count;
    }
  }
}

void Walk::in_parallel(int64_t cost, c10::function_ref<void(int64_t, int64_t)> range) const {
  parallel_for(0, rows_, grain(cost * block_.width), range);
}

void Walk::visit_in_parallel(int64_t cost, Body body) const {
  in_parallel(cost, [&](int64_t begin, int64_t end) { visit(begin, end, body); });
}

}  // namespace pypto_ops::rows
