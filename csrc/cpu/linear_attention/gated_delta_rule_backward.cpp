// The gradients of the chunked form that pypto_ops/ops/linear_attention/_delta_chunks.py sets out.
// A pass forward keeps the state at the start of each chunk, and a pass backward works from those.
//
// Queries are stacked above keys, so that one product serves both, and states are held transposed.
// Padding is zero throughout: a padded token neither decays the state nor writes to it.
#include "cpu/linear_attention/gated_delta_rule_inputs.h"
#include "cpu/shared/small_matrix.h"

namespace pypto_ops::cpu {
namespace {

constexpr int64_t kChunk = kTile;

template <class A>
Matrix<A> query_half(Matrix<A> stacked) {
  return stacked.slice(0, kChunk);
}
template <class A>
Matrix<A> key_half(Matrix<A> stacked) {
  return stacked.slice(kChunk, kChunk);
}
template <class A>
void clear(Matrix<A> matrix) {
  std::fill_n(matrix.data, matrix.rows * matrix.stride, A{});
}

// Takes one key head of one document at a time, with the value heads that share it.
template <class A>
class Backward {
 public:
  Backward(const DeltaInputs& in, const DeltaGradients& grads, int64_t most_tokens)
      : in_(in), grads_(grads), most_chunks_(divide_up(most_tokens, kChunk)) {}

  void run(int64_t batch, int64_t key_head, const Span& span) {
    batch_ = batch;
    key_head_ = key_head;
    span_ = span;
    chunks_ = divide_up(span.end - span.begin, kChunk);
    for (member_ = 0; member_ < group_; ++member_) {
      read_state(state(0), in_.initial_state);
      read_state(d_state(), grads_.final_state);
    }
    for (chunk_ = 0; chunk_ < chunks_; ++chunk_) {
      read_queries_and_keys(false);
      for (member_ = 0; member_ < group_; ++member_) advance();
    }
    for (chunk_ = chunks_ - 1; chunk_ >= 0; --chunk_) {
      read_queries_and_keys(true);
      clear(d_qk_);
      for (member_ = 0; member_ < group_; ++member_) differentiate();
      write_qk_gradients();
    }
    for (member_ = 0; member_ < group_; ++member_) write_state(grads_.initial_state, d_state());
  }

 private:
  // ---- The current chunk and value head

  int64_t head() const { return key_head_ * group_ + member_; }
  int64_t token() const { return span_.begin + chunk_ * kChunk; }
  int64_t count() const { return std::min(kChunk, span_.end - token()); }
  Matrix<A> state(int64_t chunk) const {
    return states_.slice((chunk * group_ + member_) * values_, values_);
  }
  Matrix<A> d_state() const { return d_states_.slice(member_ * values_, values_); }
  Matrix<A> residuals() const {
    return residuals_.slice((chunk_ * group_ + member_) * kChunk, kChunk);
  }
  A to_end(int64_t t) const { return decay_[kChunk - 1][t]; }
  A across() const { return from_start_[kChunk - 1]; }

  // ---- Reading and writing

  int64_t state_offset() const {
    return (span_.state * in_.value_heads + head()) * in_.key_size * in_.value_size;
  }

  void read_state(Matrix<A> to, const void* states) const {
    if (!states) return clear(to);
    const A* const from = static_cast<const A*>(states) + state_offset();
    clear(untransposed_);
    for (int64_t row = 0; row < in_.key_size; ++row) {
      std::copy_n(from + row * in_.value_size, in_.value_size, untransposed_[row]);
    }
    transpose<A>(to, untransposed_);
  }

  void write_state(void* states, Matrix<A> from) const {
    A* const to = static_cast<A*>(states) + state_offset();
    transpose<A>(untransposed_, from);
    for (int64_t row = 0; row < in_.key_size; ++row) {
      std::copy_n(untransposed_[row], in_.value_size, to + row * in_.value_size);
    }
  }

  void read_queries_and_keys(bool with_queries) {
    if (count() < kChunk) clear(qk_);
    const A scale = query_scale<A>(in_);
    for (int64_t t = 0; t < count(); ++t) {
      const int64_t at = token() + t, key = kChunk + t;
      if (with_queries)
        factors_[t] = read_query_or_key(qk_[t], in_, in_.q, batch_, at, key_head_, scale);
      factors_[key] = read_query_or_key(qk_[key], in_, in_.k, batch_, at, key_head_, A{1});
    }
    transpose<A>(k_transposed_, key_half(qk_));
    if (with_queries) multiply<A>(query_half(products_), query_half(qk_), k_transposed_);
    multiply<A>(key_half(products_), key_half(qk_), k_transposed_);
  }

  void write_qk_gradients() const {
    for (int64_t t = 0; t < count(); ++t) {
      write_qk_gradient(grads_.q, t, t, in_.key_size);
      write_qk_gradient(grads_.k, t, kChunk + t, 1);
    }
  }

