#include "cpu/products/routines.h"
#include "cpu/products/tiles.h"
#include "cpu/shared/row_access.h"

namespace pypto_ops::cpu {
namespace {

// `more` has a further term for each sum, or no data.
template <class Row>
void finish(const Product& product, Rows sums, Range rows, Range features,
            View<typename Row::Real> more = {}) {
  using Real = typename Row::Real;
  const Epilogue epilogue = product.epilogue;
  const Real scale = epilogue.scale;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Row sum(sums, row - rows.begin), out(product.out, row), bias(epilogue.bias, 0),
        residual(epilogue.residual, row);
    for_each_vec<Real>(
        features.size(), PYPTO_VEC_BODY(i, count) {
          const int64_t feature = features.begin + i;
          Vec<Real> v = sum.get(i, count) * scale;
          if (epilogue.bias.data) v += bias.get(feature, count);
          if (epilogue.residual.data) v += residual.get(feature, count);
          if (more.data) v += load(more[row - rows.begin] + i);
          out.set(feature, count, v);
        });
  }
}

template <class Row>
void finish_with_low_rank(const Product& product, Rows sums, Range rows, Range features) {
  using Real = typename Row::Real;
  constexpr int64_t kRows = 4 * kTileRows;
  const auto& [left, right, dropped, rank] = product.epilogue.low_rank;
  const Scratch<Real> term(std::min(kRows, rows.size()), features.size());
  for (int64_t first = rows.begin; first < rows.end; first += kRows) {
    const Range part{first, std::min(rows.end, first + kRows)};
    multiply_words<Real>(term, Write::assign, transposed(typed<Real>(left).from(0, first)),
                         typed<const Real>(right).from(0, features.begin), part.size(), rank,
                         features.size());
    for (int64_t row = 0; dropped.data && row < part.size(); ++row) {
      const uint8_t* const is_dropped = typed<const uint8_t>(dropped)[first + row] + features.begin;
      Real* const values = term[row];
#pragma omp simd
      for (int64_t i = 0; i < features.size(); ++i) values[i] = is_dropped[i] ? 0 : values[i];
    }
    finish<Row>(product, {sums.data + (first - rows.begin) * sums.stride, sums.stride, sums.dtype},
                part, features, term);
  }
}

}  // namespace

template <>
void finish_product<kIsa>(const Product& product, Rows sums, Range rows, Range features) {
  const Epilogue& epilogue = product.epilogue;
  bool in_double = sums.dtype == DType::f64 || product.out.dtype == DType::f64;
  for (const Rows* part : {&epilogue.bias, &epilogue.residual}) {
    in_double |= part->data && part->dtype == DType::f64;
  }
  if (epilogue.low_rank.rank) {
    return (in_double ? finish_with_low_rank<DoubleRow>
                      : finish_with_low_rank<MixedRow>)(product, sums, rows, features);
  }
  in_double ? finish<DoubleRow>(product, sums, rows, features)
            : finish<MixedRow>(product, sums, rows, features);
}

}  // namespace pypto_ops::cpu
