#include "ops/products/linear.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "ops/products/products.h"
#include "ops/shared/processor.h"

namespace pypto_ops::linear {

// Up to this many rows, memory is the limit even for matrix units.
constexpr int64_t kFewRows = 4;

bool is_transposed(const Tensor& matrix) {
  return matrix.stride(0) == 1 && matrix.stride(1) != 1;
}

void multiply(const Tensor& out, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const bool weight_transposed = is_transposed(weight);
  const bool x_transposed = weight_transposed && x.dim() == 2 && is_transposed(x);
  const Tensor x_rows = x_transposed ? x.t() : as_dense_rows(x);
  const Tensor weight_rows = weight_transposed ? weight.t() : as_dense_rows(weight);
  const Tensor dense_bias = bias.defined() ? bias.contiguous() : bias;
  run_flushing({x, weight, Factor::term(bias)}, {out}, [&] {
    run_in_parallel({.x = rows_of(x_rows),
                     .weight = {.rows = rows_of(weight_rows), .transposed = weight_transposed},
                     .out = rows_of(out),
                     .rows = out.numel() / weight.size(0),
                     .features = weight.size(0),
                     .depth = weight.size(1),
                     .x_transposed = x_transposed,
                     .epilogue = {.bias = rows_of(dense_bias)}});
  });
}

void check(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  float_dtype(x, "x");
  const at::ScalarType type = x.scalar_type();
  check_dtype(weight, "weight", type);
  TORCH_CHECK(weight.dim() == 2, "weight must have shape [out_features, in_features], got ",
              weight.sizes());
  TORCH_CHECK(x.dim() >= 1 && x.size(-1) == weight.size(1), "x must have shape [..., ",
              weight.size(1), "] to match weight, got ", x.sizes());
  if (bias.defined()) {
    check_dtype(bias, "bias", type);
    check_shape(bias, "bias", {weight.size(0)});
  }
}

bool is_left_to_aten(const Tensor& x, int64_t rows) {
  return rows > kFewRows && has_matrix_units(x.scalar_type());
}

Tensor forward(const Tensor& x, const Tensor& weight, const OptionalTensor& optional_bias) {
  const Tensor bias = optional_bias.value_or(Tensor());
  check(x, weight, bias);
  const Tensor out = empty(with_last_size(x, weight.size(0)), x.scalar_type());
  if (out.numel() == 0) return out;
  if (x.size(-1) == 0) return bias.defined() ? out.copy_(bias) : out.zero_();

  const int64_t rows = out.numel() / weight.size(0);
  if (!is_left_to_aten(x, rows)) {
    multiply(out, x, weight, bias);
    return out;
  }
  const Tensor flat_x = x.reshape({rows, -1});
  Tensor flat_out = out.view({rows, -1});
  if (bias.defined()) {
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
