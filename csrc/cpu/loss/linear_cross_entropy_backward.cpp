// The weight's gradient sums over all tokens for a block of the vocabulary. The input's sums over
// the whole vocabulary for a block of tokens. This file is compiled once more for AVX-512 BF16.
#include "cpu/loss/logits.h"

namespace pypto_ops::cpu {
namespace {

// The logits' gradient from the entropy and the mean logit. `logs` are the logarithms of
// `probabilities`, and `of_tokens` loads each lane's value from one of the per-token arrays.
template <class A, class Read>
PYPTO_INLINE Vec<A> through_details(const LossArgs& args, const LossGradients& gradients,
                                    Vec<A> probabilities, Vec<A> logs, Read of_tokens) {
  const Vec<A> excess = at_least_finite<A>(logs) + of_tokens(gradients.entropy);
  return of_tokens(gradients.grad_mean) * A(1.0 / args.vocabulary) -
         of_tokens(gradients.grad_entropy) * (probabilities * excess);
}

template <class W>
class WeightGradients {
  using A = Sum<W>;

 public:
  WeightGradients(const LossArgs& args, const LossGradients& gradients, int64_t entries)
      : args(args),
        gradients(gradients),
        block_entries(block_size(entries, args.held_rows, kTileRows)),
        products(args.input, args.tokens, args.hidden, block_entries,
                 gradients.weight.data ? block_entries : 0),
        target_rows(1, products.kColumns) {}

  void run(Range all) const {
    for (int64_t first = all.begin; first < all.end; first += block_entries) {
      const Range entries{first, std::min(all.end, first + block_entries)};
      sum_over_tokens(entries);
      if (gradients.weight.data) write(entries);
    }
  }

 private:
  void sum_over_tokens(Range entries) const {
    A* const grad_bias = static_cast<A*>(gradients.bias);
    if (grad_bias) std::fill_n(grad_bias + entries.begin, entries.size(), 0);
    if (!gradients.kept.rows.data) products.read_rows(args.weight, entries);
    for (int64_t first = 0; first < args.tokens; first += products.kColumns) {
      const Range block{first, std::min(args.tokens, first + products.kColumns)};
      gradients.kept.rows.data ? read_kept(entries, block, grad_bias)
                               : compute(entries, block, grad_bias);
      if (gradients.weight.data) {
        products.accumulate(entries.size(), block, first == 0 ? Write::assign : Write::add);
      }
    }
  }

  // These two set the second product's factors to the logits' gradients. One computes the logits
  // again, and the other reads the slopes that the forward kept.

  void compute(Range entries, Range block, A* grad_bias) const {
    for (int64_t j = 0; j < block.size(); ++j) {
      target_rows.data[j] = args.target[block.begin + j] - entries.begin;
    }
    products.score(entries.size(), block, [&](int64_t row, const A* scores) {
      const A sum = differentiate(row, entries.begin + row, scores, block);
      if (grad_bias) grad_bias[entries.begin + row] += sum;
    });
  }

  void read_kept(Range entries, Range block, A* grad_bias) const {
    if constexpr (std::is_same_v<A, float>) {
      constexpr int L = kLanes<A>;
      for_each_vec<A>(block.size(), [&](int64_t j, int64_t tokens) {
        const F32 grad = load(static_cast<const A*>(gradients.grad) + block.begin + j, tokens);
        const BF16* rows[L];
        for (int64_t i = 0; i < L; ++i) {
          const int64_t place = gradients.kept.places[block.begin + j + std::min(i, tokens - 1)];
          rows[i] = typed<const BF16>(gradients.kept.rows)[place] + entries.begin;
          prefetch(rows[i], entries.size() * sizeof(BF16));
        }
        for_each_vec<A>(entries.size(), [&](int64_t row, int64_t n) __attribute__((always_inline)) {
          F32 square[L];
#pragma GCC unroll 16
          for (int i = 0; i < L; ++i) square[i] = load(rows[i] + row, n);
          transpose<L, true>(square);
          for (int64_t i = 0; i < n; ++i) {
            const F32 v = first_lanes(square[i] * grad, tokens);
            if (gradients.weight.data) products.set_factors(row + i, j, v);
            if (grad_bias) grad_bias[entries.begin + row + i] += reduce_sum(v);
          }
        });
      });
    }
  }

