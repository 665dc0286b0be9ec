#include "cpu/linear.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "ops/common.h"
#include "ops/half_products.h"

namespace pypto_ops::linear {

// The most rows at which reading the weights in place beats a packed matrix product.
int64_t few_rows(at::ScalarType dtype, int64_t in_features) {
  if (has_half_products(dtype)) return 4;       // Up to here, memory is the limit for both.
  constexpr int64_t kCachedFloats = 192 << 10;  // x is read again for every few weight rows.
  return std::clamp<int64_t>(kCachedFloats / in_features, 8,
                             at::isReducedFloatingType(dtype) ? 128 : 64);
}

void multiply_in_place(const Tensor& out, const Tensor& x, const Tensor& weight, const Tensor& bias,
                       int64_t rows, cpu::DType dtype) {
  const Tensor dense_x = x.contiguous(), dense_bias = bias.defined() ? bias.contiguous() : bias;
  const cpu::LinearArgs args{.x = dense_x.const_data_ptr(),
                             .weight = weight.const_data_ptr(),
                             .bias = bias.defined() ? dense_bias.const_data_ptr() : nullptr,
                             .out = out.mutable_data_ptr(),
                             .rows = rows,
                             .in_features = weight.size(1),
                             .out_features = weight.size(0),
                             .weight_pitch = weight.stride(0),
                             .dtype = dtype};
  at::parallel_for(0, args.out_features, grain(rows * args.in_features),
                   [&](int64_t begin, int64_t end) { PYPTO_LOOP(linear)(args, begin, end); });
}

// The size of the fewest equal blocks that cover `size`.
int64_t block_size(int64_t size) {
  constexpr int64_t kLargest = 1024;
  return at::divup(size, at::divup(size, kLargest));
}

// The start of `buffer` as a matrix of `block`'s shape, transposed if `block` is.
Tensor laid_out_as(const Tensor& block, const Tensor& buffer) {
  const int64_t rows = block.size(0), columns = block.size(1);
  return block.stride(0) < block.stride(1) ? buffer.as_strided({rows, columns}, {1, rows})
                                           : buffer.as_strided({rows, columns}, {columns, 1});
}

Tensor widened(const Tensor& block, const Tensor& buffer) {
  return laid_out_as(block, buffer).copy_(block);
}

// ATen's fp32 product, on blocks small enough that no wide copy of the weight ever exists.
void multiply_widened(const Tensor& out, const Tensor& x, const Tensor& weight,
                      const Tensor& bias) {
  const int64_t rows = block_size(x.size(0)), features = block_size(weight.size(0)),
                depth = block_size(x.size(1));
  // Reused, since fresh memory would be faulted in page by page.
  const Tensor lefts = empty({rows * depth}, at::kFloat),
               sums = empty({rows * features}, at::kFloat),
               rights = empty({features * depth}, at::kFloat);
  for (int64_t m = 0; m < x.size(0); m += rows) {
    Tensor left;
    for (int64_t n = 0; n < weight.size(0); n += features) {
      const Tensor result = out.slice(0, m, m + rows).slice(1, n, n + features);
      const Tensor sum = laid_out_as(result, sums);
      for (int64_t k = 0; k < x.size(1); k += depth) {
        if (n == 0 || depth < x.size(1)) {
          left = widened(x.slice(0, m, m + rows).slice(1, k, k + depth), lefts);
        }
        const Tensor right =
            widened(weight.slice(0, n, n + features).slice(1, k, k + depth), rights);
        sum.addmm_(left, right.t(), /*beta=*/k == 0 ? 0 : 1);
      }
      if (bias.defined()) sum.add_(bias.slice(0, n, n + features));
      result.copy_(sum);
    }
  }
}

Tensor forward(const Tensor& x, const Tensor& weight, const OptionalTensor& optional_bias) {
  const cpu::DType dtype = float_dtype(x, "x");
  const at::ScalarType type = x.scalar_type();
  const Tensor bias = optional_bias.value_or(Tensor());
  check_dtype(weight, "weight", type);
  TORCH_CHECK(weight.dim() == 2, "weight must have shape [out_features, in_features], got ",
              weight.sizes());
  TORCH_CHECK(x.dim() >= 1 && x.size(-1) == weight.size(1), "x must have shape [..., ",
              weight.size(1), "] to match weight, got ", x.sizes());
  if (bias.defined()) {
    check_dtype(bias, "bias", type);
    check_shape(bias, "bias", {weight.size(0)});
  }
  at::DimVector shape(x.sizes());
  shape.back() = weight.size(0);
  const Tensor out = empty(shape, type);
  if (out.numel() == 0) return out;
  if (x.size(-1) == 0) return bias.defined() ? out.copy_(bias) : out.zero_();

  const int64_t rows = out.numel() / weight.size(0);
  const bool is_few = rows <= few_rows(type, x.size(-1));
  if (is_few && weight.stride(1) == 1) {
    multiply_in_place(out, x, weight, bias, rows, dtype);
    return out;
  }
  const Tensor flat_x = x.reshape({rows, -1});
  Tensor flat_out = out.view({rows, -1});
  // Widening costs a pass over the weights, which a few rows do not repay.
  if (at::isReducedFloatingType(type) && !has_half_products(type) && !is_few) {
    multiply_widened(flat_out, flat_x, weight, bias);
  } else if (bias.defined()) {
    at::addmm_out(flat_out, bias, flat_x, weight.t());
  } else {
    at::mm_out(flat_out, flat_x, weight.t());
  }
  return out;
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("linear", forward);
}

}  // namespace pypto_ops::linear
