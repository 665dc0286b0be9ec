#include "cpu/moe_experts.h"

#include "cpu/row_access.h"
#include "cpu/view.h"

namespace pypto_ops::cpu {

template <>
void moe_add_up<kIsa>(int64_t size, Rows pairs, const int64_t* places, const double* weights,
                      int64_t top_k, Rows out) {
  with_float(out.dtype, [&]<class T>(T) {
    const View<T> terms = typed<T>(pairs);
    T* const sums = typed<T>(out).data;
    for_each_vec<T>(
        size, PYPTO_VEC_BODY(i, count) {
          Vec<T> sum{};
          for (int64_t slot = 0; slot < top_k; ++slot) {
            sum += load(terms[places[slot]] + i, count) * Acc<T>(weights ? weights[slot] : 1);
          }
          store(sums + i, sum, count);
        });
  });
}

template <>
double moe_weigh<kIsa>(int64_t size, double weight, Rows hidden, Rows grad_hidden) {
  double dot = 0;
  with_float(hidden.dtype, [&]<class T>(T) {
    T *const values = typed<T>(hidden).data, *const grads = typed<T>(grad_hidden).data;
    Vec<T> sums{};
    for_each_vec<T>(
        size, PYPTO_VEC_BODY(i, count) {
          const Vec<T> value = load(values + i, count), grad = load(grads + i, count);
          sums += value * grad;
          store(values + i, value * Acc<T>(weight), count);
          store(grads + i, grad * Acc<T>(weight), count);
        });
    dot = reduce_sum(sums);
  });
  return dot;
}

}  // namespace pypto_ops::cpu
