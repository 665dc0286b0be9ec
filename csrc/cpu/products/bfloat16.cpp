// Products on AVX-512 BF16's dot product. Compiled only for that extension.
#include "cpu/products/few_rows_decoded.h"
#include "cpu/products/few_rows_fp8.h"
#include "cpu/products/few_rows_grouped.h"
#include "cpu/products/few_rows_transposed.h"

namespace pypto_ops::cpu {

void product_of_bf16(const Product& product, Range rows, Range features) {
  const Weight& weight = product.weight;
  if (weight.format == Format::packed4 && suits_few_rows_grouped(product)) {
    return weight.zero_points.data
               ? few_rows_grouped<NibblesToBF16<true>>(product, rows, features)
               : few_rows_grouped<NibblesToBF16<false>>(product, rows, features);
  }
  if (suits_few_rows_fp8(product) && uses(Extension::byte_lookups)) {
    return product_of_fp8_by_lookup(product, rows, features);
  }
  // With so few rows, making pairs of bf16 would cost more than it saves.
  if (suits_few_rows_transposed(product) ||
      (product.rows <= 5 && (suits_few_rows_fp8(product) || suits_few_rows_grouped(product)))) {
    return product_of_floats<kIsa>(product, rows, features);
  }
  if (suits_few_rows_decoded<BF16x2>(product))
    return few_rows_decoded<BF16x2>(product, rows, features);
  floating_product<BF16x2>(product, rows, features);
}

void multiply_bf16(View<float> c, Write write, Factors<BF16x2> a, View<const BF16x2> b,
                   int64_t rows, int64_t depth, int64_t columns) {
  Ahead nothing{reinterpret_cast<const char*>(c.data), 0};
  multiply_tiles(c, write, a, b, rows, depth, columns, nothing);
}

void round_to_bf16(View<BF16x2> to, View<const float> from, int64_t rows, int64_t depth) {
  for (int64_t row = 0; row < rows; ++row) {
    BF16* const halves = reinterpret_cast<BF16*>(to[row]);
    for_each_vec<float>(depth, [&](int64_t i, int64_t n) __attribute__((always_inline)) {
      store_natively(halves + i, load(from[row] + i, n), kLanes<float>);
    });
  }
}

}  // namespace pypto_ops::cpu
