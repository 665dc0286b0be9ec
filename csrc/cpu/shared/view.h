#pragma once

#include "cpu/shared/rows.h"

namespace pypto_ops::cpu {

// `Rows` whose type is known, `pitch` elements apart.
template <class T>
struct View {
  T* data;
  int64_t pitch;

  T* operator[](int64_t row) const { return data + row * pitch; }
  View from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, pitch}; }
  View<const T> read_only() const { return {data, pitch}; }
};

// The rows of a View whose indices are in `picks`, or all of them if that is null.
template <class T>
struct Picked {
  View<T> all;
  const int32_t* picks;

  T* operator[](int64_t row) const { return all[picks ? picks[row] : row]; }
  Picked from(int64_t row, int64_t column = 0) const {
    return {all.from(picks ? 0 : row, column), picks ? picks + row : nullptr};
  }
};

template <class T>
View<T> typed(Rows rows) {
  return {reinterpret_cast<T*>(rows.data), rows.stride / int64_t{sizeof(T)}};
}

}  // namespace pypto_ops::cpu
