// Runs the recurrence token by token, on a strip of the state's columns that stays in the L1 cache.
// That takes four operations per state element and token. The chunked form saves less than one,
// and would make a token's result depend on where the sequence was split.
#include <cstring>

#include "cpu/linear_attention/gated_delta_rule_inputs.h"
#include "cpu/products/words.h"

namespace pypto_ops::cpu {
namespace {

// Registers across a strip.
constexpr int kWidth = kIsa == Isa::avx512 ? 2 : 4;
template <class A>
constexpr int64_t kStrip = kWidth * kLanes<A>;

// Tokens that are run on one strip before moving to the next.
constexpr int64_t kBlock = 64;

// Some of the columns of one value head.
struct Part {
  int64_t batch, head, column, columns;
};

template <class A>
class Recurrence {
 public:
  Recurrence(const DeltaInputs& in, const DeltaResults& results)
      : in_(in),
        results_(results),
        block_(std::min(kBlock, in.tokens)),
        q_(block_, in.key_size),
        k_(block_, in.key_size),
        values_(block_, round_up(in.value_size, kStrip<A>)),
        gates_(2, block_),
        strips_(in.tokens == 1 ? 1 : (in.value_size + kStrip<A> - 1) / kStrip<A>,
                in.tokens == 1 ? in.value_size : in.key_size * kStrip<A>) {}

  void run(const Part& part, const Span& span) {
    const int64_t offset =
        (span.state * in_.value_heads + part.head) * in_.key_size * in_.value_size + part.column;
    const A* initial = static_cast<const A*>(in_.initial_state);
    A* const last = static_cast<A*>(results_.state) + offset;
    if (span.begin == span.end) {
      return initial ? copy(last, initial + offset, part.columns) : clear(last, part.columns);
    }
    if (span.end - span.begin == 1) {
      read_block(part, span.begin, 1);
      if (!initial) clear(last, part.columns);
      step_once(last, initial ? initial + offset : last, part.columns);
      return write_block(part, span.begin, 1);
    }
    for_each_in_strips(part, [&](A* packed, int64_t at, int64_t count) {
      store(packed, initial ? load(initial + offset + at, count) : Vec<A>{});
    });
    for (int64_t token = span.begin; token < span.end; token += block_) {
      const int64_t count = std::min(block_, span.end - token);
      read_block(part, token, count);
      for (int64_t column = 0; column < part.columns; column += kStrip<A>) {
        step_strip(strips_[column / kStrip<A>], column, count);
      }
      write_block(part, token, count);
    }
    for_each_in_strips(
        part, [&](A* packed, int64_t at, int64_t count) { store(last + at, load(packed), count); });
  }

 private:
  A* decay() const { return gates_[0]; }
  A* beta() const { return gates_[1]; }

  void clear(A* state, int64_t columns) const {
    for (int64_t row = 0; row < in_.key_size; ++row) {
      std::fill_n(state + row * in_.value_size, columns, A{});
    }
  }

  void copy(A* to, const A* from, int64_t columns) const {
    for (int64_t row = 0; row < in_.key_size; ++row) {
      std::memmove(to + row * in_.value_size, from + row * in_.value_size, columns * sizeof(A));
    }
  }

  // Calls body(its place in the strips, its offset in the state, count) for each register.
  template <class Body>
  void for_each_in_strips(const Part& part, Body body) const {
    for (int64_t row = 0; row < in_.key_size; ++row) {
      for_each_vec<A>(part.columns, [&](int64_t column, int64_t count) {
        A* const strip = strips_[column / kStrip<A>];
        body(strip + row * kStrip<A> + column % kStrip<A>, row * in_.value_size + column, count);
      });
    }
  }

  void read_block(const Part& part, int64_t token, int64_t count) {
    const int64_t key_head = part.head / (in_.value_heads / in_.key_heads);
    const A scale = query_scale<A>(in_);
    for (int64_t t = 0; t < count; ++t) {
      read_query_or_key(q_[t], in_, in_.q, part.batch, token + t, key_head, scale);
      read_query_or_key(k_[t], in_, in_.k, part.batch, token + t, key_head, A{1});
      read_head(values_[t], in_, in_.v, part.batch, token + t, part.head, part.columns,
                part.column);
    }
    read_row(decay(), in_.g.along(1, part.batch, token, part.head), count);
    read_row(beta(), in_.beta.along(1, part.batch, token, part.head), count);
    for (int64_t t = 0; t < count; ++t) decay()[t] = std::exp(decay()[t]);
  }

  void write_block(const Part& part, int64_t token, int64_t count) const {
    for (int64_t t = 0; t < count; ++t) {
      write_row(results_.out.along(3, part.batch, token + t, part.head, part.column), values_[t],
                part.columns);
    }
  }

