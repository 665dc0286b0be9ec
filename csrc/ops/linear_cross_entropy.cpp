#include "cpu/linear_cross_entropy.h"

#include <cfloat>

#include "ops/flushing.h"
#include "ops/products.h"

namespace pypto_ops::linear_cross_entropy {

// The arguments that the forward and the backward share.
struct Head {
  const Tensor &input, &weight, &target;
  const OptionalTensor& bias;
  int64_t ignore_index;
  double label_smoothing;
  std::optional<double> softcap;

  at::ScalarType wide() const { return c10::promoteTypes(input.scalar_type(), at::kFloat); }

  // Logits are divided by the cap, so a huge one makes them subnormal.
  Factor inverse_cap() const { return 1 / softcap.value_or(1); }

  // The shape of a result that has a row of this size for each token.
  at::DimVector rows_of_size(int64_t size) const {
    at::DimVector shape(input.sizes());
    shape.back() = size;
    return shape;
  }

  void check() const {
    float_dtype(input, "input");
    check_dtype(weight, "weight", input.scalar_type());
    TORCH_CHECK(weight.dim() == 2 && weight.size(0) > 0,
                "weight must have shape [words, hidden], with a word, got ", weight.sizes());
    TORCH_CHECK(input.dim() >= 1 && input.size(-1) == weight.size(1),
                "input must have shape [..., ", weight.size(1), "] to match weight, got ",
                input.sizes());
    check_dtype(target, "target", at::kLong);
    check_shape(target, "target", input.sizes().slice(0, input.dim() - 1));
    if (bias) {
      check_dtype(*bias, "bias", input.scalar_type());
      check_shape(*bias, "bias", {weight.size(0)});
    }
    TORCH_CHECK(0 <= label_smoothing && label_smoothing <= 1,
                "label_smoothing must be from 0 to 1, got ", label_smoothing);
    TORCH_CHECK(!softcap || (FLT_MIN <= *softcap && *softcap <= FLT_MAX),
                "softcap must be positive and finite, got ", *softcap);
  }
};

// Each thread keeps sums for all the rows that it holds, so many threads hold fewer each. The other
// operand is packed once for that many rows.
int64_t held_rows() {
  return std::clamp(8192 / at::get_num_threads(), 128, 1024);
}

// The operands, with only the tokens that count.
class Kept {
 public:
  explicit Kept(const Head& head) {
    const Tensor all = head.target.contiguous();
    const int64_t* const targets = all.const_data_ptr<int64_t>();
    const int64_t words = head.weight.size(0), hidden = head.weight.size(1), count = all.numel();
    for (int64_t i = 0; i < count; ++i) {
      if (targets[i] == head.ignore_index) continue;
      TORCH_CHECK(0 <= targets[i] && targets[i] < words, "target must be from 0 to ", words - 1,
                  " or the ignore_index of ", head.ignore_index, ", got ", targets[i]);
      places.push_back(i);
      target.push_back(targets[i]);
    }
    is_all = std::ssize(places) == count;
    input = as_dense_rows(select(head.input.reshape({count, hidden})));
    weight = as_dense_rows(head.weight);
    if (head.bias) bias = head.bias->to(head.wide()).contiguous();
    args = {.input = rows_of(input),
            .weight = rows_of(weight),
            .bias = head.bias ? bias.const_data_ptr() : nullptr,
            .target = target.data(),
            .tokens = std::ssize(places),
            .words = words,
            .hidden = hidden,
            .smoothing = head.label_smoothing,
            .softcap = head.softcap.value_or(0),
            .held_rows = held_rows()};
  }

  // Their part of a tensor whose first axis has all the tokens.
  Tensor select(const Tensor& all) const {
    if (is_all) return all;
    const Tensor index = empty({std::ssize(places)}, at::kLong);
    std::copy(places.begin(), places.end(), index.mutable_data_ptr<int64_t>());
    return all.index_select(0, index);
  }

  cpu::LossArgs args;
  std::vector<int64_t> places;
  bool is_all;

