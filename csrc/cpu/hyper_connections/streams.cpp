#include "cpu/hyper_connections/streams.h"

#include "cpu/shared/row_access.h"
#include "cpu/shared/scratch.h"
#include "cpu/shared/strip.h"

namespace pypto_ops::cpu {
namespace {

// Loads and stores two registers at one column of rows that have one dtype.
template <class Row>
struct TwoRegisters {
  static constexpr int kWidth = 2;
  using Values = Strip<kWidth, typename Row::Stored>;

  PYPTO_INLINE Values get(Row row, int64_t offset) const {
    Values values;
    values.read(row.data + offset + first, kLanes<typename Row::Real>);
    return values;
  }
  PYPTO_INLINE void set(Row row, int64_t offset, Values values) const {
    values.write(row.data + offset + first, kLanes<typename Row::Real>);
  }
  PYPTO_INLINE void fetch(Row row, int64_t offset) const {
    prefetch(row.data + offset + first, kWidth * kLanes<typename Row::Real> * sizeof *row.data);
  }

  int64_t first;
};

// The same for at most one register, and any dtypes.
template <class Row>
struct OneRegister {
  static constexpr int kWidth = 1;
  using Values = Strip<kWidth, typename Row::Real>;

  PYPTO_INLINE Values get(Row row, int64_t offset) const {
    return {{row.get(offset + first, count)}};
  }
  PYPTO_INLINE void set(Row row, int64_t offset, Values values) const {
    row.set(offset + first, count, values.part[0]);
  }
  PYPTO_INLINE void fetch(Row, int64_t) const {}

