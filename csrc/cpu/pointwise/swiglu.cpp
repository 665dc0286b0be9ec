#include "cpu/pointwise/swiglu.h"

#include "cpu/pointwise/gelu.h"
#include "cpu/shared/row_access.h"
#include "cpu/shared/strip.h"

namespace pypto_ops::cpu {
namespace {

// The order of min's and max's arguments keeps NaN.
template <Register V>
PYPTO_INLINE V clamp(V v, V limit) {
  return max(-limit, min(limit, v));
}

template <class Row, class Result>
PYPTO_INLINE void combine(int64_t size, Row gate, Row up, Row out, Result result) {
  using Real = typename Row::Real;
  int64_t done = 0;
  if constexpr (requires { typename Row::Stored; }) {
    // Two registers at once overlap their long chains, and share bf16's rounding.
    for (; done + 2 * kLanes<Real> <= size; done += 2 * kLanes<Real>) {
      Strip<2, typename Row::Stored> g, u;
      g.read(gate.data + done, kLanes<Real>);
      u.read(up.data + done, kLanes<Real>);
      g = {{result(g.part[0], u.part[0]), result(g.part[1], u.part[1])}};
      g.write(out.data + done, kLanes<Real>);
    }
  }
  for_each_vec<Real>(
      size - done, PYPTO_VEC_BODY(i, count) {
        out.set(done + i, count, result(gate.get(done + i, count), up.get(done + i, count)));
      });
}

template <class Row>
void forward(int64_t size, double limit, Row gate, Row up, Row out) {
  using V = Vec<typename Row::Real>;
  const bool clamps = std::isfinite(limit);
  const V bound = splat<typename Row::Real>(limit);
  combine(size, gate, up, out, [&](V g, V u) __attribute__((always_inline)) {
    return clamps ? silu(min(bound, g)) * clamp(u, bound) : silu(g) * u;
  });
}

template <class Row>
void gelu_forward(int64_t size, bool tanh, Row gate, Row up, Row out) {
  using V = Vec<typename Row::Real>;
  combine(size, gate, up, out, [&](V g, V u) __attribute__((always_inline)) {
    return g * (tanh ? tanh_gelu_cdf(g) : gelu_cdf(g)).value * u;
  });
}

template <class Row>
void gelu_backward(int64_t size, bool tanh, Row grad, Row gate, Row up, Row grad_gate,
                   Row grad_up) {
  for_each_vec<typename Row::Real>(
      size, PYPTO_VEC_BODY(i, count) {
        const auto g = gate.get(i, count), incoming = grad.get(i, count);
        const auto share = tanh ? tanh_gelu_cdf(g) : gelu_cdf(g);
        grad_gate.set(i, count, (share.value + g * share.slope) * up.get(i, count) * incoming);
        grad_up.set(i, count, g * share.value * incoming);
      });
}

// Of gate * sigmoid(alpha * gate) * (up + shift).
template <class Row>
void backward(int64_t size, double limit, typename Row::Real alpha, typename Row::Real shift,
              Row grad, Row gate, Row up, Row grad_gate, Row grad_up) {
  using Real = typename Row::Real;
  using V = Vec<Real>;
  const bool clamps = std::isfinite(limit);
  const V bound = splat<Real>(limit);
  for_each_vec<Real>(
      size, PYPTO_VEC_BODY(i, count) {
        const V raw_g = gate.get(i, count), raw_u = up.get(i, count);
        const V g = clamps ? min(bound, raw_g) : raw_g, u = clamps ? clamp(raw_u, bound) : raw_u;
        const V share = sigmoid(alpha * g), shared = grad.get(i, count) * share;
        const V for_gate = shared * (u + shift) * (1 + alpha * g * (1 - share)),
                for_up = shared * g;
        grad_gate.set(i, count, clamps ? (g == raw_g ? for_gate : V{}) : for_gate);
        grad_up.set(i, count, clamps ? (u == raw_u ? for_up : V{}) : for_up);
      });
}

}  // namespace

template <>
void swiglu<kIsa>(int64_t size, double limit, Rows gate, Rows up, Rows out) {
  with_row_type({gate, up}, false,
                [&]<class Row>() { forward<Row>(size, limit, {gate, 0}, {up, 0}, {out, 0}); });
}

template <>
void swiglu_backward<kIsa>(int64_t size, double limit, Rows grad, Rows gate, Rows up,
                           Rows grad_gate, Rows grad_up) {
  with_row_type({gate, up}, false, [&]<class Row>() {
    backward<Row>(size, limit, 1, 0, {grad, 0}, {gate, 0}, {up, 0}, {grad_gate, 0}, {grad_up, 0});
  });
}

template <>
void swiglu_oai<kIsa>(int64_t size, double limit, double alpha, Rows gate, Rows up, Rows out) {
  with_row_type({gate, up}, false, [&]<class Row>() {
    using Real = typename Row::Real;
    using V = Vec<Real>;
    const V bound = splat<Real>(limit), slope = splat<Real>(alpha);
    combine<Row>(size, {gate, 0}, {up, 0}, {out, 0}, [&](V g, V u) __attribute__((always_inline)) {
      g = min(bound, g);
      return g * sigmoid(slope * g) * (clamp(u, bound) + 1);
    });
  });
}

template <>
void swiglu_oai_backward<kIsa>(int64_t size, double limit, double alpha, Rows grad, Rows gate,
                               Rows up, Rows grad_gate, Rows grad_up) {
  with_row_type({gate, up}, false, [&]<class Row>() {
    backward<Row>(size, limit, alpha, 1, {grad, 0}, {gate, 0}, {up, 0}, {grad_gate, 0},
                  {grad_up, 0});
  });
}

template <>
void geglu<kIsa>(int64_t size, bool tanh, Rows gate, Rows up, Rows out) {
  with_row_type({gate, up}, false,
                [&]<class Row>() { gelu_forward<Row>(size, tanh, {gate, 0}, {up, 0}, {out, 0}); });
}

template <>
void geglu_backward<kIsa>(int64_t size, bool tanh, Rows grad, Rows gate, Rows up, Rows grad_gate,
                          Rows grad_up) {
  with_row_type({gate, up}, false, [&]<class Row>() {
    gelu_backward<Row>(size, tanh, {grad, 0}, {gate, 0}, {up, 0}, {grad_gate, 0}, {grad_up, 0});
  });
}

template <>
void sigmoid_gate<kIsa>(int64_t size, Rows gates, Rows x, Rows out) {
  with_row_type({gates, x}, false, [&]<class Row>() {
    using V = Vec<typename Row::Real>;
    const Row gate(gates, 0);
    combine<Row>(size, gate, {x, 0}, {out, 0}, [&](V g, V v) __attribute__((always_inline)) {
      return gate.rounded(sigmoid(g)) * v;
    });
  });
}

}  // namespace pypto_ops::cpu
