// Products in fp32 and fp64, which need no extension.
#include "cpu/products/few_rows_fp8.h"
#include "cpu/products/few_rows_grouped.h"
#include "cpu/products/few_rows_transposed.h"
#include "cpu/products/fixed_point.h"
#include "cpu/products/floating.h"

namespace pypto_ops::cpu {

template <>
void product_of_floats<kIsa>(const Product& product, Range rows, Range features) {
  if (suits_few_rows_transposed(product)) return few_rows_transposed(product, rows, features);
  if (suits_few_rows_fp8(product)) return few_rows_fp8<Fp8ToFloats>(product, rows, features);
  if (!suits_few_rows_grouped(product)) return floating_product<float>(product, rows, features);
  if (product.weight.format == Format::packed4) {
#if defined(__AVX2__)
    if (product.x.dtype == DType::bf16) {
      return product.weight.zero_points.data
                 ? few_rows_grouped<NibblesInFixedPoint<true>>(product, rows, features)
                 : few_rows_grouped<NibblesInFixedPoint<false>>(product, rows, features);
    }
#endif
    return few_rows_grouped<ToFloats<4>>(product, rows, features);
  }
  few_rows_grouped<ToFloats<8>>(product, rows, features);
}

template <>
void product_of_doubles<kIsa>(const Product& product, Range rows, Range features) {
  floating_product<double>(product, rows, features);
}

}  // namespace pypto_ops::cpu
