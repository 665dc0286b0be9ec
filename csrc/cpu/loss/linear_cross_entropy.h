// The cross entropy of a linear layer's logits, which are computed a block at a time.
#pragma once

#include "cpu/products/products.h"

namespace pypto_ops::cpu {

// Ignored tokens have been removed. A "wide" operand is fp32, or fp64 if the input is.
struct LossArgs {
  Rows input, weight;
  const void* bias;  // Wide, and optional.
  const int64_t* target;
  int64_t tokens, vocabulary, hidden;
  double smoothing, softcap;  // Zero for none.
  double scale;               // Of the logits, before their cap.
  bool has_details;
  int64_t held_rows;  // The most tokens, or in backward rows of the weight, that a thread holds.
};

// One token's softmax statistics over a part of the vocabulary. `top` and `total` leave out the
// target, so that the other entries' probability stays accurate when the target's is nearly 1.
struct SoftmaxState {
  double top;           // The largest logit.
  double total;         // The sum of exp(logit - top).
  double target_logit;  // Zero if the target is not in this part.
  double logit_sum;
  // For the details:
  double moment;       // The sum of exp(logit - top) (logit - top).
  double earlier_top;  // `top` for the entries before the target, if that is in this part.
};

// The columns of a token's statistics. The last three are its details.
enum Statistic { kTop, kLogTotal, kEntropy, kMeanLogit, kIsArgmax };

// The gradient of each token's loss with respect to its logits, in bf16. Its row is number
// `places[token]`.
struct LogitSlopes {
  Rows rows;
  const int64_t* places;
};

// The vocabulary is processed in blocks of this size.
constexpr int64_t kVocabularyBlock = 256;

// The partial results of a block of tokens over a range of the vocabulary.
//
// A "slope" is the gradient of a token's own loss, which the forward computes and the backward only
// scales. For the slope of the input, `sums` has a wide row for each token: the sum of the weight's
// rows, each times its exp(logit - top) and the cap's derivative. `smoothing_rows` follow, which
// are summed with that derivative alone. If the logits' slopes are `kept`, the same factors are
// stored there, and `tops` has each token's running `top` at each block of the vocabulary.
struct LossPart {
  Range entries;
  SoftmaxState* states;
  Rows sums;
  LogitSlopes kept;
  Rows tops;
};

// Smoothing adds a term that is the same for the whole vocabulary, and without a cap for all tokens
// too.
inline int64_t smoothing_rows(const LossArgs& args, int64_t tokens) {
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

// Computes `part` for at most `held_rows` tokens.
template <Isa>
void softmax_part(const LossArgs& args, Range tokens, const LossPart& part);

// Merges `count` parts, which cover the vocabulary, into the results of the token at `row` of
// `tokens`.
template <Isa>
void finish_token(const LossArgs& args, Range tokens, int64_t row, const LossPart* parts,
                  int64_t count, TokenResults results);

// Writes these rows of the weight's and the bias's gradients. Each is summed over all tokens before
// it is rounded.
template <Isa>
void weight_gradients(const LossArgs& args, Range entries, const LossGradients& gradients);

// Writes to `out` the wide gradients that the entropy and the mean logit give these tokens' inputs.
template <Isa>
void token_gradients(const LossArgs& args, Range tokens, const LossGradients& gradients, Rows out);

// The same loops for bf16 on Extension::bf16_dots.
void softmax_part_bf16(const LossArgs& args, Range tokens, const LossPart& part);
void weight_gradients_bf16(const LossArgs& args, Range entries, const LossGradients& gradients);
void token_gradients_bf16(const LossArgs& args, Range tokens, const LossGradients& gradients,
                          Rows out);

}  // namespace pypto_ops::cpu
