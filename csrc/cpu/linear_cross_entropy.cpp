// The forward sweeps the words past a block of tokens, and the backward the tokens past a block of
// words. This file is compiled once more for AVX-512 BF16.
#include "cpu/linear_cross_entropy.h"

#include "cpu/products/sweep.h"

namespace pypto_ops::cpu {
namespace {

template <class A>
constexpr A kNever = -std::numeric_limits<A>::infinity();

// Within a few ulps, near zero too: a cap multiplies the error.
PYPTO_INLINE F32 tanh(F32 x) {
  const F32 size = max(x, -x), square = x * x, decay = exp(-2 * size);
  const I32 is_small = size < 0.75f;  // There, five levels of Lambert's continued fraction.
  const F32 above = is_small ? size * (945 + square * (105 + square)) : 1 - decay;
  const F32 below = is_small ? 945 + square * (420 + square * 15) : 1 + decay;
  return (x < 0 ? -above : above) / below;
}

PYPTO_INLINE F64 tanh(F64 x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = std::tanh(x[lane]);
  return x;
}

template <class A>
struct Cap {
  explicit Cap(const LossArgs& args) : limit(args.softcap) {}

  PYPTO_INLINE Vec<A> operator()(Vec<A> logits) const {
    return limit ? tanh(logits / limit) * limit : logits;
  }

  // From the capped logits. It is zero for kNever, which stands for a word that is left out.
  PYPTO_INLINE Vec<A> derivative(Vec<A> capped) const {
    if (!limit) return splat<A>(1);
    const Vec<A> share = capped / limit;
    return max(Vec<A>{}, (1 - share) * (1 + share));
  }

  A limit;
};

template <class W>
class WordTally {
  using A = Sum<W>;
  static constexpr int64_t L = kLanes<A>;

 public:
  WordTally(const LossArgs& args, Range tokens, const LossPart& part)
      : args(args),
        part(part),
        tokens(tokens),
        sum_count(part.sums.data ? tokens.size() + even_rows(args, tokens.size()) : 0),
        sweep(args.weight, args.words, args.hidden, tokens.size(), sum_count) {}

  void run() const {
    std::fill_n(part.tallies, tokens.size(), Tally{kNever<double>, 0, 0, 0});
    sweep.read_rows(args.input, tokens);
    sweep.sums.clear(sum_count);
    for (int64_t first = part.words.begin; first < part.words.end; first += sweep.kColumns) {
      const Range block{first, std::min(part.words.end, first + sweep.kColumns)};
      sweep.score(tokens.size(), block, [&](int64_t row, A* scores) {
        make_logits(row, scores, block);
        exponentiate(row, scores, block.size());
      });
      if (sum_count) sweep.add_up(sum_count, block, Write::add);
    }
    for (int64_t row = 0; row < sum_count; ++row) {
      std::copy_n(sweep.sums[row], args.hidden, typed<A>(part.sums)[row]);
    }
  }

 private:
  // Leaves kNever in the target's place, and in the rest of the last register.
  void make_logits(int64_t row, A* logits, Range block) const {
    const A* const bias = static_cast<const A*>(args.bias);
    const Cap<A> cap(args);
    Tally& tally = part.tallies[row];
    if (bias || cap.limit || args.smoothing) {
      const int64_t even_row = tokens.size() + row;
      const bool has_even_row = even_row < sum_count;
      Vec<A> sum{};
      for_each_vec<A>(block.size(), [&](int64_t j, int64_t n) __attribute__((always_inline)) {
        const Vec<A> v =
            cap(bias ? load(logits + j) + load(bias + block.begin + j, n) : load(logits + j));
        store(logits + j, v);
        sum += first_lanes(v, n);
        if (has_even_row) sweep.set_factors(even_row, j, first_lanes(cap.derivative(v), n));
      });
      tally.logit_sum += reduce_sum(sum);
    }
    std::fill(logits + block.size(), logits + round_up(block.size(), L), kNever<A>);
    const int64_t target = args.target[tokens.begin + row] - block.begin;
    if (0 <= target && target < block.size()) {
      tally.target_logit = std::exchange(logits[target], kNever<A>);
    }
  }

  void exponentiate(int64_t row, const A* logits, int64_t size) const {
    const Cap<A> cap(args);
    Tally& tally = part.tallies[row];
    Vec<A> tops = splat<A>(tally.top);
    for (int64_t j = 0; j < size; j += L) tops = max(load(logits + j), tops);  // Passes over NaN.
    if (const A top = reduce_max(tops); top > tally.top) {
      const double decay = std::exp(tally.top - top);
      tally.top = top;
      tally.total *= decay;
      for (int64_t k = 0; sum_count && k < args.hidden; k += L) {
        store(sweep.sums[row] + k, load(sweep.sums[row] + k) * A(decay));
      }
    }
    const A shift = tally.top == kNever<A> ? 0 : tally.top;
    Vec<A> total{};
    for (int64_t j = 0; j < size; j += L) {
      const Vec<A> v = load(logits + j), term = exp(v - shift);
      total += term;
      if (sum_count) sweep.set_factors(row, j, term * cap.derivative(v));
    }
    tally.total += reduce_sum(total);
  }