  // Replaces each token's values by its result. One pass over the strip updates it, reads it with
  // this token's query, and reads it with the next token's key.
  void step_strip(A* strip, int64_t column, int64_t count) const {
    const int64_t rows = in_.key_size;
    Vec<A> recalled[kWidth] = {};
    for (int64_t row = 0; row < rows; ++row) {
      for (int w = 0; w < kWidth; ++w) {
        recalled[w] += k_[0][row] * load(strip + row * kStrip<A> + w * kLanes<A>);
      }
    }
    for (int64_t t = 0; t < count; ++t) {
      const A *const q = q_[t], *const k = k_[t], *const next_k = k_[std::min(t + 1, count - 1)];
      A* const values = values_[t] + column;
      const A kept = decay()[t];
      Vec<A> update[kWidth], out[kWidth] = {};
      for (int w = 0; w < kWidth; ++w) {
        update[w] = beta()[t] * (load(values + w * kLanes<A>) - kept * recalled[w]);
        recalled[w] = Vec<A>{};
      }
#pragma GCC unroll 4
      for (int64_t row = 0; row < rows; ++row) {
        const A q_row = q[row], k_row = k[row], next_k_row = next_k[row];
        for (int w = 0; w < kWidth; ++w) {
          A* const at = strip + row * kStrip<A> + w * kLanes<A>;
          const Vec<A> state = kept * load(at) + k_row * update[w];
          store(at, state);
          out[w] += q_row * state;
          recalled[w] += next_k_row * state;
        }
      }
      for (int w = 0; w < kWidth; ++w) store(values + w * kLanes<A>, out[w]);
    }
  }

  // Decoding is bound by memory, so it reads whole rows in place and packs nothing.
  void step_once(A* to, const A* from, int64_t columns) const {
    constexpr int64_t kRowsAhead = 12;
    const int64_t stride = in_.value_size;
    const A kept = decay()[0], *const q = q_[0], *const k = k_[0];
    A *const update = strips_[0], *const values = values_[0];
    std::fill_n(update, columns, A{});
    add_over_rows(update, columns, [=](int64_t row, int64_t i, int64_t n, Vec<A> sum) {
      __builtin_prefetch(from + (row + kRowsAhead) * stride + i);
      return sum + k[row] * load(from + row * stride + i, n);
    });
    for (int64_t i = 0; i < columns; i += kLanes<A>) {
      store(update + i, beta()[0] * (load(values + i) - kept * load(update + i)));
      store(values + i, Vec<A>{});
    }
    add_over_rows(values, columns, [=](int64_t row, int64_t i, int64_t n, Vec<A> sum) {
      const Vec<A> state = kept * load(from + row * stride + i, n) + k[row] * load(update + i);
      store(to + row * stride + i, state, n);
      return sum + q[row] * state;
    });
  }

  // Takes each register of `sums` through add(row, column, count, sum) for every row, in order.
  template <class Add>
  PYPTO_INLINE void add_over_rows(A* sums, int64_t columns, Add add) const {
    for_each_tile<4, 1>(in_.key_size, [&]<int Count>(int64_t first) __attribute__((always_inline)) {
      for_each_vec<A>(columns, [&](int64_t i, int64_t n) __attribute__((always_inline)) {
        Vec<A> sum = load(sums + i);
#pragma GCC unroll 4
        for (int row = 0; row < Count; ++row) sum = add(first + row, i, n, sum);
        store(sums + i, sum);
      });
    });
  }

  const DeltaInputs& in_;
  const DeltaResults& results_;
  const int64_t block_;
  const Zeros<A> q_, k_, values_, gates_, strips_;
};

template <class A>
void run_parts(const DeltaInputs& in, const DeltaResults& results, int64_t begin, int64_t end) {
  Recurrence<A> recurrence(in, results);
  const int64_t per_head = (in.value_size + kDeltaColumns - 1) / kDeltaColumns;
  // Neighbouring parts of a head run as one, and share the reading of q and k.
  while (begin < end) {
    const int64_t head = begin / per_head, stop = std::min(end, (head + 1) * per_head);
    const int64_t column = begin % per_head * kDeltaColumns;
    const Part part{.batch = head / in.value_heads,
                    .head = head % in.value_heads,
                    .column = column,
                    .columns = std::min((stop - begin) * kDeltaColumns, in.value_size - column)};
    for (int64_t i = 0; i < in.documents; ++i) recurrence.run(part, document(in, part.batch, i));
    begin = stop;
  }
}

}  // namespace

template <>
void gated_delta_rule<kIsa>(const DeltaInputs& in, const DeltaResults& results, int64_t begin,
                            int64_t end) {
  (in.q.dtype == DType::f64 ? run_parts<double> : run_parts<float>)(in, results, begin, end);
}

}  // namespace pypto_ops::cpu