  int64_t first, count;
};

template <class Row, class Body>
PYPTO_INLINE void for_each_place(int64_t size, Body&& body) {
  using Real = typename Row::Real;
  int64_t done = 0;
  if constexpr (requires { typename Row::Stored; }) {
    for (; done + 2 * kLanes<Real> <= size; done += 2 * kLanes<Real>) body(TwoRegisters<Row>{done});
  }
  for_each_vec<Real>(
      size - done, PYPTO_VEC_BODY(i, count) { body(OneRegister<Row>{done + i, count}); });
}

template <class Row>
void mix(const StreamExtent extent, Row streams, Row logits, Row out) {
  const auto share = typename Row::Real(1) / extent.count;
  for_each_place<Row>(extent.hidden, [&]<class Place>(Place at) __attribute__((always_inline)) {
    typename Place::Values sum{};
    for (int64_t i = 0; i < extent.count; ++i) {
      // The hardware prefetcher does not follow so many short runs to the next token.
      for (const Row row : {streams, logits}) at.fetch(row, (extent.count + i) * extent.hidden);
      const auto value = at.get(streams, i * extent.hidden);
      const auto logit = at.get(logits, i * extent.hidden);
      for (int v = 0; v < Place::kWidth; ++v) {
        sum.part[v] += sigmoid(logit.part[v]) * value.part[v];
      }
    }
    for (int v = 0; v < Place::kWidth; ++v) sum.part[v] *= share;
    at.set(out, 0, sum);
  });
}

template <class Row>
void inject(const StreamExtent extent, Row x, Row streams, Row weights, Row out) {
  for (int64_t i = 0; i < extent.count; ++i) {
    const auto weight = weights.get(i, 1)[0];
    for_each_place<Row>(extent.hidden, [&]<class Place>(Place at) __attribute__((always_inline)) {
      auto sum = at.get(streams, i * extent.hidden);
      const auto added = at.get(x, 0);
      for (int v = 0; v < Place::kWidth; ++v) sum.part[v] += weight * added.part[v];
      at.set(out, i * extent.hidden, sum);
    });
  }
}

template <class Row>
void mix_backward(const StreamExtent extent, Row grad, Row streams, Row logits, Row grad_streams,
                  Row grad_logits) {
  const auto share = typename Row::Real(1) / extent.count;
  for (int64_t first = 0; first < extent.count * extent.hidden; first += extent.hidden) {
    for_each_vec<typename Row::Real>(
        extent.hidden, PYPTO_VEC_BODY(i, count) {
          const auto gate = sigmoid(logits.get(first + i, count));
          const auto passed = grad.get(i, count) * share * gate;
          grad_streams.set(first + i, count, passed);
          grad_logits.set(first + i, count, passed * streams.get(first + i, count) * (1 - gate));
        });
  }
}

template <class Row>
void inject_backward(const StreamExtent extent, Row grad, Row x, Row weights, Row grad_x,
                     Row grad_weights) {
  using Real = typename Row::Real;
  for (int64_t stream = 0; stream < extent.count; ++stream) {
    Vec<Real> dot{};
    for_each_vec<Real>(
        extent.hidden, PYPTO_VEC_BODY(i, count) {
          dot += grad.get(stream * extent.hidden + i, count) * x.get(i, count);
        });
    grad_weights.set(stream, 1, splat<Real>(reduce_sum(dot)));
  }
  for_each_vec<Real>(
      extent.hidden, PYPTO_VEC_BODY(i, count) {
        Vec<Real> sum{};
        for (int64_t stream = 0; stream < extent.count; ++stream) {
          sum += weights.get(stream, 1)[0] * grad.get(stream * extent.hidden + i, count);
        }
        grad_x.set(i, count, sum);
      });
}

}  // namespace

template <>
void mix_streams<kIsa>(StreamExtent extent, Rows streams, Rows logits, Rows out) {
  with_row_type({streams, logits}, false, [&]<class Row>() {
    for (int64_t r = 0; r < extent.rows; ++r) mix<Row>(extent, {streams, r}, {logits, r}, {out, r});
  });
}

template <>
void mix_streams_backward<kIsa>(StreamExtent extent, Rows grad, Rows streams, Rows logits,
                                Rows grad_streams, Rows grad_logits) {
  with_row_type({streams, logits}, false, [&]<class Row>() {
    for (int64_t r = 0; r < extent.rows; ++r) {
      mix_backward<Row>(extent, {grad, r}, {streams, r}, {logits, r}, {grad_streams, r},
                        {grad_logits, r});
    }
  });
}

template <>
void inject_streams<kIsa>(StreamExtent extent, Rows x, Rows streams, Rows weights, Rows out) {
  with_row_type({x, streams, weights}, false, [&]<class Row>() {
    for (int64_t r = 0; r < extent.rows; ++r) {
      inject<Row>(extent, {x, r}, {streams, r}, {weights, r}, {out, r});
    }
  });
}

template <>
void inject_streams_backward<kIsa>(StreamExtent extent, Rows grad, Rows x, Rows weights,
                                   Rows grad_x, Rows grad_weights) {
  with_row_type({grad, x, weights}, false, [&]<class Row>() {
    for (int64_t r = 0; r < extent.rows; ++r) {
      inject_backward<Row>(extent, {grad, r}, {x, r}, {weights, r}, {grad_x, r}, {grad_weights, r});
    }
  });
}

template <>
void activate_stream_gates<kIsa>(StreamExtent extent, int64_t rank, Rows lows, Rows all_weights) {
  with_row_type({lows}, false, [&]<class Row>() {
    using Real = typename Row::Real;
    const Real streams = extent.count;
    for (int64_t r = 0; r < extent.rows; ++r) {
      const Row low(lows, r), weights(all_weights, r);
      for_each_vec<Real>(
          rank, PYPTO_VEC_BODY(i, count) { low.set(i, count, silu(low.get(i, count) / streams)); });
      for_each_vec<Real>(
          all_weights.data ? extent.count : 0, PYPTO_VEC_BODY(i, count) {
            weights.set(i, count, 2 * sigmoid(weights.get(i, count) / streams));
          });
    }
  });
}

}  // namespace pypto_ops::cpu
