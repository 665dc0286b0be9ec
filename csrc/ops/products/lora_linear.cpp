// The adapter's term is added in the epilogue of the base layer's product, so each result is
// written once. Intermediate matrices are [rank, columns], in fp32 or fp64.
#include <cfloat>
#include <cstring>

#include "cpu/pointwise/masked_fill.h"
#include "cpu/products/low_rank.h"
#include "cpu/products/routines.h"
#include "ops/products/linear.h"
#include "ops/products/quantized_linear.h"

namespace pypto_ops::lora_linear {

class Layer {
 public:
  Layer(const Tensor& x, const Tensor& weight, const Tensor& a, const Tensor& b,
        const OptionalTensor& bias, double scaling, const OptionalTensor& keep,
        const OptionalTensor& scale, const OptionalTensor& zero_point, int64_t bits,
        bool quantize_input)
      : bias_(bias.value_or(Tensor())), scaling_(scaling), quantize_input_(quantize_input) {
    if (scale) {
      quantized_linear::check(x, quantized_.emplace(weight, *scale, zero_point, bits), bias_,
                              quantize_input);
    } else {
      TORCH_CHECK(!zero_point, "zero_point needs scale");
      TORCH_CHECK(!quantize_input, "quantize_input needs scale");
      linear::check(x, weight, bias_);
      plain_ = as_dense_rows(weight);
    }
    size = x.size(-1), features = weight.size(0);
    tokens = c10::multiply_integers(x.sizes().slice(0, x.dim() - 1));
    wide_ = c10::promoteTypes(x.scalar_type(), at::kFloat);
    if (a.scalar_type() != x.scalar_type()) check_dtype(a, "lora_a", wide_);
    TORCH_CHECK(a.dim() == 2 && a.size(0) > 0,
                "lora_a must have shape [rank, size], with a rank of 1 or more, got ", a.sizes());
    rank = a.size(0);
    check_shape(a, "lora_a", {rank, size});
    check_dtype(b, "lora_b", a.scalar_type());
    check_shape(b, "lora_b", {features, rank});
    TORCH_CHECK(std::abs(scaling) <= FLT_MAX, "scaling must be finite, got ", scaling);
    if (keep) {
      check_dtype(*keep, "keep", at::kBool);
      check_shape(*keep, "keep", x.sizes());
      dropped = keep->contiguous().logical_not();
    }
    if (bias) bias_ = bias->contiguous();
    kept_x = this->x = x.contiguous();
    if (keep) drop();
    if (is_empty()) return;
    b_transposed = by_rank(features);
    PYPTO_LOOP(transpose_and_widen)({features, rank}, rows_of(as_dense_rows(b)),
                                    rows_of(b_transposed));
  }

  // Whether x and the result both have no elements.
  bool is_empty() const { return tokens == 0 || (size == 0 && features == 0); }

  // The tensor that decides how large the base layer's weights are, for `run_flushing`.
  const Tensor& factor() const { return quantized_ ? quantized_->scale : plain_; }

  // An uninitialised [rank, columns], padded to whole squares and by a register past each row. That
  // register is multiplied too, so it is zeroed: stale memory could underflow.
  Tensor by_rank(int64_t columns) const {
    const auto whole = [](int64_t count) { return at::divup(count, cpu::kSquare) * cpu::kSquare; };
    Tensor made = empty({whole(rank), whole(columns) + cpu::kSquare}, wide_);
    const cpu::Rows rows = rows_of(made);
    const int64_t used = columns * made.element_size();
    for (int64_t row = 0; row < rank; ++row) {
      std::memset(rows.data + row * rows.stride + used, 0, rows.stride - used);
    }
    const std::array<int64_t, 2> shape{rank, columns}, strides{made.size(1), 1};
    made.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(shape),
                                                      at::IntArrayRef(strides));
    return made;
  }

  // `matrix` has a row for each token. Returns `few matrix` if the sum is `over_tokens`, and
  // otherwise `scaling * few matrix^T`.
  Tensor times(const Tensor& few, const Tensor& matrix, bool over_tokens) const {
    const Tensor out = by_rank(over_tokens ? matrix.size(-1) : tokens);
    if (out.numel() == 0 || few.size(1) == 0) return out.zero_();
    run_in_parallel({.x = rows_of(few),
                     .weight = {.rows = rows_of(matrix), .transposed = over_tokens},
                     .out = rows_of(out),
                     .rows = rank,
                     .features = out.size(1),
                     .depth = few.size(1),
                     .epilogue = {.scale = over_tokens ? 1 : scaling_}});
    return out;
  }

