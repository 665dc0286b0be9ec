// An online softmax over the vocabulary, for a block of tokens. This file is compiled once more for
// AVX-512 BF16.
#include "cpu/loss/linear_cross_entropy.h"

#include "cpu/loss/logits.h"

namespace pypto_ops::cpu {
namespace {

template <class W>
class OnlineSoftmax {
  using A = Sum<W>;
  static constexpr int64_t L = kLanes<A>;

 public:
  OnlineSoftmax(const LossArgs& args, Range tokens, const LossPart& part)
      : args(args),
        part(part),
        tokens(tokens),
        sum_count(part.sums.data ? tokens.size() + smoothing_rows(args, tokens.size()) : 0),
        products(args.weight, args.vocabulary, args.hidden, tokens.size(), sum_count) {}

  void run() const {
    std::fill_n(part.states, tokens.size(), SoftmaxState{.top = kMinusInfinity<double>});
    products.read_rows(args.input, tokens);
    products.sums.clear(sum_count);
    for (int64_t first = part.entries.begin; first < part.entries.end; first += products.kColumns) {
      const Range block{first, std::min(part.entries.end, first + products.kColumns)};
      products.score(tokens.size(), block, [&](int64_t row, A* scores) {
        make_logits(row, scores, block);
        exponentiate(row, scores, block);
      });
      if (sum_count) products.accumulate(sum_count, block, Write::add);
    }
    for (int64_t row = 0; row < sum_count; ++row) {
      std::copy_n(products.sums[row], args.hidden, typed<A>(part.sums)[row]);
    }
  }

 private:
  // Leaves kMinusInfinity in the target's place, and in the rest of the last register.
  void make_logits(int64_t row, A* logits, Range block) const {
    const A* const bias = static_cast<const A*>(args.bias);
    const Cap<A> cap(args);
    SoftmaxState& state = part.states[row];
    if (bias || cap.limit || cap.scale != 1 || args.smoothing || args.has_details) {
      const int64_t smoothing_row = tokens.size() + row;
      const bool has_smoothing_row = smoothing_row < sum_count;
      Vec<A> sum{};
      for_each_vec<A>(block.size(), [&](int64_t j, int64_t n) __attribute__((always_inline)) {
        const Vec<A> v =
            cap(bias ? load(logits + j) + load(bias + block.begin + j, n) : load(logits + j));
        store(logits + j, v);
        sum += first_lanes(v, n);
        if (has_smoothing_row)
          products.set_factors(smoothing_row, j, first_lanes(cap.derivative(v), n));
      });
      state.logit_sum += reduce_sum(sum);
    }
    std::fill(logits + block.size(), logits + round_up(block.size(), L), kMinusInfinity<A>);
    const int64_t target = args.target[tokens.begin + row] - block.begin;
    if (0 <= target && target < block.size()) {
      state.target_logit = std::exchange(logits[target], kMinusInfinity<A>);
      if (args.has_details)
        state.earlier_top =
            std::max<double>(state.top, *std::max_element(logits, logits + target + 1));
    }
  }

  void exponentiate(int64_t row, const A* logits, Range block) const {
    const Cap<A> cap(args);
    const int64_t size = block.size();
    SoftmaxState& state = part.states[row];
    Vec<A> tops = splat<A>(state.top);
    for (int64_t j = 0; j < size; j += L) tops = max(load(logits + j), tops);  // Ignores NaN.
    if (const A top = reduce_max(tops); top > state.top) {
      const double decay = std::exp(state.top - top);
      if (decay > 0) state.moment += (state.top - top) * state.total;
      state.top = top;
      state.total *= decay, state.moment *= decay;
      for (int64_t k = 0; sum_count && k < args.hidden; k += L) {
        store(products.sums[row] + k, load(products.sums[row] + k) * A(decay));
      }
    }
    const A shift = state.top == kMinusInfinity<A> ? 0 : state.top;
    BF16* kept = nullptr;
    if (part.kept.rows.data) {
      kept = typed<BF16>(part.kept.rows)[part.kept.places[tokens.begin + row]] + block.begin;
      typed<A>(part.tops)[row][(block.begin - part.entries.begin) / kVocabularyBlock] = state.top;
    }
    const bool has_factors = sum_count, has_details = args.has_details;
    Vec<A> total{}, moment{};
    for_each_vec<A>(size, [&](int64_t j, int64_t n) __attribute__((always_inline)) {
      const Vec<A> v = load(logits + j), term = exp(v - shift), factor = term * cap.derivative(v);
      total += term;
      if (has_details) moment += term * at_least_finite<A>(v - shift);
      if (has_factors) products.set_factors(row, j, factor);
      if constexpr (std::is_same_v<A, float>) {
        if (kept) store_natively(kept + j, factor, n);
      }
    });
    state.total += reduce_sum(total);
    if (has_details) state.moment += reduce_sum(moment);
  }

