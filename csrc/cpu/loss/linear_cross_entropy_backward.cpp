// The weight's gradient sweeps the tokens past a block of words, and the input's the words past a
// block of tokens. This file is compiled once more for AVX-512 BF16.
#include "cpu/loss/logits.h"

namespace pypto_ops::cpu {
namespace {

// The gradient by logits through the entropy and the mean logit. `logs` are the logarithms of
// `shares`, and `of_tokens` reads what one of the gradients' pointers has for each lane.
template <class A, class Read>
PYPTO_INLINE Vec<A> through_details(const LossArgs& args, const LossGradients& gradients,
                                    Vec<A> shares, Vec<A> logs, Read of_tokens) {
  const Vec<A> excess = at_least_finite<A>(logs) + of_tokens(gradients.entropy);
  return of_tokens(gradients.grad_mean) * A(1.0 / args.words) -
         of_tokens(gradients.grad_entropy) * (shares * excess);
}

template <class W>
class WordGradients {
  using A = Sum<W>;

 public:
  WordGradients(const LossArgs& args, const LossGradients& gradients, int64_t words)
      : args(args),
        gradients(gradients),
        block_words(block_size(words, args.held_rows, kTileRows)),
        sweep(args.input, args.tokens, args.hidden, block_words,
              gradients.weight.data ? block_words : 0),
        target_rows(1, sweep.kColumns) {}

  void run(Range all) const {
    for (int64_t first = all.begin; first < all.end; first += block_words) {
      const Range words{first, std::min(all.end, first + block_words)};
      sum_over_tokens(words);
      if (gradients.weight.data) write(words);
    }
  }

 private:
  void sum_over_tokens(Range words) const {
    A* const grad_bias = static_cast<A*>(gradients.bias);
    if (grad_bias) std::fill_n(grad_bias + words.begin, words.size(), 0);
    if (!gradients.kept.rows.data) sweep.read_rows(args.weight, words);
    for (int64_t first = 0; first < args.tokens; first += sweep.kColumns) {
      const Range block{first, std::min(args.tokens, first + sweep.kColumns)};
      gradients.kept.rows.data ? recall(words, block, grad_bias) : compute(words, block, grad_bias);
      if (gradients.weight.data) {
        sweep.add_up(words.size(), block, first == 0 ? Write::assign : Write::add);
      }
    }
  }

  // Each of these two makes the gradients by these words' logits their factors.

  void compute(Range words, Range block, A* grad_bias) const {
    for (int64_t j = 0; j < block.size(); ++j) {
      target_rows.data[j] = args.target[block.begin + j] - words.begin;
    }
    sweep.score(words.size(), block, [&](int64_t row, const A* scores) {
      const A sum = differentiate(row, words.begin + row, scores, block);
      if (grad_bias) grad_bias[words.begin + row] += sum;
    });
  }

  void recall(Range words, Range block, A* grad_bias) const {
    if constexpr (std::is_same_v<A, float>) {
      constexpr int L = kLanes<A>;
      for_each_vec<A>(block.size(), [&](int64_t j, int64_t tokens) {
        const F32 grad = load(static_cast<const A*>(gradients.grad) + block.begin + j, tokens);
        const BF16* rows[L];
        for (int64_t i = 0; i < L; ++i) {
          const int64_t place = gradients.kept.places[block.begin + j + std::min(i, tokens - 1)];
          rows[i] = typed<const BF16>(gradients.kept.rows)[place] + words.begin;
          prefetch(rows[i], words.size() * sizeof(BF16));
        }
        for_each_vec<A>(words.size(), [&](int64_t row, int64_t n) __attribute__((always_inline)) {
          F32 square[L];
#pragma GCC unroll 16
          for (int i = 0; i < L; ++i) square[i] = load(rows[i] + row, n);
          transpose<L, true>(square);
          for (int64_t i = 0; i < n; ++i) {
            const F32 v = first_lanes(square[i] * grad, tokens);
            if (gradients.weight.data) sweep.set_factors(row + i, j, v);
            if (grad_bias) grad_bias[words.begin + row + i] += reduce_sum(v);
          }
        });
      });
    }
  }

