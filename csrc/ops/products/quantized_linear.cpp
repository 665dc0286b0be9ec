#include "ops/products/quantized_linear.h"

namespace pypto_ops::quantized_linear {

// So that a sum of products of two bytes, one perhaps unsigned, fits in int32.
constexpr int64_t kMostInt8Columns = 1 << 16;

// The side of the blocks in published FP8 checkpoints. Only these may end in a short one.
constexpr int64_t kFp8Block = 128;

bool has_standard_blocks(const Tensor& q, const Tensor& s, int64_t axis) {
  return q.scalar_type() == at::kFloat8_e4m3fn &&
         s.size(axis) == at::divup(q.size(axis), kFp8Block);
}

void check_scale(const Tensor& q, const Tensor& s, const std::string& name) {
  float_dtype(s, name.c_str());
  const auto cuts = [&](int64_t axis) {
    return has_standard_blocks(q, s, axis) ||
           (s.size(axis) > 0 && q.size(axis) % s.size(axis) == 0);
  };
  const bool fits =
      s.dim() == q.dim() && (q.dim() == 2 || s.size(0) == q.size(0)) && s.size(-1) > 0 && cuts(-1);
  if (q.scalar_type() == at::kFloat8_e4m3fn) {
    TORCH_CHECK(fits && cuts(-2), name, " must have a scale for each block of the ", q.size(-2),
                " by ", q.size(-1), " weight, where blocks are equal or ", kFp8Block, " long, got ",
                s.sizes());
  } else {
    TORCH_CHECK(fits && s.size(-2) == q.size(-2), name, " must have shape ",
                q.sizes().slice(0, q.dim() - 1), " and then groups, which divides the ", q.size(-1),
                " columns of weight, got ", s.sizes());
  }
}

Stored::Stored(const Tensor& q, const Tensor& s, const OptionalTensor& z, int64_t bits,
               const std::string& prefix, const char* name, int64_t axes) {
  const bool is_packed = q.scalar_type() == at::kInt,
             is_fp8 = q.scalar_type() == at::kFloat8_e4m3fn;
  const auto called = [&] { return name ? name : prefix + "weight"; };
  TORCH_CHECK(is_packed || is_fp8 || q.scalar_type() == at::kChar, called(),
              " must be int8, float8_e4m3fn or packed into int32, got ", q.scalar_type());
  TORCH_CHECK(q.dim() == axes, called(), " must have ", axes, " axes, got shape ", q.sizes());
  TORCH_CHECK(bits == 8 || (bits == 4 && is_packed),
              "bits must be 8, or 4 for a weight packed into int32, got ", bits);
  const int64_t fields = is_packed ? 32 / bits : 1;
  format = is_fp8       ? cpu::Format::fp8
           : !is_packed ? cpu::Format::int8
           : bits == 8  ? cpu::Format::packed8
                        : cpu::Format::packed4;
  features = q.size(-2), size = q.size(-1) * fields;
  check_scale(q, s, prefix + "scale");
  if (z && z->defined()) {
    TORCH_CHECK(!is_fp8, prefix, "zero_point must be None for an FP8 weight");
    at::DimVector shape(s.sizes());
    shape[axes - 2] = at::divup(features, fields);
    check_dtype(*z, (prefix + "zero_point").c_str(), q.scalar_type());
    check_shape(*z, (prefix + "zero_point").c_str(), shape);
    zero_point = with_dense_rows(*z);
  }
  weight = with_dense_rows(q), scale = with_dense_rows(s);
}

cpu::Weight Stored::described(bool transposed, int64_t expert) const {
  const auto block = [&](int64_t axis, int64_t length) {
    if (has_standard_blocks(weight, scale, axis)) return kFp8Block;
    return length == 0 ? 1 : length / scale.size(axis);
  };
  return {.rows = matrix_of(weight, expert),
          .transposed = transposed,
          .format = format,
          .group = block(-1, size),
          .scales = matrix_of(scale, expert),
          .block_rows = block(-2, features),
          .zero_points = matrix_of(zero_point, expert)};
}

void Stored::check_takes_int8_input() const {
  TORCH_CHECK(format == cpu::Format::int8 && scale.size(-1) == 1 && !zero_point.defined() &&
                  size <= kMostInt8Columns,
              "quantize_input needs an int8 weight of at most ", kMostInt8Columns,
              " columns, with one scale a row and no zero_point");
}

Tensor checked_input_scale(const OptionalTensor& input_scale, bool quantize_input,
                           const std::string& prefix, at::IntArrayRef experts) {
  if (!input_scale || !input_scale->defined()) return {};
  const std::string name = prefix + "input_scale";
  TORCH_CHECK(quantize_input, name, " needs a quantised weight and quantize_input");
  float_dtype(*input_scale, name.c_str());
  if (!experts.empty()) check_shape(*input_scale, name.c_str(), experts);
  TORCH_CHECK(!experts.empty() || input_scale->numel() == 1, name,
              " must have one element, got shape ", input_scale->sizes());
  return input_scale->contiguous();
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

Tensor multiply(const Tensor& out, const Tensor& x, const Stored& stored, bool transposed,
                const Tensor& bias, bool quantize_x, const Tensor& input_scale) {
  if (out.numel() == 0) return out;
  if (x.size(-1) == 0) return bias.defined() ? out.copy_(bias) : out.zero_();
  const Tensor x_rows = as_dense_rows(x), dense_bias = bias.defined() ? bias.contiguous() : bias;
  run_flushing({x, stored.scale, Factor::term(bias), Factor::term(input_scale)}, {out}, [&] {
    run_in_parallel({.x = rows_of(x_rows),
                     .weight = stored.described(transposed),
                     .out = rows_of(out),
                     .rows = out.numel() / out.size(-1),
                     .features = out.size(-1),
                     .depth = x.size(-1),
                     .quantize_x = quantize_x,
                     .x_scale = rows_of(input_scale),
                     .epilogue = {.bias = rows_of(dense_bias)}});
  });
  return out;
}

Tensor forward(const Tensor& x, const Tensor& weight, const Tensor& scale,
               const OptionalTensor& zero_point, const OptionalTensor& optional_bias, int64_t bits,
               bool quantize_input, const OptionalTensor& optional_input_scale) {
  const Stored stored(weight, scale, zero_point, bits);
  const Tensor bias = optional_bias.value_or(Tensor());
  check(x, stored, bias, quantize_input);
  const Tensor input_scale = checked_input_scale(optional_input_scale, quantize_input);
  const Tensor out = empty(with_last_size(x, stored.features), x.scalar_type());
  return multiply(out, x, stored, false, bias, quantize_input, input_scale);
}

Tensor backward(const Tensor& grad, const Tensor& weight, const Tensor& scale,
                const OptionalTensor& zero_point, int64_t bits) {
  const Stored stored(weight, scale, zero_point, bits);
  check_rows(grad, "grad", stored.features);
  const Tensor out = empty(with_last_size(grad, stored.size), grad.scalar_type());
  return multiply(out, grad, stored, true, {}, false, {});
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("quantized_linear", forward);
  m.impl("_quantized_linear_backward", backward);
}

}  // namespace pypto_ops::quantized_linear
