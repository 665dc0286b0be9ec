#include "cpu/norms/rope.h"

#include "cpu/shared/row_access.h"

namespace pypto_ops::cpu {
namespace {

template <class Row, class Real = typename Row::Real>
PYPTO_INLINE void rotate_halves(Rotation rotation, Row x, Row cos, Row sin, Row out) {
  const int64_t half = rotation.channels / 2, low = rotation.offset, high = low + half;
  // The two halves of a table need not be equal, so the transpose swaps sin's.
  const int64_t sin_low = rotation.transposed ? half : 0, sin_high = half - sin_low;
  const Real sign = rotation.transposed ? -1 : 1;
  for_each_vec<Real>(
      half, PYPTO_VEC_BODY(i, count) {
        const auto a = x.get(low + i, count), b = x.get(high + i, count);
        out.set(low + i, count, a * cos.get(i, count) - b * (sign * sin.get(sin_low + i, count)));
        out.set(high + i, count,
                b * cos.get(half + i, count) + a * (sign * sin.get(sin_high + i, count)));
      });
}

template <class Row, class Real = typename Row::Real>
PYPTO_INLINE void rotate_pairs(Rotation rotation, Row x, Row cos, Row sin, Row out) {
  using V = Vec<Real>;
  const auto swapped = [](V v) { return shuffle(v, v, [](int i) { return i ^ 1; }); };
  const V signs =
      shuffle(splat<Real>(-1), splat<Real>(1), [](int i) { return i % 2 * int(kLanes<Real>); });
  for_each_vec<Real>(
      rotation.channels, PYPTO_VEC_BODY(i, count) {
        const V v = x.get(rotation.offset + i, count), s = signs * sin.get(i, count);
        out.set(rotation.offset + i, count,
                v * cos.get(i, count) + swapped(v) * (rotation.transposed ? swapped(s) : s));
      });
}

template <class Row>
PYPTO_INLINE void copy(Row x, Row out, int64_t begin, int64_t end) {
  if constexpr (requires { typename Row::Stored; }) {
    if (begin < end) std::memcpy(out.data + begin, x.data + begin, (end - begin) * sizeof *x.data);
  } else {
    for_each_vec<typename Row::Real>(
        end - begin,
        PYPTO_VEC_BODY(i, count) { out.set(begin + i, count, x.get(begin + i, count)); });
  }
}

template <class Row>
void rotate(const Rotation rotation, Extent extent, Rows xs, Rows coses, Rows sines, Rows outs) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    const Row x(xs, row), cos(coses, row), sin(sines, row), out(outs, row);
    copy(x, out, 0, rotation.offset);
    if (rotation.interleaved) {
      rotate_pairs(rotation, x, cos, sin, out);
    } else {
      rotate_halves(rotation, x, cos, sin, out);
    }
    copy(x, out, rotation.offset + rotation.channels, extent.width);
  }
}

}  // namespace

template <>
void rope<kIsa>(const Rotation& rotation, Extent extent, Rows x, Rows cos, Rows sin, Rows out) {
  with_row_type({x, cos, sin, out}, false,
                [&]<class Row>() { rotate<Row>(rotation, extent, x, cos, sin, out); });
}

}  // namespace pypto_ops::cpu