  // Sets the factors of one entry of the vocabulary, and returns their sum.
  A differentiate(int64_t row, int64_t entry, const A* scores, Range block) const {
    const LossGradients known = gradients;
    const A* const targets = target_rows.data;
    const A bias = args.bias ? static_cast<const A*>(args.bias)[entry] : 0;
    const Vec<A> even = splat<A>(args.smoothing / args.vocabulary),
                 most = even + A(1 - args.smoothing);
    const Cap<A> cap(args);
    const bool has_factors = gradients.weight.data;
    Vec<A> sum{};
    for_each_vec<A>(block.size(), [&](int64_t j, int64_t n) __attribute__((always_inline)) {
      const Vec<A> logits = cap(load(scores + j) + bias);
      const auto of_tokens = [&](const void* all) __attribute__((always_inline)) {
        return load(static_cast<const A*>(all) + block.begin + j, n);
      };
      const Vec<A> logs = (logits - of_tokens(known.top)) - of_tokens(known.log_total);
      const Vec<A> probability = exp(logs);
      const Vec<A> excess = probability - (load(targets + j, n) == A(row) ? most : even);
      Vec<A> v = excess * of_tokens(known.grad);
      if (known.entropy) v += through_details<A>(args, known, probability, logs, of_tokens);
      v = first_lanes(v * cap.derivative(logits), n);
      sum += v;
      if (has_factors) products.set_factors(row, j, v);
    });
    return reduce_sum(sum);
  }

  void write(Range entries) const {
    with_float(gradients.weight.dtype, [&]<class T>(T) {
      if constexpr (std::is_same_v<Acc<T>, A>) {
        for (int64_t row = 0; row < entries.size(); ++row) {
          T* const to = typed<T>(gradients.weight)[entries.begin + row];
          const A* const from = products.sums[row];
          for_each_vec<T>(args.hidden,
                          [=](int64_t k, int64_t n) { store_natively(to + k, load(from + k), n); });
        }
      }
    });
  }

  const LossArgs& args;
  const LossGradients& gradients;
  const int64_t block_entries;
  const ChainedProducts<W> products;
  // Each token's target, counted from the block's first entry. Only those far outside it are
  // rounded.
  const Scratch<A> target_rows;
};

template <class W>
void sum_over_vocabulary(const LossArgs& args, Range all, const LossGradients& gradients,
                         Rows out) {
  using A = Sum<W>;
  const int64_t held = block_size(all.size(), args.held_rows, kTileRows);
  const ChainedProducts<W> products(args.weight, args.vocabulary, args.hidden, held, held);
  const A* const bias = static_cast<const A*>(args.bias);
  const Cap<A> cap(args);
  for (int64_t token = all.begin; token < all.end; token += held) {
    const int64_t count = std::min(held, all.end - token);
    products.read_rows(args.input, {token, token + count});
    for (int64_t first = 0; first < args.vocabulary; first += kVocabularyBlock) {
      const Range block{first, std::min(args.vocabulary, first + kVocabularyBlock)};
      products.score(count, block, [&](int64_t row, const A* scores) {
        const auto of_token = [&](const void* from) {
          return splat<A>(static_cast<const A*>(from)[token + row]);
        };
        for_each_vec<A>(block.size(), [&](int64_t j, int64_t n) __attribute__((always_inline)) {
          const Vec<A> logits =
              cap(bias ? load(scores + j) + load(bias + first + j, n) : load(scores + j));
          const Vec<A> logs = (logits - of_token(gradients.top)) - of_token(gradients.log_total);
          const Vec<A> v = through_details<A>(args, gradients, exp(logs), logs, of_token);
          products.set_factors(row, j, first_lanes(v * cap.derivative(logits), n));
        });
      });
      products.accumulate(count, block, first == 0 ? Write::assign : Write::add);
    }
    for (int64_t row = 0; row < count; ++row)
      std::copy_n(products.sums[row], args.hidden, typed<A>(out)[token + row]);
  }
}

}  // namespace

#if defined(__AVX512BF16__)

void weight_gradients_bf16(const LossArgs& args, Range entries, const LossGradients& gradients) {
  WeightGradients<BF16x2>(args, gradients, entries.size()).run(entries);
}

void token_gradients_bf16(const LossArgs& args, Range tokens, const LossGradients& gradients,
                          Rows out) {
  sum_over_vocabulary<BF16x2>(args, tokens, gradients, out);
}

#else

template <>
void weight_gradients<kIsa>(const LossArgs& args, Range entries, const LossGradients& gradients) {
  with_product_type(
      args, [&]<class W>(W) { WeightGradients<W>(args, gradients, entries.size()).run(entries); },
      [&] { weight_gradients_bf16(args, entries, gradients); });
}

template <>
void token_gradients<kIsa>(const LossArgs& args, Range tokens, const LossGradients& gradients,
                           Rows out) {
  with_product_type(
      args, [&]<class W>(W) { sum_over_vocabulary<W>(args, tokens, gradients, out); },
      [&] { token_gradients_bf16(args, tokens, gradients, out); });
}

#endif

}  // namespace pypto_ops::cpu
