#include "cpu/experts/moe_experts.h"

#include "cpu/shared/row_access.h"
#include "cpu/shared/view.h"

namespace pypto_ops::cpu {

template <>
void moe_sum<kIsa>(int64_t size, Rows pairs, const int64_t* places, const double* weights,
                   int64_t terms_count, Rows out) {
  with_float(out.dtype, [&]<class T>(T) {
    const View<T> terms = typed<T>(pairs);
    T* const sums = typed<T>(out).data;
    for_each_vec<T>(
        size, PYPTO_VEC_BODY(i, count) {
          Vec<T> sum{};
          for (int64_t slot = 0; slot < terms_count; ++slot) {
            if (places[slot] < 0) continue;
            sum += load(terms[places[slot]] + i, count) * Acc<T>(weights ? weights[slot] : 1);
          }
          store(sums + i, sum, count);
        });
  });
}

template <>
double moe_dot<kIsa>(int64_t size, Rows a, Rows b) {
  double dot = 0;
  with_float(a.dtype, [&]<class T>(T) {
    const T *const first = typed<T>(a).data, *const second = typed<T>(b).data;
    Vec<T> sums{};
    for_each_vec<T>(
        size,
        PYPTO_VEC_BODY(i, count) { sums += load(first + i, count) * load(second + i, count); });
    dot = reduce_sum(sums);
  });
  return dot;
}

template <>
void moe_scale<kIsa>(int64_t size, double weight, Rows row) {
  with_float(row.dtype, [&]<class T>(T) {
    T* const values = typed<T>(row).data;
    for_each_vec<T>(
        size, PYPTO_VEC_BODY(i, count) {
          store(values + i, load(values + i, count) * Acc<T>(weight), count);
        });
  });
}

template <>
void moe_deinterleave<kIsa>(int64_t size, Rows both, Rows halves, bool back) {
  with_float(both.dtype, [&]<class T>(T) {
    using Element = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
    Element* __restrict const zipped = typed<Element>(both).data;
    Element* __restrict const apart = typed<Element>(halves).data;
    if (back) {
      for (int64_t i = 0; i < size; ++i)
        zipped[2 * i] = apart[i], zipped[2 * i + 1] = apart[size + i];
    } else {
      for (int64_t i = 0; i < size; ++i)
        apart[i] = zipped[2 * i], apart[size + i] = zipped[2 * i + 1];
    }
  });
}

}  // namespace pypto_ops::cpu
