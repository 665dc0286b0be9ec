// The loss of a linear layer's logits, a block of them at a time.
#pragma once

#include "cpu/products/products.h"

namespace pypto_ops::cpu {

// Only the tokens that count. A "wide" operand is fp32, or fp64 if the input is.
struct LossArgs {
  Rows input, weight;
  const void* bias;  // Wide, and optional.
  const int64_t* target;
  int64_t tokens, words, hidden;
  double smoothing, softcap;  // Zero for none.
  double scale;               // Of the logits, before their cap.
  bool has_details;
  int64_t held_rows;  // The most tokens, or in the backward words, that a thread holds.
};

// What some of the words tell of one token. `top` and `total` leave its target out, so that the
// share of all other words stays accurate when the target's is nearly 1.
struct Tally {
  double top;           // The largest logit.
  double total;         // The sum of exp(logit - top).
  double target_logit;  // Zero if the target is not among the words.
  double logit_sum;
  // For the details:
  double moment;       // The sum of exp(logit - top) (logit - top).
  double earlier_top;  // `top` for the words before the target, if that is among them.
};

// The columns of a token's statistics. The last three are its details.
enum Statistic { kTop, kLogTotal, kEntropy, kMeanLogit, kIsArgmax };

// Each token's gradient by its logits, in bf16. Its row is number `places[token]`.
struct LogitSlopes {
  Rows rows;
  const int64_t* places;
};

// A sweep takes the words in blocks of this many.
constexpr int64_t kWordBlock = 256;

// What a range of words gives for a block of tokens. For a slope, `sums` has wide rows: for each
// token, the weight's rows summed with the terms of `total` and the cap's derivative. Then come
// `even_rows`, summed with that derivative alone. If there are `kept` slopes, the terms are left in
// them too, and `tops` has a row for each token with what its top was in each block of words.
struct LossPart {
  Range words;
  Tally* tallies;
  Rows sums;
  LogitSlopes kept;
  Rows tops;
};

// Smoothing adds a term that is the same for all words, and without a cap for all tokens too.
inline int64_t even_rows(const LossArgs& args, int64_t tokens) {
  return args.smoothing == 0 ? 0 : args.softcap == 0 ? 1 : tokens;
}

// Where one token's wide results go. `slope` is optional.
struct TokenResults {
  void *loss, *statistics, *slope;
};

// The pointers are to wide numbers, one for each token. The last three are optional, together.
struct LossGradients {
  const void *grad, *top, *log_total, *entropy, *grad_entropy, *grad_mean;
  LogitSlopes kept;  // Optional. They spare computing the logits again.
  Rows weight;       // Either result is optional.
  void* bias;        // Wide.
};

// Tallies the words of `part` for at most `held_rows` tokens.
template <Isa>
void tally_words(const LossArgs& args, Range tokens, const LossPart& part);

// Merges `count` parts, which cover the words, into the results of the token at `row` of `tokens`.
template <Isa>
void finish_token(const LossArgs& args, Range tokens, int64_t row, const LossPart* parts,
                  int64_t count, TokenResults results);

// Writes the gradients of these words. Each is summed over all tokens before it is rounded.
template <Isa>
void word_gradients(const LossArgs& args, Range words, const LossGradients& gradients);

// Writes the wide gradients of these tokens' inputs through their details, to rows of `out`.
template <Isa>
void token_gradients(const LossArgs& args, Range tokens, const LossGradients& gradients, Rows out);

// What the three sweeps call for bf16 on Extension::bf16_dots.
void tally_words_bf16(const LossArgs& args, Range tokens, const LossPart& part);
void word_gradients_bf16(const LossArgs& args, Range words, const LossGradients& gradients);
void token_gradients_bf16(const LossArgs& args, Range tokens, const LossGradients& gradients,
                          Rows out);

}  // namespace pypto_ops::cpu