  const LossArgs& args;
  const LossPart& part;
  const Range tokens;
  const int64_t sum_count;
  const Sweep<W> sweep;
};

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
    sweep.read_rows(args.weight, words);
    for (int64_t first = 0; first < args.tokens; first += sweep.kColumns) {
      const Range block{first, std::min(args.tokens, first + sweep.kColumns)};
      for (int64_t j = 0; j < block.size(); ++j) {
        target_rows.data[j] = args.target[first + j] - words.begin;
      }
      sweep.score(words.size(), block, [&](int64_t row, const A* scores) {
        const A sum = differentiate(row, words.begin + row, scores, block);
        if (grad_bias) grad_bias[words.begin + row] += sum;
      });
      if (gradients.weight.data) {
        sweep.add_up(words.size(), block, first == 0 ? Write::assign : Write::add);
      }
    }
  }

  // Makes the gradients by one word's logits its factors, and returns their sum.
  A differentiate(int64_t row, int64_t word, const A* scores, Range block) const {
    const auto of_block = [&](const void* all) { return static_cast<const A*>(all) + block.begin; };
    const A *const grad = of_block(gradients.grad), *const top = of_block(gradients.top),
                   *const log_total = of_block(gradients.log_total);
    const A* const targets = target_rows.data;
    const A bias = args.bias ? static_cast<const A*>(args.bias)[word] : 0;
    const Vec<A> even = splat<A>(args.smoothing / args.words), most = even + A(1 - args.smoothing);
    const Cap<A> cap(args);
    const bool has_factors = gradients.weight.data;
    Vec<A> sum{};
    for_each_vec<A>(block.size(), [&](int64_t j, int64_t n) __attribute__((always_inline)) {
      const Vec<A> logits = cap(load(scores + j) + bias);
      const Vec<A> share = exp((logits - load(top + j, n)) - load(log_total + j, n));
      const Vec<A> excess = share - (load(targets + j, n) == A(row) ? most : even);
      const Vec<A> v = first_lanes(excess * cap.derivative(logits) * load(grad + j, n), n);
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

}  // namespace

#if defined(__AVX512BF16__)

void tally_words_bf16(const LossArgs& args, Range tokens, const LossPart& part) {
  WordTally<BF16x2>(args, tokens, part).run();
}

void word_gradients_bf16(const LossArgs& args, Range words, const LossGradients& gradients) {
  WordGradients<BF16x2>(args, gradients, words.size()).run(words);
}

#else

namespace {

template <class T>
void finish(const LossArgs& args, Range tokens, int64_t row, const LossPart* parts, int64_t count,
            TokenResults results) {
  using A = Acc<T>;
  double target_logit = 0, logit_sum = 0, top = kNever<double>, others = 0;
  for (int64_t i = 0; i < count; ++i) {
    target_logit += parts[i].tallies[row].target_logit;
    logit_sum += parts[i].tallies[row].logit_sum;
    top = std::max(top, parts[i].tallies[row].top);
  }
  top = std::max(top, target_logit);
  const auto decay = [&](int64_t i) { return std::exp(parts[i].tallies[row].top - top); };
  for (int64_t i = 0; i < count; ++i) others += parts[i].tallies[row].total * decay(i);
  const double log_total = std::log1p(others + std::expm1(target_logit - top));
  const double total = others + std::exp(target_logit - top), smoothing = args.smoothing;
  double loss = (top - target_logit) + log_total;
  if (smoothing) {
    loss = (1 - smoothing) * loss + smoothing * ((top - logit_sum / args.words) + log_total);
  }
  *static_cast<A*>(results.loss) = loss;
  static_cast<A*>(results.statistics)[0] = top;
  static_cast<A*>(results.statistics)[1] = log_total;
  if (!results.slope) return;

  A* const slope = static_cast<A*>(results.slope);
  const auto add = [&](const auto* from, A factor) {
    for_each_vec<A>(args.hidden, [=](int64_t k, int64_t n) {
      store(slope + k, load(slope + k, n) + load(from + k, n) * factor, n);
    });
  };
  std::fill_n(slope, args.hidden, 0);
  add(typed<const T>(args.weight)[args.target[tokens.begin + row]],
      (smoothing - others / total) * Cap<A>(args).derivative(splat<A>(target_logit))[0]);
  for (int64_t i = 0; i < count; ++i) {
    const View<A> sums = typed<A>(parts[i].sums);
    add(sums[row], decay(i) / total);
    if (smoothing) add(sums[tokens.size() + (args.softcap ? row : 0)], -smoothing / args.words);
  }
}

}  // namespace

template <>
void tally_words<kIsa>(const LossArgs& args, Range tokens, const LossPart& part) {
  if constexpr (kIsa == Isa::avx512) {
    if (args.input.dtype == DType::bf16 && uses(Extension::bf16_dots)) {
      return tally_words_bf16(args, tokens, part);
    }
  }
  if (args.input.dtype == DType::f64) return WordTally<double>(args, tokens, part).run();
  WordTally<float>(args, tokens, part).run();
}

template <>
void finish_token<kIsa>(const LossArgs& args, Range tokens, int64_t row, const LossPart* parts,
                        int64_t count, TokenResults results) {
  with_float(args.input.dtype,
             [&]<class T>(T) { finish<T>(args, tokens, row, parts, count, results); });
}

template <>
void word_gradients<kIsa>(const LossArgs& args, Range words, const LossGradients& gradients) {
  if constexpr (kIsa == Isa::avx512) {
    if (args.input.dtype == DType::bf16 && uses(Extension::bf16_dots)) {
      return word_gradients_bf16(args, words, gradients);
    }
  }
  if (args.input.dtype == DType::f64) {
    return WordGradients<double>(args, gradients, words.size()).run(words);
  }
  WordGradients<float>(args, gradients, words.size()).run(words);
}

#endif

}  // namespace pypto_ops::cpu
