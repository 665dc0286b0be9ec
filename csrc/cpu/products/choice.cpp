// Chooses the arithmetic, from the operands' formats and the processor's extensions.
#include "cpu/products/routines.h"
#include "cpu/shared/extensions.h"
#include "cpu/shared/vec.h"

namespace pypto_ops::cpu {

template <>
void run_product<kIsa>(const Product& product, Range rows, Range features) {
  if (rows.size() <= 0 || features.size() <= 0) return;
  if (product.quantize_x) {
#if defined(__AVX2__) || defined(__aarch64__)
    if (uses(Extension::int8_dots)) return product_of_integers<kIsa, true>(product, rows, features);
#endif
    return product_of_integers<kIsa, false>(product, rows, features);
  }
  if (product.x.dtype == DType::f64) return product_of_doubles<kIsa>(product, rows, features);
  if constexpr (kIsa == Isa::avx512) {
    const Weight& weight = product.weight;
    if (uses(Extension::bf16_dots) && product.x.dtype == DType::bf16 &&
        (weight.format != Format::plain || weight.rows.dtype == DType::bf16)) {
      return product_of_bf16(product, rows, features);
    }
  }
  product_of_floats<kIsa>(product, rows, features);
}

}  // namespace pypto_ops::cpu
