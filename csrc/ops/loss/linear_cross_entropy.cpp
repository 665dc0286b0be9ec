#include "ops/loss/loss_head.h"

namespace pypto_ops::linear_cross_entropy {

constexpr int64_t statistics_size(bool has_details) {
  return has_details ? cpu::kIsArgmax + 1 : cpu::kEntropy;
}

// Fills the three results. With `keeps_logits`, each row of `slope` has the gradient with respect
// to the logits after that with respect to the input.
void compute_losses(const Kept& kept, const Tensor& losses, const Tensor& statistics,
                    const Tensor& slope, bool keeps_logits) {
  const cpu::LossArgs& args = kept.args;
  const at::ScalarType wide = losses.scalar_type();
  const int64_t hidden = slope.size(-1) - (keeps_logits ? args.vocabulary : 0);
  const int64_t block = at::divup(args.tokens, at::divup(args.tokens, args.held_rows));
  const std::vector<cpu::Range> ranges = split_vocabulary(args, block);
  const int64_t count = std::ssize(ranges);
  const Tensor sums = empty({count, block + cpu::smoothing_rows(args, block), hidden}, wide);
  const Tensor by_token = slope.view({losses.numel(), slope.size(-1)});
  const Tensor wide_slope = keeps_logits ? empty({block, hidden}, wide) : by_token;
  const cpu::LogitSlopes by_logits{
      keeps_logits ? rows_of(by_token.narrow(1, hidden, args.vocabulary)) : cpu::Rows{},
      kept.places.data()};
  std::vector<cpu::SoftmaxState> states(count * block);
  std::vector<Tensor> tops;
  std::vector<cpu::LossPart> parts;
  for (int64_t i = 0; i < count; ++i) {
    tops.push_back(empty(
        {block, keeps_logits ? at::divup(ranges[i].size(), cpu::kVocabularyBlock) : 0}, wide));
    parts.push_back({ranges[i], &states[i * block], hidden ? rows_of(sums[i]) : cpu::Rows{},
                     by_logits, rows_of(tops[i])});
  }
  const auto row_of = [](const Tensor& result, int64_t size, int64_t row) -> void* {
    char* const data = static_cast<char*>(result.mutable_data_ptr());
    return size ? data + row * size * result.element_size() : nullptr;
  };
  for (int64_t first = 0; first < args.tokens; first += block) {
    const cpu::Range tokens{first, std::min(args.tokens, first + block)};
    parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) PYPTO_LOOP(softmax_part)(args, tokens, parts[i]);
    });
    parallel_for(
        0, tokens.size(), grain(count * args.hidden + slope.size(-1)),
        [&](int64_t begin, int64_t end) {
          for (int64_t row = begin; row < end; ++row) {
            const int64_t place = kept.places[first + row];
            const cpu::TokenResults results{row_of(losses, 1, place),
                                            row_of(statistics, statistics.size(-1), place),
                                            row_of(wide_slope, hidden, keeps_logits ? row : place)};
            PYPTO_LOOP(finish_token)(args, tokens, row, parts.data(), count, results);
            if (keeps_logits) {
              std::copy_n(static_cast<float*>(results.slope), hidden,
                          static_cast<at::BFloat16*>(row_of(slope, slope.size(-1), place)));
            }
          }
        });
  }
}

std::tuple<Tensor, Tensor, Tensor> forward(const Tensor& input, const Tensor& weight,
                                           const Tensor& target, const OptionalTensor& bias,
                                           int64_t ignore_index, double label_smoothing,
                                           std::optional<double> softcap, bool with_slope,
                                           double scale, bool with_details, bool keeps_logits) {
  const Head head{input, weight, target, bias, ignore_index, label_smoothing, softcap, scale};
  head.check();
  TORCH_CHECK(!keeps_logits || (input.scalar_type() == at::kBFloat16 && label_smoothing == 0),
              "keeps_logits needs bf16 and no label_smoothing");
  Kept kept(head);
  kept.args.has_details = with_details;
  const int64_t slope_size =
      (with_slope ? weight.size(1) : 0) + (keeps_logits ? weight.size(0) : 0);
  const auto make = kept.is_all ? empty : zeros;
  const Tensor losses = make(target.sizes(), head.wide());
  const Tensor statistics = make(head.rows_of_size(statistics_size(with_details)), head.wide());
  const Tensor slope =
      make(head.rows_of_size(slope_size), keeps_logits ? at::kBFloat16 : head.wide());
  if (kept.args.tokens > 0) {
    run_flushing({input, weight, Factor::term(bias), softcap.value_or(1), scale}, {losses, slope},
                 [&] { compute_losses(kept, losses, statistics, slope, keeps_logits); });
  }
  return {losses, statistics, slope};
}

// The forward's statistics and the details' gradients, for the tokens that are not ignored.
class SavedStatistics {
 public:
  static void check(const Head& head, const Tensor& statistics,
                    const OptionalTensor& grad_details) {
    const bool has_details =
        grad_details || (statistics.dim() > 0 && statistics.size(-1) == statistics_size(true));
    check_dtype(statistics, "statistics", head.wide());
    check_shape(statistics, "statistics", head.rows_of_size(statistics_size(has_details)));
    if (!grad_details) return;
    check_dtype(*grad_details, "grad_details", head.wide());
    check_shape(*grad_details, "grad_details", head.rows_of_size(2));
  }