  // The row was scaled by 1 / sqrt(`shrunk`) after it was normalised.
  void write_qk_gradient(const Strided& to, int64_t t, int64_t row, int64_t shrunk) const {
    A* const grad = d_qk_[row];
    if (in_.l2norm) add_scaled(grad, -shrunk * dot(grad, qk_[row], keys_), qk_[row], keys_);
    set_scaled(grad, factors_[row], grad, keys_);
    write_row(to.along(3, batch_, token() + t, key_head_), grad, in_.key_size);
  }

  void read_values(Matrix<A> to, const Strided& from) const {
    clear(to);
    for (int64_t t = 0; t < count(); ++t) {
      read_head(to[t], in_, from, batch_, token() + t, head(), in_.value_size);
    }
  }

  // Decays are products over each span. Differences of a running sum of g would cancel.
  void read_gates() {
    A g[kChunk] = {};
    std::fill_n(beta_, kChunk, A{});
    read_row(g, in_.g.along(1, batch_, token(), head()), count());
    read_row(beta_, in_.beta.along(1, batch_, token(), head()), count());
    for (int64_t t = 0; t < kChunk; ++t) {
      const A kept = std::exp(g[t]);
      from_start_[t] = t == 0 ? kept : kept * from_start_[t - 1];
      for (int64_t from = 0; from < t; ++from) decay_[t][from] = kept * decay_[t - 1][from];
      decay_[t][t] = 1;
    }
  }

  // ---- Arithmetic

  // out = k @ the state whose transpose is given.
  void read_with_keys(Matrix<A> out, Matrix<A> transposed_state) const {
    multiply<A>(by_column_, transposed_state, k_transposed_);
    transpose<A>(out, by_column_);
  }

  // A query sees its own token's update, and a key only earlier ones.
  void apply_decay(Matrix<A> out, Matrix<A> stacked) const {
    for (int64_t row = 0; row < 2 * kChunk; ++row) {
      const int64_t t = row % kChunk, seen = row < kChunk ? t + 1 : t;
      for (int64_t j = 0; j < kChunk; j += kLanes<A>) {
        store(out[row] + j, first_lanes(load(stacked[row] + j) * load(decay_[t] + j), seen - j));
      }
    }
  }

  // Finds the chunk's residuals and the next chunk's state.
  void advance() {
    const Matrix<A> residual = residuals();
    read_gates();
    read_values(residual, in_.v);
    read_with_keys(updates_, state(chunk_));
    for (int64_t t = 0; t < kChunk; ++t) {
      add_scaled(residual[t], -from_start_[t], updates_[t], values_);
    }
    for (int64_t j = 0; j < kChunk; ++j) {
      for (int64_t i = j + 1; i < count(); ++i) {
        const A overlap = products_[kChunk + i][j] * decay_[i][j];
        add_scaled(residual[i], -overlap * beta_[j], residual[j], values_);
      }
      set_scaled(updates_[j], to_end(j) * beta_[j], residual[j], values_);
    }
    if (chunk_ + 1 == chunks_) return;
    multiply_add<Left::transposed, A>(state(chunk_ + 1), updates_, key_half(qk_), across(),
                                      state(chunk_));
  }

  // Adds to d_qk_, writes the gradients of v, g and beta, and takes d_state to the chunk's start.
  void differentiate() {
    read_gates();
    apply_decay(scores_, products_);
    for (int64_t t = 0; t < kChunk; ++t) set_scaled(updates_[t], beta_[t], residuals()[t], values_);
    A by_end[kChunk], by_start[kChunk] = {};
    find_read_gradients(by_end);

    transpose<A>(by_column_, updates_);
    multiply<A>(d_scores_, d_reads_, by_column_);
    for (int64_t row = 0; row < 2 * kChunk; ++row) {
      set_scaled(d_reads_[row], from_start_[row % kChunk], d_reads_[row], values_);
    }
    multiply<A>(via_state_, d_reads_, state(chunk_));
    for (int64_t row = 0; row < 2 * kChunk; ++row) {
      by_start[row % kChunk] += dot(via_state_[row], qk_[row], keys_);
      add_scaled(d_qk_[row], A{1}, via_state_[row], keys_);
    }
    write_decay_gradient(by_start, by_end);

    apply_decay(d_scores_, d_scores_);
    multiply_add<Left::plain, A>(d_qk_, d_scores_, key_half(qk_));
    multiply_add<Left::transposed, A>(key_half(d_qk_), d_scores_, qk_);
    for (int64_t t = 0; t < kChunk; ++t) set_scaled(updates_[t], to_end(t), updates_[t], values_);
    multiply_add<Left::plain, A>(key_half(d_qk_), updates_, d_state());
    multiply_add<Left::transposed, A>(d_state(), d_reads_, qk_, across(), d_state());
  }

