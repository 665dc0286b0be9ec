#include "cpu/pointwise/axpy.h"

#include "cpu/shared/vec.h"

namespace pypto_ops::cpu {
namespace {

template <class Body>
void with_unsigned(int64_t element_size, Body&& body) {
  if (element_size == 1) return body(uint8_t{});
  if (element_size == 2) return body(uint16_t{});
  if (element_size == 4) return body(uint32_t{});
  body(uint64_t{});
}

}  // namespace

template <>
void axpy_float<kIsa>(void* out, const void* y, const void* x, int64_t size, double alpha,
                      DType dtype) {
  with_float(dtype, [=]<class T>(T) {
    const Acc<T> scale = alpha;
    for_each_vec<T>(size, [=](int64_t i, int64_t count) {
      const auto sum = load(static_cast<const T*>(y) + i, count) +
                       scale * load(static_cast<const T*>(x) + i, count);
      store(static_cast<T*>(out) + i, sum, count);
    });
  });
}

template <>
void axpy_integer<kIsa>(void* out, const void* y, const void* x, int64_t size, uint64_t alpha,
                        int64_t element_size) {
  with_unsigned(element_size, [&]<class T>(T) {
    T* const sums = static_cast<T*>(out);
    const T *const ys = static_cast<const T*>(y), *const xs = static_cast<const T*>(x);
    const std::common_type_t<T, unsigned> scale = T(alpha);
    const int64_t count = size;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) sums[i] = ys[i] + scale * xs[i];
  });
}

template <>
void keep_masked<kIsa>(void* data, const uint8_t* mask, int64_t size, int64_t element_size) {
  with_unsigned(element_size, [&]<class T>(T) {
    T* const values = static_cast<T*>(data);
    const uint8_t* const keep = mask;
    const int64_t count = size;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) values[i] &= keep[i] ? T(-1) : T(0);
  });
}

}  // namespace pypto_ops::cpu
