// Loads and stores on `Rows`, so that a loop is written once for every mix of dtypes. Operands of
// one dtype get code of their own; a mix picks the conversion at each register, and copies nothing.
#pragma once

#include <initializer_list>

#include "cpu/shared/rows.h"
#include "cpu/shared/vec.h"

namespace pypto_ops::cpu {
namespace {

template <class T>
struct UniformRow {
  using Stored = T;
  using Real = Acc<T>;

  PYPTO_INLINE UniformRow(Rows rows, int64_t row)
      : data(reinterpret_cast<T*>(rows.data + row * rows.stride)) {}
  PYPTO_INLINE Vec<T> get(int64_t i, int64_t count) const { return load(data + i, count); }
  PYPTO_INLINE void set(int64_t i, int64_t count, Vec<T> v) const { store(data + i, v, count); }
  PYPTO_INLINE Vec<T> rounded(Vec<T> v) const { return round_to<T>(v); }

  T* data;
};

// Each is fp32, bf16 or fp16.
struct MixedRow {
  using Real = float;

  PYPTO_INLINE MixedRow(Rows rows, int64_t row)
      : data(rows.data + row * rows.stride), dtype(rows.dtype) {}
  PYPTO_INLINE F32 get(int64_t i, int64_t count) const {
    if (dtype == DType::f32) return load(static_cast<float*>(data) + i, count);
    if (dtype == DType::bf16) return load(static_cast<BF16*>(data) + i, count);
    return load(static_cast<F16*>(data) + i, count);
  }
  PYPTO_INLINE void set(int64_t i, int64_t count, F32 v) const {
    if (dtype == DType::f32) return store(static_cast<float*>(data) + i, v, count);
    if (dtype == DType::bf16) return store(static_cast<BF16*>(data) + i, v, count);
    store(static_cast<F16*>(data) + i, v, count);
  }
  PYPTO_INLINE F32 rounded(F32 v) const {
    if (dtype == DType::f32) return v;
    return dtype == DType::bf16 ? round_to<BF16>(v) : round_to<F16>(v);
  }

  void* data;
  DType dtype;
};

// For when any operand is fp64. That is for checking gradients, so the code is small, not fast.
struct DoubleRow {
  using Real = double;

  DoubleRow(Rows rows, int64_t row) : row(rows, row) {}
  [[gnu::noinline]] F64 get(int64_t i, int64_t count) const {
    if (row.dtype == DType::f64) return load(static_cast<double*>(row.data) + i, count);
    return converted<F64>(row.get(i, count));
  }
  [[gnu::noinline]] void set(int64_t i, int64_t count, F64 v) const {
    if (row.dtype == DType::f64) return store(static_cast<double*>(row.data) + i, v, count);
    row.set(i, count, converted<F32>(v));
  }
  [[gnu::noinline]] F64 rounded(F64 v) const {
    return row.dtype == DType::f64 ? v : converted<F64>(row.rounded(converted<F32>(v)));
  }

  template <class To, class From>
  static To converted(From from) {
    To to{};
    for (int lane = 0; lane < kLanes<double>; ++lane) to[lane] = from[lane];
    return to;
  }

  MixedRow row;
};

// Calls body.operator()<Row>() with the fastest of the above that serves all the operands.
template <class Body>
PYPTO_INLINE void with_row_type(std::initializer_list<Rows> operands, bool in_double, Body&& body) {
  const DType first = operands.begin()->dtype;
  bool uniform = true;
  for (const Rows& rows : operands) {
    if (!rows.data) continue;
    uniform &= rows.dtype == first;
    in_double |= rows.dtype == DType::f64;
  }
  if (in_double) return body.template operator()<DoubleRow>();
  if (!uniform) return body.template operator()<MixedRow>();
  if (first == DType::bf16) return body.template operator()<UniformRow<BF16>>();
  if (first == DType::f16) return body.template operator()<UniformRow<F16>>();
  body.template operator()<UniformRow<float>>();
}

// The body of a `for_each_vec`. It is inlined twice, so that whole registers test no count.
#define PYPTO_VEC_BODY(i, count) [&](int64_t i, int64_t count) __attribute__((always_inline))

}  // namespace
}  // namespace pypto_ops::cpu
