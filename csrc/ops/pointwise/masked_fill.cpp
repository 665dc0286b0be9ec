#include "cpu/pointwise/masked_fill.h"

#include <ATen/Dispatch.h>
#include <ATen/ScalarOps.h>
#include <ATen/ops/result_type.h>

#include "ops/pointwise/pointwise.h"

namespace pypto_ops::masked_fill {

void fill(const Tensor& out, const Tensor& self, const Tensor& mask, const Element& value) {
  const auto loop = PYPTO_LOOP(masked_fill);
  const int64_t element_size = out.element_size();
  for_each_run(out, {self, mask}, [&](char* const* data, int64_t size) {
    loop(data[0], data[1], reinterpret_cast<uint8_t*>(data[2]), size, &value, element_size);
  });
}

at::Scalar item(const Tensor& value) {
  TORCH_CHECK(value.dim() == 0, "value must be a 0-dimensional tensor, got shape ", value.sizes());
  return value.item();
}

void in_place(const Tensor& self, const Tensor& mask, const at::Scalar& value) {
  check_dtype(mask, "mask", at::kBool);
  check_broadcasts_to(mask, "mask", self.sizes());
  const Element element = to_element(value, "value", self.scalar_type());
  const Tensor safe_mask = copy_if_overlapping(mask, self);
  // Our loop also stores the elements that it keeps. Where two share an address, that could undo
  // the fill of the other.
  if (may_overlap_itself(self)) {
    self.masked_fill_(safe_mask, value);
  } else {
    fill(self, self, safe_mask, element);
  }
}

Tensor out_of_place(const Tensor& self, const Tensor& mask, const at::Scalar& value) {
  check_dtype(mask, "mask", at::kBool);
  const Element element = to_element(value, "value", self.scalar_type());
  Tensor out = empty(broadcast_with(mask, "mask", self.sizes()), self.scalar_type());
  fill(out, self, mask, element);
  return out;
}

void in_place_tensor(const Tensor& self, const Tensor& mask, const Tensor& value) {
  in_place(self, mask, item(value));
}

Tensor out_of_place_tensor(const Tensor& self, const Tensor& mask, const Tensor& value) {
  return out_of_place(self, mask, item(value));
}

cpu::DType ordered_dtype(const Tensor& self) {
  switch (self.scalar_type()) {
    case at::kBool:
    case at::kByte:
      return cpu::DType::u8;
    case at::kChar:
      return cpu::DType::i8;
    case at::kShort:
      return cpu::DType::i16;
    case at::kInt:
      return cpu::DType::i32;
    case at::kLong:
      return cpu::DType::i64;
    case at::kFloat:
    case at::kDouble:
    case at::kHalf:
    case at::kBFloat16:
      return float_dtype(self, "self");
    default:
      TORCH_CHECK(false, "self must have a dtype that torch can order, got ", self.scalar_type());
  }
}

// `self > threshold` promotes integers to the threshold's kind. Promotion keeps their order, so
// bisection finds the last integer of `dtype` that is not above it. Nothing if all are above.
std::optional<int64_t> last_not_above(const Tensor& threshold, at::ScalarType dtype) {
  int64_t low = 0, high = 1;
  if (dtype != at::kBool) {
    AT_DISPATCH_INTEGRAL_TYPES(dtype, "self", [&] {
      low = std::numeric_limits<scalar_t>::min();
      high = std::numeric_limits<scalar_t>::max();
    });
  }
  const auto is_above = [&](int64_t integer) {
    return AT_DISPATCH_ALL_TYPES_AND2(
        at::kHalf, at::kBFloat16, threshold.scalar_type(), "threshold",
        [&] { return c10::convert<scalar_t>(integer) > *threshold.const_data_ptr<scalar_t>(); });
  };
  if (is_above(low)) return std::nullopt;
  while (low < high) {
    const int64_t middle = std::midpoint(high, low);  // Rounds towards high.
    if (is_above(middle)) {
      high = middle - 1;
    } else {
      low = middle;
    }
  }
  return low;
}

void greater_in_place(const Tensor& self, const at::Scalar& threshold, const at::Scalar& value) {
  const cpu::DType dtype = ordered_dtype(self);
  TORCH_CHECK(!threshold.isComplex(), "threshold must be real");
  const Element element = to_element(value, "value", self.scalar_type());
  if (may_overlap_itself(self)) {
    self.masked_fill_(self.gt(threshold), value);
    return;
  }
  Tensor limit = c10::scalar_to_tensor(threshold).to(at::result_type(self, threshold));
  if (limit.scalar_type() != self.scalar_type()) {
    const std::optional<int64_t> last = last_not_above(limit, self.scalar_type());
    if (!last) {
      self.fill_(value);
      return;
    }
    limit = c10::scalar_to_tensor(*last).to(self.scalar_type());
  }
  const auto loop = PYPTO_LOOP(masked_fill_gt);
  for_each_run(self, {self}, [&](char* const* data, int64_t size) {
    loop(data[0], data[1], size, limit.const_data_ptr(), &element, dtype);
  });
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("masked_fill", out_of_place);
  m.impl("masked_fill.Tensor", out_of_place_tensor);
  m.impl("_masked_fill_inplace", in_place);
  m.impl("_masked_fill_inplace.Tensor", in_place_tensor);
  m.impl("_masked_fill_gt_inplace", greater_in_place);
}

}  // namespace pypto_ops::masked_fill