 private:
  std::vector<int64_t> target;
  Tensor input, weight, bias;
};

// Threads share the words in whole strips of the products.
constexpr int64_t kWordStep = 64;

// Cuts the words into a range for each thread that so many tokens are worth.
std::vector<cpu::Range> share_words(const cpu::LossArgs& args, int64_t tokens) {
  const int64_t steps = at::divup(args.words, kWordStep);
  const int64_t worth = steps / grain(tokens * args.hidden);
  const int64_t count = std::clamp<int64_t>(worth, 1, at::get_num_threads());
  std::vector<cpu::Range> ranges;
  for (int64_t i = 0; i < count; ++i) {
    ranges.push_back(
        {steps * i / count * kWordStep, std::min(args.words, steps * (i + 1) / count * kWordStep)});
  }
  return ranges;
}

std::tuple<Tensor, Tensor, Tensor> forward(const Tensor& input, const Tensor& weight,
                                           const Tensor& target, const OptionalTensor& bias,
                                           int64_t ignore_index, double label_smoothing,
                                           std::optional<double> softcap, bool with_slope) {
  const Head head{input, weight, target, bias, ignore_index, label_smoothing, softcap};
  head.check();
  const Kept kept(head);
  const cpu::LossArgs& args = kept.args;
  const int64_t slope_size = with_slope ? args.hidden : 0;
  const Tensor losses = empty(target.sizes(), head.wide());
  const Tensor statistics = empty(head.rows_of_size(2), head.wide());
  const Tensor slope = empty(head.rows_of_size(slope_size), head.wide());
  if (!kept.is_all) losses.zero_(), statistics.zero_(), slope.zero_();
  if (args.tokens == 0) return {losses, statistics, slope};

  const MayFlush flush({input, weight, head.inverse_cap()});
  const int64_t block = at::divup(args.tokens, at::divup(args.tokens, args.held_rows));
  const std::vector<cpu::Range> ranges = share_words(args, block);
  const int64_t count = std::ssize(ranges);
  const Tensor sums = empty({count, block + cpu::even_rows(args, block), slope_size}, head.wide());
  std::vector<cpu::Tally> tallies(count * block);
  std::vector<cpu::LossPart> parts;
  for (int64_t i = 0; i < count; ++i) {
    parts.push_back({ranges[i], &tallies[i * block], slope_size ? rows_of(sums[i]) : cpu::Rows{}});
  }
  const auto of_token = [&](const Tensor& result, int64_t size, int64_t token) -> void* {
    char* const data = static_cast<char*>(result.mutable_data_ptr());
    return size ? data + kept.places[token] * size * result.element_size() : nullptr;
  };
  for (int64_t first = 0; first < args.tokens; first += block) {
    const cpu::Range tokens{first, std::min(args.tokens, first + block)};
    parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) PYPTO_LOOP(tally_words)(args, tokens, parts[i]);
    });
    parallel_for(0, tokens.size(), grain(count * args.hidden), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t token = first + row;
        const cpu::TokenResults results{of_token(losses, 1, token), of_token(statistics, 2, token),
                                        of_token(slope, slope_size, token)};
        PYPTO_LOOP(finish_token)(args, tokens, row, parts.data(), count, results);
      }
    });
  }
  return {losses, statistics, slope};
}

std::tuple<Tensor, Tensor> backward(const Tensor& grad, const Tensor& statistics,
                                    const Tensor& input, const Tensor& weight, const Tensor& target,
                                    const OptionalTensor& bias, int64_t ignore_index,
                                    double label_smoothing, std::optional<double> softcap,
                                    bool frozen) {
  const Head head{input, weight, target, bias, ignore_index, label_smoothing, softcap};
  head.check();
  check_dtype(grad, "grad", head.wide());
  check_shape(grad, "grad", target.sizes());
  check_dtype(statistics, "statistics", head.wide());
  check_shape(statistics, "statistics", head.rows_of_size(2));
  const Kept kept(head);
  const cpu::LossArgs& args = kept.args;
  const Tensor grad_weight = empty({frozen ? 0 : args.words, args.hidden}, input.scalar_type());
  const Tensor grad_bias = empty({bias ? args.words : 0}, head.wide());
  if (args.tokens == 0) return {grad_weight.zero_(), grad_bias.zero_().to(input.scalar_type())};

  const Tensor grads = kept.select(grad.reshape({-1})).contiguous();
  const Tensor pairs = kept.select(statistics.reshape({-1, 2}));
  const Tensor top = pairs.select(1, 0).contiguous(), log_total = pairs.select(1, 1).contiguous();
  const cpu::LossGradients gradients{
      .grad = grads.const_data_ptr(),
      .top = top.const_data_ptr(),
      .log_total = log_total.const_data_ptr(),
      .weight = grad_weight.numel() ? rows_of(grad_weight) : cpu::Rows{},
      .bias = bias ? grad_bias.mutable_data_ptr() : nullptr};
  const MayFlush flush({grads, input, head.inverse_cap()});
  const std::vector<cpu::Range> ranges = share_words(args, args.tokens);
  parallel_for(0, std::ssize(ranges), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) PYPTO_LOOP(word_gradients)(args, ranges[i], gradients);
  });
  return {grad_weight, grad_bias.to(input.scalar_type())};
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("_linear_cross_entropy", forward);
  m.impl("_linear_cross_entropy_backward", backward);
}

}  // namespace pypto_ops::linear_cross_entropy
