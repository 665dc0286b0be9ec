// Checks of arguments, whose errors name them.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>

#include <cfloat>

#include "ops/shared/common.h"

namespace pypto_ops {

cpu::DType float_dtype(const Tensor& tensor, const char* name) {
  const at::ScalarType type = tensor.scalar_type();
  if (type == at::kFloat) return cpu::DType::f32;
  if (type == at::kBFloat16) return cpu::DType::bf16;
  if (type == at::kHalf) return cpu::DType::f16;
  TORCH_CHECK(type == at::kDouble, name, " must be float32, bfloat16, float16 or float64, got ",
              type);
  return cpu::DType::f64;
}

void check_dtype(const Tensor& tensor, const char* name, at::ScalarType dtype) {
  TORCH_CHECK(tensor.scalar_type() == dtype, name, " must have dtype ", dtype, ", got ",
              tensor.scalar_type());
}

void check_index_dtype(const Tensor& tensor, const char* name) {
  TORCH_CHECK(tensor.scalar_type() == at::kInt || tensor.scalar_type() == at::kLong, name,
              " must be int32 or int64, got ", tensor.scalar_type());
}

void check_shape(const Tensor& tensor, const char* name, at::IntArrayRef shape) {
  TORCH_CHECK(tensor.sizes() == shape, name, " must have shape ", shape, ", got ", tensor.sizes());
}

void check_like(const Tensor& tensor, const char* name, at::ScalarType dtype,
                at::IntArrayRef shape) {
  check_dtype(tensor, name, dtype);
  check_shape(tensor, name, shape);
}

void check_broadcasts_to(const Tensor& tensor, const char* name, at::IntArrayRef shape) {
  TORCH_CHECK(at::is_expandable_to(tensor.sizes(), shape), name, " of shape ", tensor.sizes(),
              " does not broadcast to ", shape);
}

void check_writable(const Tensor& tensor, const char* name) {
  TORCH_CHECK(at::has_internal_overlap(tensor) != at::MemOverlap::Yes, name,
              " has elements that share a memory location; clone it before writing to it");
}

// Other overlaps pass: transformers' paged caches are overlapping views of one pool.
void check_apart(const Tensor& tensor, const char* name, const Tensor& other,
                 const char* other_name) {
  // The mutable pointer gives a copy-on-write clone its own memory.
  TORCH_CHECK(tensor.numel() == 0 || other.numel() == 0 ||
                  tensor.mutable_data_ptr() != other.mutable_data_ptr(),
              name, " shares memory with ", other_name, ", but both are written");
}

double checked_limit(std::optional<double> limit) {
  TORCH_CHECK(!limit || (0 <= *limit && *limit <= std::numeric_limits<float>::max()),
              "limit must be finite and not negative, got ", *limit);
  return limit.value_or(std::numeric_limits<double>::infinity());
}

double checked_softcap(std::optional<double> softcap) {
  TORCH_CHECK(!softcap || (FLT_MIN <= *softcap && *softcap <= FLT_MAX),
              "softcap must be positive and finite, got ", *softcap);
  return softcap.value_or(0);
}

at::DimVector broadcast_with(const Tensor& tensor, const char* name, at::IntArrayRef shape) {
  TORCH_CHECK(at::are_expandable(tensor.sizes(), shape), name, " of shape ", tensor.sizes(),
              " does not broadcast with ", shape);
  return at::infer_size_dimvector(tensor.sizes(), shape);
}

}  // namespace pypto_ops