  SavedStatistics(const Kept& kept, const Tensor& statistics, const OptionalTensor& grad_details) {
    const auto column = [&](const Tensor& table, int64_t index) {
      columns_.push_back(kept.select(table.select(-1, index).reshape({-1})).contiguous());
      return columns_.back().const_data_ptr();
    };
    gradients.top = column(statistics, cpu::kTop);
    gradients.log_total = column(statistics, cpu::kLogTotal);
    if (!grad_details) return;
    gradients.entropy = column(statistics, cpu::kEntropy);
    gradients.grad_entropy = column(*grad_details, 0);
    gradients.grad_mean = column(*grad_details, 1);
  }

  cpu::LossGradients gradients{};

 private:
  std::vector<Tensor> columns_;
};

std::tuple<Tensor, Tensor> backward(const Tensor& grad, const Tensor& statistics,
                                    const Tensor& input, const Tensor& weight, const Tensor& target,
                                    const OptionalTensor& bias, int64_t ignore_index,
                                    double label_smoothing, std::optional<double> softcap,
                                    bool frozen, double scale, const OptionalTensor& grad_details,
                                    const OptionalTensor& logit_slope) {
  const Head head{input, weight, target, bias, ignore_index, label_smoothing, softcap, scale};
  head.check();
  check_dtype(grad, "grad", head.wide());
  check_shape(grad, "grad", target.sizes());
  SavedStatistics::check(head, statistics, grad_details);
  if (logit_slope) {
    TORCH_CHECK(input.scalar_type() == at::kBFloat16 && !grad_details,
                "logit_slope needs bf16 and no grad_details");
    check_dtype(*logit_slope, "logit_slope", at::kBFloat16);
    check_shape(*logit_slope, "logit_slope", head.rows_of_size(weight.size(0)));
  }
  const Kept kept(head);
  const cpu::LossArgs& args = kept.args;
  const Tensor grad_weight =
      empty({frozen ? 0 : args.vocabulary, args.hidden}, input.scalar_type());
  const Tensor grad_bias = empty({bias ? args.vocabulary : 0}, head.wide());
  if (args.tokens == 0 || grad_weight.numel() + grad_bias.numel() == 0) {
    return {grad_weight.zero_(), grad_bias.zero_().to(input.scalar_type())};
  }

  const Tensor grads = kept.select(grad.reshape({-1})).contiguous();
  const Tensor by_logits =
      logit_slope ? as_dense_rows(logit_slope->reshape({-1, args.vocabulary})) : Tensor();
  const SavedStatistics known(kept, statistics, grad_details);
  cpu::LossGradients gradients = known.gradients;
  gradients.grad = grads.const_data_ptr();
  gradients.kept = {rows_of(by_logits), kept.places.data()};
  gradients.weight = grad_weight.numel() ? rows_of(grad_weight) : cpu::Rows{};
  gradients.bias = bias ? grad_bias.mutable_data_ptr() : nullptr;
  const std::vector<cpu::Range> ranges = split_vocabulary(args, args.tokens);
  const auto run = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) PYPTO_LOOP(weight_gradients)(args, ranges[i], gradients);
  };
  run_flushing({grads, grad_details, input, weight, Factor::term(bias), Factor::term(statistics),
                Factor::term(logit_slope), softcap.value_or(1), scale},
               {grad_weight, grad_bias}, [&] { parallel_for(0, std::ssize(ranges), 1, run); });
  return {grad_weight, grad_bias.to(input.scalar_type())};
}

Tensor details_backward(const Tensor& grad_details, const Tensor& statistics, const Tensor& input,
                        const Tensor& weight, const Tensor& target, const OptionalTensor& bias,
                        int64_t ignore_index, double label_smoothing, std::optional<double> softcap,
                        double scale) {
  const Head head{input, weight, target, bias, ignore_index, label_smoothing, softcap, scale};
  head.check();
  SavedStatistics::check(head, statistics, grad_details);
  const Kept kept(head);
  const cpu::LossArgs& args = kept.args;
  if (input.numel() == 0) return empty(input.sizes(), head.wide());
  const SavedStatistics known(kept, statistics, grad_details);
  const Tensor rows = empty({args.tokens, args.hidden}, head.wide());
  const auto run = [&](int64_t begin, int64_t end) {
    PYPTO_LOOP(token_gradients)(args, {begin, end}, known.gradients, rows_of(rows));
  };
  run_flushing({grad_details, input, weight, Factor::term(bias), Factor::term(statistics),
                softcap.value_or(1), scale},
               {rows},
               [&] { parallel_for(0, args.tokens, grain(args.vocabulary * args.hidden), run); });
  return kept.spread(rows, target.numel()).view(input.sizes());
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("_linear_cross_entropy", forward);
  m.impl("_linear_cross_entropy_backward", backward);
  m.impl("_linear_log_probs_backward", details_backward);
}

}  // namespace pypto_ops::linear_cross_entropy
