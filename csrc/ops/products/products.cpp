#include "ops/products/products.h"

namespace pypto_ops {
namespace products {

// Part `index` of `size` items, cut into `parts` at multiples of `step`.
cpu::Range part_of(int64_t size, int64_t step, int64_t parts, int64_t index) {
  const int64_t steps = at::divup(size, step);
  return {steps * index / parts * step, std::min(size, steps * (index + 1) / parts * step)};
}

// Into how many parts to cut the rows, so that the slowest of `threads` finishes soonest. Each
// converts its own rows of x and its own weights, which favours square parts.
int64_t best_row_parts(const cpu::Product& product, int64_t threads) {
  // Converting costs about as much as this many more rows and features. Plain weights are only
  // fetched.
  const bool is_plain = product.weight.format == cpu::Format::plain && !product.weight.transposed;
  const int64_t more_rows = is_plain ? 4 : 32, more_features = 32;
  const int64_t row_steps = at::divup(product.rows, cpu::kRowStep);
  const int64_t feature_steps = at::divup(product.features, cpu::kFeatureStep);
  const auto cost = [&](int64_t parts) {
    return (std::min(product.rows, at::divup(row_steps, parts) * cpu::kRowStep) + more_rows) *
           (at::divup(feature_steps, threads / parts) * cpu::kFeatureStep + more_features);
  };
  int64_t best = 1;
  for (int64_t parts = 2; parts <= std::min(threads, row_steps); ++parts) {
    if (cost(parts) < cost(best)) best = parts;
  }
  return best;
}

}  // namespace products

Tensor as_dense_rows(const Tensor& tensor) {
  return tensor.dim() == 2 ? with_dense_rows(tensor) : tensor.contiguous();
}

Tensor with_dense_rows(const Tensor& stack) {
  return stack.stride(-1) == 1 || stack.size(-1) == 1 ? stack : stack.contiguous();
}

cpu::Rows matrix_of(const Tensor& stack, int64_t index) {
  cpu::Rows rows = rows_of(stack);
  if (!rows.data || stack.dim() < 3) return rows;
  rows.data += index * stack.stride(0) * stack.element_size();
  rows.stride = stack.stride(1) * stack.element_size();
  return rows;
}

void run_in_parallel(const cpu::Product& product) {
  const int64_t worth = product.rows * product.features / grain(product.depth);
  const int64_t threads =
      at::in_parallel_region() ? 1 : std::clamp<int64_t>(worth, 1, at::get_num_threads());
  const int64_t row_parts = products::best_row_parts(product, threads);
  const int64_t feature_parts = threads / row_parts;
  parallel_for(0, row_parts * feature_parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const cpu::Range rows =
          products::part_of(product.rows, cpu::kRowStep, row_parts, part / feature_parts);
      const cpu::Range features = products::part_of(product.features, cpu::kFeatureStep,
                                                    feature_parts, part % feature_parts);
      PYPTO_LOOP(run_product)(product, rows, features);
    }
  });
}

}  // namespace pypto_ops
