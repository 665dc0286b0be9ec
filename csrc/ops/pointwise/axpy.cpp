#include "cpu/pointwise/axpy.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/empty_like.h>

#include "ops/pointwise/pointwise.h"

namespace pypto_ops::axpy {

void check(const Tensor& y, const Tensor& x, const at::Scalar& alpha, const OptionalTensor& mask) {
  if (at::isIntegralType(y.scalar_type(), /*includeBool=*/false)) {
    TORCH_CHECK(alpha.isIntegral(true), "alpha must be an integer for integer tensors");
  } else {
    const at::ScalarType type = y.scalar_type();
    TORCH_CHECK(
        type == at::kFloat || type == at::kBFloat16 || type == at::kHalf || type == at::kDouble,
        "y must have a floating or integer dtype, got ", type);
  }
  TORCH_CHECK(!alpha.isComplex(), "alpha must be real");
  check_dtype(x, "x", y.scalar_type());
  if (mask) check_dtype(*mask, "mask", at::kBool);
}

void run(const Tensor& out, const Tensor& y, const Tensor& x, const at::Scalar& alpha,
         const OptionalTensor& mask) {
  const bool floating = y.is_floating_point();
  to_element(alpha, "alpha", floating ? at::toOpMathType(y.scalar_type()) : y.scalar_type());
  const cpu::DType dtype = floating ? float_dtype(y, "y") : cpu::DType::i64;
  const double real_alpha = alpha.toDouble();
  const uint64_t integer_alpha = floating ? 0 : alpha.toUInt64();
  const int64_t element_size = y.element_size();

  c10::SmallVector<Tensor, 3> inputs{y, x};
  if (mask) inputs.push_back(*mask);
  for_each_run(out, inputs, [&](char* const* data, int64_t size) {
    // The mask is applied to each piece while it is in the first-level cache.
    const int64_t piece = mask ? 1024 : size;
    for (int64_t i = 0; i < size; i += piece) {
      const int64_t count = std::min(piece, size - i), offset = i * element_size;
      char *const sums = data[0] + offset, *const ys = data[1] + offset,
                  *const xs = data[2] + offset;
      if (floating) {
        PYPTO_LOOP(axpy_float)(sums, ys, xs, count, real_alpha, dtype);
      } else {
        PYPTO_LOOP(axpy_integer)(sums, ys, xs, count, integer_alpha, element_size);
      }
      if (mask) {
        PYPTO_LOOP(keep_masked)(sums, reinterpret_cast<uint8_t*>(data[3]) + i, count, element_size);
      }
    }
  });
}

void in_place(const Tensor& y, const Tensor& x, const at::Scalar& alpha,
              const OptionalTensor& mask) {
  check(y, x, alpha, mask);
  check_broadcasts_to(x, "x", y.sizes());
  if (mask) check_broadcasts_to(*mask, "mask", y.sizes());
  check_writable(y, "y");
  // Each element is read before it is written, so x needs no copy if it is y itself.
  run(y, y, x.is_same(y) ? x : copy_if_overlapping(x, y), alpha,
      mask ? copy_if_overlapping(*mask, y) : mask);
}

Tensor out_of_place(const Tensor& y, const Tensor& x, const at::Scalar& alpha,
                    const OptionalTensor& mask) {
  check(y, x, alpha, mask);
  at::DimVector shape = broadcast_with(x, "x", y.sizes());
  if (mask) shape = broadcast_with(*mask, "mask", shape);
  Tensor out = y.sizes().equals(shape) ? at::empty_like(y) : empty(shape, y.scalar_type());
  run(out, y, x, alpha, mask);
  return out;
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("axpy", out_of_place);
  m.impl("_axpy_inplace", in_place);
}

}  // namespace pypto_ops::axpy