  // Makes the gradients by one word's logits its factors, and returns their sum.
  A differentiate(int64_t row, int64_t word, const A* scores, Range block) const {
    const LossGradients known = gradients;
    const A* const targets = target_rows.data;
    const A bias = args.bias ? static_cast<const A*>(args.bias)[word] : 0;
    const Vec<A> even = splat<A>(args.smoothing / args.words), most = even + A(1 - args.smoothing);
    const Cap<A> cap(args);
    const bool has_factors = gradients.weight.data;
    Vec<A> sum{};
    for_each_vec<A>(block.size(), [&](int64_t j, int64_t n) __attribute__((always_inline)) {
      const Vec<A> logits = cap(load(scores + j) + bias);
      const auto of_tokens = [&](const void* all) __attribute__((always_inline)) {
        return load(static_cast<const A*>(all) + block.begin + j, n);
      };
      const Vec<A> logs = (logits - of_tokens(known.top)) - of_tokens(known.log_total);
      const Vec<A> share = exp(logs);
      const Vec<A> excess = share - (load(targets + j, n) == A(row) ? most : even);
      Vec<A> v = excess * of_tokens(known.grad);
      if (known.entropy) v += through_details<A>(args, known, share, logs, of_tokens);
      v = first_lanes(v * cap.derivative(logits), n);
      sum += v;
      if (has_factors) sweep.set_factors(row, j, v);
    });
    return reduce_sum(sum);
  }

  void write(Range words) const {
    with_float(gradients.weight.dtype, [&]<class T>(T) {
      if constexpr (std::is_same_v<Acc<T>, A>) {
        for (int64_t row = 0; row < words.size(); ++row) {
          T* const to = typed<T>(gradients.weight)[words.begin + row];
          const A* const from = sweep.sums[row];
          for_each_vec<T>(args.hidden,
                          [=](int64_t k, int64_t n) { store_natively(to + k, load(from + k), n); });
        }
      }
    });
  }

  const LossArgs& args;
  const LossGradients& gradients;
  const int64_t block_words;
  const Sweep<W> sweep;
  // Each token's target, counted from the block's first word. Only those far outside it are
  // rounded.
  const Scratch<A> target_rows;
};

template <class W>
void sum_over_words(const LossArgs& args, Range all, const LossGradients& gradients, Rows out) {
  using A = Sum<W>;
  const int64_t held = block_size(all.size(), args.held_rows, kTileRows);
  const Sweep<W> sweep(args.weight, args.words, args.hidden, held, held);
  const A* const bias = static_cast<const A*>(args.bias);
  const Cap<A> cap(args);
  for (int64_t token = all.begin; token < all.end; token += held) {
    const int64_t count = std::min(held, all.end - token);
    sweep.read_rows(args.input, {token, token + count});
    for (int64_t first = 0; first < args.words; first += kWordBlock) {
      const Range block{first, std::min(args.words, first + kWordBlock)};
      sweep.score(count, block, [&](int64_t row, const A* scores) {
        const auto of_token = [&](const void* from) {
          return splat<A>(static_cast<const A*>(from)[token + row]);
        };
        for_each_vec<A>(block.size(), [&](int64_t j, int64_t n) __attribute__((always_inline)) {
          const Vec<A> logits =
              cap(bias ? load(scores + j) + load(bias + first + j, n) : load(scores + j));
          const Vec<A> logs = (logits - of_token(gradients.top)) - of_token(gradients.log_total);
          const Vec<A> v = through_details<A>(args, gradients, exp(logs), logs, of_token);
          sweep.set_factors(row, j, first_lanes(v * cap.derivative(logits), n));
        });
      });
      sweep.add_up(count, block, first == 0 ? Write::assign : Write::add);
    }
    for (int64_t row = 0; row < count; ++row)
      std::copy_n(sweep.sums[row], args.hidden, typed<A>(out)[token + row]);
  }
}

}  // namespace

#if defined(__AVX512BF16__)

void word_gradients_bf16(const LossArgs& args, Range words, const LossGradients& gradients) {
  WordGradients<BF16x2>(args, gradients, words.size()).run(words);
}

void token_gradients_bf16(const LossArgs& args, Range tokens, const LossGradients& gradients,
                          Rows out) {
  sum_over_words<BF16x2>(args, tokens, gradients, out);
}

#else

template <>
void word_gradients<kIsa>(const LossArgs& args, Range words, const LossGradients& gradients) {
  with_loss_words(
      args, [&]<class W>(W) { WordGradients<W>(args, gradients, words.size()).run(words); },
      [&] { word_gradients_bf16(args, words, gradients); });
}

template <>
void token_gradients<kIsa>(const LossArgs& args, Range tokens, const LossGradients& gradients,
                           Rows out) {
  with_loss_words(
      args, [&]<class W>(W) { sum_over_words<W>(args, tokens, gradients, out); },
      [&] { token_gradients_bf16(args, tokens, gradients, out); });
}

#endif

}  // namespace pypto_ops::cpu
