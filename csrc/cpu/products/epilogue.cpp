#include "cpu/gelu.h"
#include "cpu/products/routines.h"
#include "cpu/row_access.h"

namespace pypto_ops::cpu {
namespace {

template <Register V>
[[gnu::noinline]] V activated(V v, Activation activation) {
  if (activation == Activation::silu) return silu(v);
  return v * (activation == Activation::gelu ? gelu_share(v) : tanh_gelu_share(v)).value;
}

template <class Row>
void finish(const Product& product, Rows sums, Range rows, Range features) {
  using Real = typename Row::Real;
  const Epilogue epilogue = product.epilogue;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row sum(sums, row - rows.begin), out(product.out, row), bias(epilogue.bias, 0),
        factor(epilogue.factor, row), residual(epilogue.residual, row);
    const Real scale = epilogue.scale.data ? Row(epilogue.scale, row).get(0, 1)[0] : 1;
    for_each_vec<Real>(
        features.size(), PYPTO_VEC_BODY(i, count) {
          const int64_t feature = features.begin + i;
          Vec<Real> v = sum.get(i, count) * scale;
          if (epilogue.bias.data) v += bias.get(feature, count);
          if (epilogue.activation != Activation::none) v = activated(v, epilogue.activation);
          if (epilogue.factor.data) v *= factor.get(feature, count);
          if (epilogue.residual.data) v += residual.get(feature, count);
          out.set(feature, count, v);
        });
  }
}

}  // namespace

template <>
void finish_product<kIsa>(const Product& product, Rows sums, Range rows, Range features) {
  const Epilogue& epilogue = product.epilogue;
  bool in_double = sums.dtype == DType::f64 || product.out.dtype == DType::f64;
  for (const Rows* part : {&epilogue.scale, &epilogue.bias, &epilogue.factor, &epilogue.residual}) {
    in_double |= part->data && part->dtype == DType::f64;
  }
  (in_double ? finish<DoubleRow> : finish<MixedRow>)(product, sums, rows, features);
}

}  // namespace pypto_ops::cpu
