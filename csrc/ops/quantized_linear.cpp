#include "ops/quantized_linear.h"

namespace pypto_ops::quantized_linear {

// So that a sum of products of two bytes, one perhaps unsigned, fits in int32.
constexpr int64_t kMostInt8Columns = 1 << 16;

Stored::Stored(const Tensor& q, const Tensor& s, const OptionalTensor& z, int64_t bits,
               const std::string& prefix) {
  const bool is_packed = q.scalar_type() == at::kInt;
  TORCH_CHECK(is_packed || q.scalar_type() == at::kChar, prefix,
              "weight must be int8, or packed into int32, got ", q.scalar_type());
  TORCH_CHECK(q.dim() == 2, prefix, "weight must have 2 axes, got shape ", q.sizes());
  TORCH_CHECK(bits == 8 || (bits == 4 && is_packed),
              "bits must be 8, or 4 for a weight packed into int32, got ", bits);
  const int64_t fields = is_packed ? 32 / bits : 1;
  format = !is_packed ? cpu::Format::int8 : bits == 8 ? cpu::Format::packed8 : cpu::Format::packed4;
  features = q.size(0), size = q.size(1) * fields;
  float_dtype(s, (prefix + "scale").c_str());
  TORCH_CHECK(s.dim() == 2 && s.size(0) == features && s.size(1) > 0 && q.size(1) % s.size(1) == 0,
              prefix, "scale must have shape [", features, ", groups], where groups divides the ",
              q.size(1), " columns of weight, got ", s.sizes());
  if (z && z->defined()) {
    check_dtype(*z, (prefix + "zero_point").c_str(), q.scalar_type());
    check_shape(*z, (prefix + "zero_point").c_str(), {at::divup(features, fields), s.size(1)});
    zero_point = as_dense_rows(*z);
  }
  weight = as_dense_rows(q), scale = as_dense_rows(s);
}

cpu::Weight Stored::described(bool transposed) const {
  return {.rows = rows_of(weight),
          .transposed = transposed,
          .format = format,
          .group = size / scale.size(1),
          .scales = rows_of(scale),
          .zero_points = rows_of(zero_point)};
}

void Stored::check_takes_int8_input() const {
  TORCH_CHECK(format == cpu::Format::int8 && scale.size(1) == 1 && !zero_point.defined() &&
                  size <= kMostInt8Columns,
              "quantize_input needs an int8 weight of at most ", kMostInt8Columns,
              " columns, with one scale a row and no zero_point");
}

void check_rows(const Tensor& rows, const char* name, int64_t depth) {
  float_dtype(rows, name);
  TORCH_CHECK(rows.dim() >= 1 && rows.size(-1) == depth, name, " must have shape [..., ", depth,
              "] to match weight, got ", rows.sizes());
}

void check(const Tensor& x, const Stored& stored, const Tensor& bias, bool quantize_input) {
  check_rows(x, "x", stored.size);
  if (bias.defined()) {
    check_dtype(bias, "bias", x.scalar_type());
    check_shape(bias, "bias", {stored.features});
  }
  if (quantize_input) stored.check_takes_int8_input();
}

Tensor multiply(const Tensor& out, const Tensor& x, const cpu::Weight& weight, const Tensor& bias,
                bool quantize_x) {
  if (out.numel() == 0) return out;
  if (x.size(-1) == 0) return bias.defined() ? out.copy_(bias) : out.zero_();
  const Tensor x_rows = as_dense_rows(x), dense_bias = bias.defined() ? bias.contiguous() : bias;
  run_in_parallel({.x = rows_of(x_rows),
                   .weight = weight,
                   .out = rows_of(out),
                   .rows = out.numel() / out.size(-1),
                   .features = out.size(-1),
                   .depth = x.size(-1),
                   .quantize_x = quantize_x,
                   .epilogue = {.bias = rows_of(dense_bias)}});
  return out;
}

Tensor forward(const Tensor& x, const Tensor& weight, const Tensor& scale,
               const OptionalTensor& zero_point, const OptionalTensor& optional_bias, int64_t bits,
               bool quantize_input) {
  const Stored stored(weight, scale, zero_point, bits);
  const Tensor bias = optional_bias.value_or(Tensor());
  check(x, stored, bias, quantize_input);
  const Tensor out = empty(with_last_size(x, stored.features), x.scalar_type());
  const MayFlush flush({x, scale});
  return multiply(out, x, stored.described(false), bias, quantize_input);
}

Tensor backward(const Tensor& grad, const Tensor& weight, const Tensor& scale,
                const OptionalTensor& zero_point, int64_t bits) {
  const Stored stored(weight, scale, zero_point, bits);
  check_rows(grad, "grad", stored.features);
  const Tensor out = empty(with_last_size(grad, stored.size), grad.scalar_type());
  const MayFlush flush({grad, scale});
  return multiply(out, grad, stored.described(true), {}, false);
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("quantized_linear", forward);
  m.impl("_quantized_linear_backward", backward);
}

}  // namespace pypto_ops::quantized_linear
