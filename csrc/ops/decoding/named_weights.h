// Finds the weights of one of `decoder_layers`' layers by their names.
#pragma once

#include "ops/decoding/blocks.h"

namespace pypto_ops::decoder_layers {

// Splits `text` at white space.
inline c10::SmallVector<std::string_view, 32> split_names(std::string_view text) {
  const auto is_space = [](char c) { return c == ' ' || ('\t' <= c && c <= '\r'); };
  c10::SmallVector<std::string_view, 32> names;
  for (auto end = text.begin();;) {
    const auto begin = std::find_if_not(end, text.end(), is_space);
    if (begin == text.end()) return names;
    names.emplace_back(begin, end = std::find_if(begin, text.end(), is_space));
  }
}

class NamedWeights {
 public:
  // `tensors` has one for each name, and must outlive this.
  NamedWeights(c10::ArrayRef<std::string_view> names, const Tensor* tensors)
      : names_(names.begin(), names.end()), tensors_(tensors) {}

  bool has(std::string_view name) const { return std::ranges::count(names_, name); }

  // Each of these takes a name off the list.

  OptionalTensor optional(std::string_view prefix, std::string_view rest = {}) {
    for (std::string_view& name : names_) {
      if (name.size() == prefix.size() + rest.size() && name.starts_with(prefix) &&
          name.ends_with(rest)) {
        name = {};
        return tensors_[&name - names_.data()];
      }
    }
    return std::nullopt;
  }

  Tensor tensor(std::string_view prefix, std::string_view rest = {}) {
    OptionalTensor found = optional(prefix, rest);
    TORCH_CHECK(found, "names lacks ", prefix, rest);
    return *std::move(found);
  }

  Operands operands(std::string_view prefix) {
    Operands found{tensor(prefix, "weight"), optional(prefix, "scale"),
                   optional(prefix, "zero_point"), optional(prefix, "bias"),
                   optional(prefix, "input_scale")};
    if (found.scale && found.scale->numel() == 1 && found.weight.dim() == 2) {
      found.scale = found.scale->as_strided({found.weight.size(0), 1}, {0, 1});
    }
    return found;
  }

  // The experts have no biases here.
  Operands stack(std::string_view prefix) {
    return {tensor(prefix, "weight"),
            optional(prefix, "scale"),
            optional(prefix, "zero_point"),
            {},
            optional(prefix, "input_scale")};
  }

  std::optional<Operands> optional_operands(const std::string& prefix) {
    return has(prefix + "weight") ? std::optional(operands(prefix)) : std::nullopt;
  }

  void check_all_are_taken() const {
    for (const std::string_view name : names_) {
      TORCH_CHECK(name.empty(), "names has ", name, ", for which the layer has no use");
    }
  }

 private:
  c10::SmallVector<std::string_view, 32> names_;
  const Tensor* tensors_;
};

}  // namespace pypto_ops::decoder_layers