  // Multiplies `rows` by the base layer, or by its transpose for the backward, and adds `term`.
  Tensor through_base(const Tensor& rows, bool is_backward, cpu::LowRank term) const {
    const int64_t depth = rows.size(-1), width = is_backward ? size : features;
    const Tensor bias = is_backward ? Tensor() : bias_;
    cpu::Product product{.x = rows_of(rows),
                         .weight = quantized_ ? quantized_->described(is_backward)
                                              : cpu::Weight{rows_of(plain_), is_backward},
                         .rows = tokens,
                         .features = width,
                         .depth = depth,
                         .quantize_x = quantize_input_ && !is_backward,
                         .epilogue = {.low_rank = term}};
    if (depth == 0 || (!quantized_ && linear::is_left_to_aten(rows, tokens))) {
      const Tensor weight = depth == 0    ? rows.new_empty({width, 0})
                            : is_backward ? plain_.t()
                                          : plain_;
      return with_term(linear::forward(rows, weight, bias), product);
    }
    const Tensor out = empty(with_last_size(rows, width), rows.scalar_type());
    product.out = rows_of(out), product.epilogue.bias = rows_of(bias);
    if (out.numel() > 0) run_in_parallel(product);
    return out;
  }

  int64_t tokens, size, features, rank;
  Tensor x, kept_x, dropped, b_transposed;

 private:
  void drop() {
    kept_x = empty(x.sizes(), x.scalar_type());
    const int64_t element = x.element_size(), zero = 0;
    char* const to = static_cast<char*>(kept_x.mutable_data_ptr());
    const char* const from = static_cast<const char*>(x.const_data_ptr());
    const auto* const mask = static_cast<const uint8_t*>(dropped.const_data_ptr());
    at::parallel_for(0, x.numel(), grain(1), [&](int64_t begin, int64_t end) {
      PYPTO_LOOP(masked_fill)(to + begin * element, from + begin * element, mask + begin,
                              end - begin, &zero, element);
    });
  }

  Tensor with_term(const Tensor& out, cpu::Product product) const {
    product.out = rows_of(out);
    parallel_for(0, product.features ? tokens : 0, grain(product.features * rank),
                 [&](int64_t begin, int64_t end) {
                   const cpu::Rows sums{product.out.data + begin * product.out.stride,
                                        product.out.stride, product.out.dtype};
                   PYPTO_LOOP(finish_product)(product, sums, {begin, end}, {0, product.features});
                 });
    return out;
  }

  std::optional<quantized_linear::Stored> quantized_;
  Tensor plain_, bias_;
  at::ScalarType wide_;
  const double scaling_;
  const bool quantize_input_;
};

Tensor forward(const Tensor& x, const Tensor& weight, const Tensor& a, const Tensor& b,
               const OptionalTensor& bias, double scaling, const OptionalTensor& keep,
               const OptionalTensor& scale, const OptionalTensor& zero_point, int64_t bits,
               bool quantize_input) {
  const Layer layer(x, weight, a, b, bias, scaling, keep, scale, zero_point, bits, quantize_input);
  if (layer.is_empty()) return empty(with_last_size(x, layer.features), x.scalar_type());
  Tensor out;
  run_flushing({x, layer.factor(), a, b, scaling, Factor::term(bias)}, {out}, [&] {
    const Tensor low = layer.times(as_dense_rows(a), layer.kept_x, false);
    out = layer.through_base(layer.x, false,
                             {rows_of(low), rows_of(layer.b_transposed), {}, layer.rank});
  });
  return out;
}

// Recomputes the adapter's low-rank activations, so that the forward need not save them.
std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& given, const Tensor& x,
                                            const Tensor& weight, const Tensor& a, const Tensor& b,
                                            const OptionalTensor& bias, double scaling,
                                            const OptionalTensor& keep, const OptionalTensor& scale,
                                            const OptionalTensor& zero_point, int64_t bits,
                                            bool quantize_input, bool with_input) {
  const Layer layer(x, weight, a, b, bias, scaling, keep, scale, zero_point, bits, quantize_input);
  check_dtype(given, "grad", x.scalar_type());
  check_shape(given, "grad", with_last_size(x, layer.features));
  const Tensor grad_a = empty(a.sizes(), a.scalar_type()),
               grad_b = empty(b.sizes(), b.scalar_type());
  Tensor grad_x =
      empty(with_last_size(x, with_input && layer.is_empty() ? layer.size : 0), x.scalar_type());
  if (layer.is_empty()) return {grad_x, grad_a.zero_(), grad_b.zero_()};

  const Tensor grad = given.contiguous(), wide_a = layer.by_rank(layer.size).copy_(a);
  run_flushing({grad, x, layer.factor(), a, b, scaling}, {grad_x, grad_a, grad_b}, [&] {
    const Tensor low = layer.times(wide_a, layer.kept_x, false);
    const Tensor grad_low = layer.times(layer.b_transposed, grad, false);
    grad_a.copy_(layer.times(grad_low, layer.kept_x, true));
    grad_b.copy_(layer.times(low, grad, true).t());
    const cpu::LowRank term{rows_of(grad_low), rows_of(wide_a), rows_of(layer.dropped), layer.rank};
    if (with_input) grad_x = layer.through_base(grad, true, term);
  });
  return {grad_x, grad_a, grad_b};
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("lora_linear", forward);
  m.impl("_lora_linear_backward", backward);
}

}  // namespace pypto_ops::lora_linear