  // Fills d_reads_, writes the gradients of v and beta, and gives that of each log(to_end).
  void find_read_gradients(A* by_end) {
    const Matrix<A> d_out = query_half(d_reads_), d_update = key_half(d_reads_);
    read_values(d_out, grads_.out);
    read_with_keys(d_update, d_state());
    for (int64_t t = 0; t < kChunk; ++t) {
      set_scaled(d_update[t], to_end(t), d_update[t], values_);
      by_end[t] = dot(d_update[t], updates_[t], values_);
    }
    multiply_add<Left::transposed, A>(d_update, query_half(scores_), d_out);
    A d_beta[kChunk];
    for (int64_t i = kChunk - 1; i >= 0; --i) {
      A* const row = d_update[i];
      d_beta[i] = dot(row, residuals()[i], values_);
      set_scaled(row, beta_[i], row, values_);
      if (i >= count()) continue;
      write_row(grads_.v.along(3, batch_, token() + i, head()), row, in_.value_size);
      set_scaled(row, A{-1}, row, values_);
      for (int64_t j = 0; j < i; ++j) add_scaled(d_update[j], scores_[kChunk + i][j], row, values_);
    }
    write_row(grads_.beta.along(1, batch_, token(), head()), d_beta, count());
  }

  // g[t] is in every decay whose span holds token t. Summing just those keeps the gradient's
  // relative precision under strong decay, where it is tiny.
  void write_decay_gradient(const A* by_start, A* by_origin) const {
    A whole = 0, d_g[kChunk];
    for (int64_t row = 0; row < values_; ++row) {
      whole += dot(d_state()[row], state(chunk_)[row], keys_);
    }
    whole *= across();
    for (int64_t t = kChunk - 1; t >= 0; --t) {
      whole += by_start[t];
      A within = 0;
#pragma omp simd reduction(+ : within)
      for (int64_t j = 0; j < t; ++j) {
        by_origin[j] +=
            d_scores_[t][j] * scores_[t][j] + d_scores_[kChunk + t][j] * scores_[kChunk + t][j];
        within += by_origin[j];
      }
      d_g[t] = whole + within;
    }
    write_row(grads_.g.along(1, batch_, token(), head()), d_g, count());
  }

  const DeltaInputs& in_;
  const DeltaGradients& grads_;
  const int64_t most_chunks_, group_ = in_.value_heads / in_.key_heads;
  const int64_t keys_ = round_up(in_.key_size, kTile), values_ = round_up(in_.value_size, kTile);
  int64_t batch_ = 0, key_head_ = 0, chunks_ = 0, chunk_ = 0, member_ = 0;
  Span span_{};

  // Kept between chunks.
  const OwnedMatrix<A> states_{std::max<int64_t>(most_chunks_, 1) * group_ * values_, keys_};
  const OwnedMatrix<A> residuals_{most_chunks_ * group_ * kChunk, values_};
  const OwnedMatrix<A> d_states_{group_ * values_, keys_};

  // Shared by a chunk's value heads.
  const OwnedMatrix<A> qk_{2 * kChunk, keys_}, d_qk_{2 * kChunk, keys_};
  const OwnedMatrix<A> k_transposed_{keys_, kChunk};
  const OwnedMatrix<A> products_{2 * kChunk, kChunk};  // qk @ k.T
  A factors_[2 * kChunk];                              // what each row of qk was multiplied by

  // Of one value head.
  A beta_[kChunk], from_start_[kChunk];
  const OwnedMatrix<A> decay_{kChunk, kChunk};
  const OwnedMatrix<A> scores_{2 * kChunk, kChunk}, d_scores_{2 * kChunk, kChunk};
  const OwnedMatrix<A> updates_{kChunk, values_};
  const OwnedMatrix<A> d_reads_{2 * kChunk, values_};  // of what each query and key reads
  const OwnedMatrix<A> via_state_{2 * kChunk, keys_};
  const OwnedMatrix<A> by_column_{values_, kChunk}, untransposed_{keys_, values_};
};

template <class A>
void run_heads(const DeltaInputs& in, const DeltaGradients& grads, int64_t begin, int64_t end) {
  const auto for_each_document = [&](auto body) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t batch = i / in.key_heads;
      for (int64_t j = 0; j < in.documents; ++j) {
        body(batch, i % in.key_heads, document(in, batch, j));
      }
    }
  };
  int64_t longest = 0;
  for_each_document(
      [&](int64_t, int64_t, Span span) { longest = std::max(longest, span.end - span.begin); });
  Backward<A> backward(in, grads, longest);
  for_each_document(
      [&](int64_t batch, int64_t key_head, Span span) { backward.run(batch, key_head, span); });
}

}  // namespace

template <>
void gated_delta_rule_backward<kIsa>(const DeltaInputs& in, const DeltaGradients& grads,
                                     int64_t begin, int64_t end) {
  (in.q.dtype == DType::f64 ? run_heads<double> : run_heads<float>)(in, grads, begin, end);
}

}  // namespace pypto_ops::cpu