  const LossArgs& args;
  const LossPart& part;
  const Range tokens;
  const int64_t sum_count;
  const ChainedProducts<W> products;
};

}  // namespace

#if defined(__AVX512BF16__)

void softmax_part_bf16(const LossArgs& args, Range tokens, const LossPart& part) {
  OnlineSoftmax<BF16x2>(args, tokens, part).run();
}

#else

namespace {

// Whether no entry is likelier than the target, and none before it is as likely.
bool is_argmax(int64_t target, double its_logit, int64_t row, const LossPart* parts,
               int64_t count) {
  return std::all_of(parts, parts + count, [&](const LossPart& part) {
    const SoftmaxState& state = part.states[row];
    if (part.entries.end <= target) return state.top < its_logit;
    return state.top <= its_logit && (target < part.entries.begin || state.earlier_top < its_logit);
  });
}

// Turns the kept terms of a token into probabilities, now that its `top` and `total` are known.
void normalize(BF16* terms, const LossPart& part, int64_t row, double top, double total) {
  const float* tops = typed<const float>(part.tops)[row];
  for (int64_t first = part.entries.begin; first < part.entries.end; first += kVocabularyBlock) {
    const float factor = std::exp(*tops++ - top) / total;
    for_each_vec<float>(std::min(kVocabularyBlock, part.entries.end - first),
                        [=](int64_t j, int64_t n) {
                          store(terms + first + j, load(terms + first + j, n) * factor, n);
                        });
  }
}

template <class T>
void finish(const LossArgs& args, Range tokens, int64_t row, const LossPart* parts, int64_t count,
            TokenResults results) {
  using A = Acc<T>;
  double target_logit = 0, logit_sum = 0, top = kMinusInfinity<double>, others = 0;
  for (int64_t i = 0; i < count; ++i) {
    target_logit += parts[i].states[row].target_logit;
    logit_sum += parts[i].states[row].logit_sum;
    top = std::max(top, parts[i].states[row].top);
  }
  top = std::max(top, target_logit);
  const auto decay = [&](int64_t i) { return std::exp(parts[i].states[row].top - top); };
  for (int64_t i = 0; i < count; ++i) others += parts[i].states[row].total * decay(i);
  const double log_total = std::log1p(others + std::expm1(target_logit - top));
  const double total = others + std::exp(target_logit - top), smoothing = args.smoothing;
  double loss = (top - target_logit) + log_total;
  if (smoothing) {
    loss = (1 - smoothing) * loss + smoothing * ((top - logit_sum / args.vocabulary) + log_total);
  }
  *static_cast<A*>(results.loss) = loss;
  A* const statistics = static_cast<A*>(results.statistics);
  statistics[kTop] = top, statistics[kLogTotal] = log_total;
  const int64_t target = args.target[tokens.begin + row];
  if (args.has_details) {
    const double lag = target_logit - top;
    double moment = std::exp(lag) > 0 ? std::exp(lag) * lag : 0;
    for (int64_t i = 0; i < count; ++i) {
      const SoftmaxState& state = parts[i].states[row];
      if (decay(i) > 0) moment += decay(i) * (state.moment + (state.top - top) * state.total);
    }
    statistics[kEntropy] = log_total - moment / total;
    statistics[kMeanLogit] = logit_sum / args.vocabulary;
    statistics[kIsArgmax] =
        !std::isnan(total) && is_argmax(target, target_logit, row, parts, count);
  }
  const A by_target =
      (smoothing - others / total) * Cap<A>(args).derivative(splat<A>(target_logit))[0];
  if (const LogitSlopes& kept = parts->kept; kept.rows.data) {
    BF16* const terms = typed<BF16>(kept.rows)[kept.places[tokens.begin + row]];
    for (int64_t i = 0; i < count; ++i) normalize(terms, parts[i], row, top, total);
    store(terms + target, splat<float>(by_target), 1);
  }
  if (!results.slope) return;

  A* const slope = static_cast<A*>(results.slope);
  const auto add = [&](const auto* from, A factor) {
    for_each_vec<A>(args.hidden, [=](int64_t k, int64_t n) {
      store(slope + k, load(slope + k, n) + load(from + k, n) * factor, n);
    });
  };
  std::fill_n(slope, args.hidden, 0);
  add(typed<const T>(args.weight)[target], by_target);
  for (int64_t i = 0; i < count; ++i) {
    const View<A> sums = typed<A>(parts[i].sums);
    add(sums[row], decay(i) / total);
    if (smoothing)
      add(sums[tokens.size() + (args.softcap ? row : 0)], -smoothing / args.vocabulary);
  }
}

}  // namespace

template <>
void softmax_part<kIsa>(const LossArgs& args, Range tokens, const LossPart& part) {
  with_product_type(
      args, [&]<class W>(W) { OnlineSoftmax<W>(args, tokens, part).run(); },
      [&] { softmax_part_bf16(args, tokens, part); });
}

template <>
void finish_token<kIsa>(const LossArgs& args, Range tokens, int64_t row, const LossPart* parts,
                        int64_t count, TokenResults results) {
  with_float(args.input.dtype,
             [&]<class T>(T) { finish<T>(args, tokens, row, parts, count, results); });
}

#endif

}  // namespace pypto_ops::cpu
