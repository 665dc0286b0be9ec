#include "cpu/norms/rms_norm.h"

#include "cpu/shared/row_access.h"

namespace pypto_ops::cpu {
namespace {

// Long rows are summed in pieces, which keeps the rounding error near that of a pairwise sum.
constexpr int64_t kPiece = 4096;

// A register full of bf16 widens into its even and its odd elements, and narrows from them, in
// fewer instructions than two halves in their order do, since no value leaves its lane.
struct EvenOdd {
  F32 even, odd;
};
constexpr int64_t kPair = 2 * kLanes<float>;

template <class Row>
constexpr bool kReadsPairs = std::is_same_v<Row, UniformRow<BF16>>;

PYPTO_INLINE EvenOdd load_pair(const BF16* from) {
  U32 raw;
  std::memcpy(&raw, from, sizeof raw);
  return {F32(raw << 16), F32(raw & 0xffff0000)};
}

PYPTO_INLINE EvenOdd load_pair(const float* from) {
  const F32 a = load(from), b = load(from + kLanes<float>);
  return {shuffle(a, b, [](int i) { return 2 * i; }),
          shuffle(a, b, [](int i) { return 2 * i + 1; })};
}

PYPTO_INLINE void store_pair(BF16* to, EvenOdd v) {
  const U32 raw = round_bf16(v.even) >> 16 | (round_bf16(v.odd) & 0xffff0000);
  std::memcpy(to, &raw, sizeof raw);
}

// row.rounded(unit), for a value made from the row's own. Where those are bf16, a NaN has no low
// bits that could carry into its sign, so it needs no test.
template <class Row, class V>
PYPTO_INLINE V rounded_unit(Row row, V unit) {
  if constexpr (kReadsPairs<Row>) {
    return F32((U32(unit) + 0x7fff + (U32(unit) >> 16 & 1)) & 0xffff0000);
  } else {
    return row.rounded(unit);
  }
}

template <class Row, class Real = typename Row::Real>
PYPTO_INLINE Real sum_of_squares(Row x, int64_t width) {
  constexpr int64_t kStep = kLanes<Real>;
  Vec<Real> total{};
  for (int64_t start = 0; start < width; start += kPiece) {
    const int64_t end = std::min(start + kPiece, width);
    Vec<Real> sums[4] = {};
    int64_t i = start;
    for (; i + 4 * kStep <= end; i += 4 * kStep) {
      if constexpr (kReadsPairs<Row>) {
        for (int chain = 0; chain < 4; chain += 2) {
          const auto [even, odd] = load_pair(x.data + i + chain * kStep);
          sums[chain] += even * even;
          sums[chain + 1] += odd * odd;
        }
      } else {
        for (int chain = 0; chain < 4; ++chain) {
          const auto v = x.get(i + chain * kStep, kStep);
          sums[chain] += v * v;
        }
      }
    }
    for (; i < end; i += kStep) {
      const auto v = x.get(i, std::min(kStep, end - i));
      sums[0] += v * v;
    }
    total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  return reduce_sum(total);
}

// Calls body(row, 1 / rms). Short rows go in groups that stay in the cache, and share one vector
// square root and division, whose latency would dominate a single row.
template <class Row, class Body, class Real = typename Row::Real>
PYPTO_INLINE void for_each_normed_row(Extent extent, Rows x, Real eps, Body&& body) {
  constexpr int64_t kMost = kLanes<Real>;
  const int64_t group = std::clamp<int64_t>(kPiece / std::max<int64_t>(extent.width, 1), 1, kMost);
  for (int64_t first = 0; first < extent.rows; first += group) {
    const int64_t count = std::min(group, extent.rows - first);
    Real inverses[kMost];
    std::fill_n(inverses, kMost, 1);
    for (int64_t i = 0; i < count; ++i) {
      inverses[i] = sum_of_squares(Row(x, first + i), extent.width);
    }
    for (Real& each : inverses) each = 1 / std::sqrt(each / extent.width + eps);
    for (int64_t i = 0; i < count; ++i) body(first + i, inverses[i]);
  }
}

template <class Row, bool Gated, class Real = typename Row::Real>
void forward(const Norm norm, Extent extent, Rows xs, Rows gates, Rows outs) {
  const Real* const scale = reinterpret_cast<const Real*>(norm.scale.data);
  for_each_normed_row<Row>(extent, xs, Real(norm.eps), [&](int64_t row, Real inverse) {
    const Row x(xs, row), gate(gates, row), out(outs, row);
    using V = Vec<Real>;
    const auto result = [&](V v, V weight, V z) __attribute__((always_inline)) {
      v *= inverse;
      v = (norm.round_unit ? rounded_unit(x, v) : v) * weight;
      if constexpr (Gated) {
        v = (norm.round_scaled ? x.rounded(v) : v) * (norm.sigmoid_gate ? sigmoid(z) : silu(z));
      }
      return v;
    };
    int64_t done = 0;
    if constexpr (kReadsPairs<Row>) {
      for (; done + kPair <= extent.width; done += kPair) {
        const EvenOdd v = load_pair(x.data + done), weight = load_pair(scale + done);
        const EvenOdd z = Gated ? load_pair(gate.data + done) : EvenOdd{};
        store_pair(out.data + done,
                   {result(v.even, weight.even, z.even), result(v.odd, weight.odd, z.odd)});
      }
    }
    for_each_vec<Real>(
        extent.width - done, PYPTO_VEC_BODY(offset, count) {
          const int64_t i = done + offset;
          const V z = Gated ? gate.get(i, count) : V{};
          out.set(i, count, result(x.get(i, count), load(scale + i, count), z));
        });
  });
}

template <class Row, bool Gated, class Real = typename Row::Real>
void backward(const Norm norm, Extent extent, const NormGradients rows) {
  const Real* const scale = reinterpret_cast<const Real*>(norm.scale.data);
  Real* const grad_scale = static_cast<Real*>(rows.grad_scale);
  Real* const grad_unit = static_cast<Real*>(rows.scratch);
  for_each_normed_row<Row>(extent, rows.x, Real(norm.eps), [&](int64_t row, Real inverse) {
    const Row x(rows.x, row), grad(rows.grad, row), gate(rows.gate, row);
    const Row grad_x(rows.grad_x, row), grad_gate(rows.grad_gate, row), addend(rows.addend, row);
    Vec<Real> dot{};
    for_each_vec<Real>(
        extent.width, PYPTO_VEC_BODY(i, count) {
          // With no eps, a row of zeros is NaN throughout, so its unused lanes can do no harm.
          const auto unit = x.get(i, count) * inverse, weight = load(scale + i, count);
          const auto weighted = norm.round_unit ? x.rounded(unit) : unit;
          auto g = grad.get(i, count);
          if constexpr (Gated) {
            const auto z = gate.get(i, count), share = sigmoid(z), scaled = weighted * weight;
            const auto slope = share * (norm.sigmoid_gate ? 1 - share : 1 + z * (1 - share));
            grad_gate.set(i, count, g * (norm.round_scaled ? x.rounded(scaled) : scaled) * slope);
            g *= norm.sigmoid_gate ? share : z * share;
          }
          store(grad_scale + i, load(grad_scale + i, count) + g * weighted, count);
          g *= weight;
          store(grad_unit + i, g, count);
          dot += g * unit;
        });
    const Real along = reduce_sum(dot) / extent.width;
    for_each_vec<Real>(
        extent.width, PYPTO_VEC_BODY(i, count) {
          auto v = (load(grad_unit + i, count) - x.get(i, count) * inverse * along) * inverse;
          if (!Gated && rows.addend.data) v += addend.get(i, count);
          grad_x.set(i, count, v);
        });
  });
}

}  // namespace

template <>
void rms_norm<kIsa>(const Norm& norm, Extent extent, Rows x, Rows gate, Rows out) {
  with_row_type({x, gate, out}, norm.scale.dtype == DType::f64, [&]<class Row>() {
    (gate.data ? forward<Row, true> : forward<Row, false>)(norm, extent, x, gate, out);
  });
}

template <>
void rms_norm_backward<kIsa>(const Norm& norm, Extent extent, const NormGradients& rows) {
  const auto operands = {rows.x, rows.grad, rows.gate, rows.addend};
  with_row_type(operands, norm.scale.dtype == DType::f64, [&]<class Row>() {
    (rows.gate.data ? backward<Row, true> : backward<Row, false>)(norm, extent, rows);
  });
}

template <>
void widen_row<kIsa>(int64_t width, Rows weights, double shift, Rows scale) {
  with_row_type({weights}, scale.dtype == DType::f64, [=]<class Row>() {
    using Real = typename Row::Real;
    const Row weight(weights, 0);
    for_each_vec<Real>(
        width, PYPTO_VEC_BODY(i, count) {
          const auto v = weight.get(i, count);
          store(reinterpret_cast<Real*>(scale.data) + i, shift == 0 ? v : v + Real(shift), count);
        });
  });
}

template <>
void add_rows<kIsa>(Extent extent, Rows as, Rows bs, Rows sums) {
  with_row_type({as, bs}, false, [=]<class Row>() {
    for (int64_t row = 0; row < extent.rows; ++row) {
      const Row a(as, row), b(bs, row), sum(sums, row);
      for_each_vec<typename Row::Real>(
          extent.width,
          PYPTO_VEC_BODY(i, count) { sum.set(i, count, a.get(i, count) + b.get(i, count)); });
    }
  });
}

}  // namespace pypto_ops::cpu
