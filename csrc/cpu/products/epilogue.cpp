#include "cpu/products/routines.h"
#include "cpu/row_access.h"
#include "cpu/view.h"

namespace pypto_ops::cpu {
namespace {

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
          if (epilogue.activation == Activation::silu) v = silu(v);
          if (epilogue.factor.data) v *= factor.get(feature, count);
          if (epilogue.residual.data) v += residual.get(feature, count);
          out.set(feature, count, v);
        });
  }
}

// A shallow product, such as a weight's gradient over a few tokens, spends its time here.
template <class T>
void only_round(View<T> out, View<float> sums, int64_t rows, int64_t features) {
  for (int64_t row = 0; row < rows; ++row) {
    for_each_vec<T>(
        features, PYPTO_VEC_BODY(i, count) { store(out[row] + i, load(sums[row] + i), count); });
  }
}

}  // namespace

template <>
void finish_product<kIsa>(const Product& product, Rows sums, Range rows, Range features) {
  const Epilogue& epilogue = product.epilogue;
  bool in_double = sums.dtype == DType::f64 || product.out.dtype == DType::f64;
  bool is_empty = epilogue.activation == Activation::none;
  for (const Rows* part : {&epilogue.scale, &epilogue.bias, &epilogue.factor, &epilogue.residual}) {
    in_double |= part->data && part->dtype == DType::f64;
    is_empty &= !part->data;
  }
  if (in_double) return finish<DoubleRow>(product, sums, rows, features);
  if (!is_empty) return finish<MixedRow>(product, sums, rows, features);
  with_float(product.out.dtype, [&]<class T>(T) {
    if constexpr (!std::is_same_v<T, double>) {
      only_round(typed<T>(product.out).from(rows.begin, features.begin), typed<float>(sums),
                 rows.size(), features.size());
    }
  });
}

}  // namespace pypto_ops::cpu
