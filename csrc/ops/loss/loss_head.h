// The checked operands of the loss of a linear layer's logits.
#pragma once

#include <cfloat>

#include "cpu/loss/linear_cross_entropy.h"
#include "ops/products/products.h"
#include "ops/shared/flushing.h"

namespace pypto_ops::linear_cross_entropy {

// The arguments that the forward and the backward share.
struct Head {
  const Tensor &input, &weight, &target;
  const OptionalTensor& bias;
  int64_t ignore_index;
  double label_smoothing;
  std::optional<double> softcap;
  double scale;

  at::ScalarType wide() const { return c10::promoteTypes(input.scalar_type(), at::kFloat); }

  // The shape of a result that has a row of this size for each token.
  at::DimVector rows_of_size(int64_t size) const { return with_last_size(input, size); }

  void check() const {
    float_dtype(input, "input");
    check_dtype(weight, "weight", input.scalar_type());
    TORCH_CHECK(weight.dim() == 2 && weight.size(0) > 0,
                "weight must have shape [vocabulary, hidden], with at least one row, got ",
                weight.sizes());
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
    checked_softcap(softcap);
    TORCH_CHECK(FLT_MIN <= scale && scale <= FLT_MAX, "scale must be positive and finite, got ",
                scale);
  }
};

// Each thread keeps sums for all the rows that it holds, so many threads hold fewer each. The other
// operand is packed once for that many rows.
inline int64_t held_rows() {
  return std::clamp(8192 / at::get_num_threads(), 128, 1024);
}

// The operands, without the ignored tokens.
class Kept {
 public:
  explicit Kept(const Head& head) {
    const Tensor all = head.target.contiguous();
    const int64_t* const targets = all.const_data_ptr<int64_t>();
    const int64_t vocabulary = head.weight.size(0), hidden = head.weight.size(1),
                  count = all.numel();
    for (int64_t i = 0; i < count; ++i) {
      if (targets[i] == head.ignore_index) continue;
      TORCH_CHECK(0 <= targets[i] && targets[i] < vocabulary, "target must be from 0 to ",
                  vocabulary - 1, " or the ignore_index of ", head.ignore_index, ", got ",
                  targets[i]);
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
            .vocabulary = vocabulary,
            .hidden = hidden,
            .smoothing = head.label_smoothing,
            .softcap = head.softcap.value_or(0),
            .scale = head.scale,
            .held_rows = held_rows()};
  }

  // The kept tokens' part of a tensor whose first axis has all the tokens.
  Tensor select(const Tensor& all) const { return is_all ? all : all.index_select(0, index()); }

  // The kept tokens' rows among `count`, with zeros for the rest.
  Tensor spread(const Tensor& rows, int64_t count) const {
    return is_all ? rows
                  : zeros({count, rows.size(1)}, rows.scalar_type()).index_copy_(0, index(), rows);
  }

  cpu::LossArgs args;
  std::vector<int64_t> places;
  bool is_all;

 private:
  Tensor index() const {
    const Tensor made = empty({std::ssize(places)}, at::kLong);
    std::copy(places.begin(), places.end(), made.mutable_data_ptr<int64_t>());
    return made;
  }

  std::vector<int64_t> target;
  Tensor input, weight, bias;
};

// Threads share the vocabulary in whole strips of the products.
constexpr int64_t kVocabularyStep = 64;

// Cuts the vocabulary into a range for each thread. Few tokens get fewer threads.
inline std::vector<cpu::Range> split_vocabulary(const cpu::LossArgs& args, int64_t tokens) {
  const int64_t steps = at::divup(args.vocabulary, kVocabularyStep);
  const int64_t worth = steps / grain(tokens * args.hidden);
  const int64_t count = std::clamp<int64_t>(worth, 1, at::get_num_threads());
  std::vector<cpu::Range> ranges;
  for (int64_t i = 0; i < count; ++i) {
    ranges.push_back({steps * i / count * kVocabularyStep,
                      std::min(args.vocabulary, steps * (i + 1) / count * kVocabularyStep)});
  }
  return ranges;
}

}  // namespace pypto_ops::linear_cross_entropy
