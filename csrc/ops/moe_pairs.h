// A pair is a token and one of its chosen experts. Sorted by expert, pairs make the rows of each
// expert's products, so that every matrix is read once.
#pragma once

#include <cstring>
#include <numeric>

#include "cpu/products.h"
#include "ops/table.h"

namespace pypto_ops::moe {

// A matrix for each expert, used where it lies if its rows or its columns are contiguous.
class Matrices {
 public:
  explicit Matrices(const Tensor& stack)
      : transposed_(stack.stride(1) == 1 && stack.stride(2) != 1),
        stack_(transposed_ || stack.stride(2) == 1 ? stack : stack.contiguous()) {}

  cpu::Weight of(int64_t expert) const {
    cpu::Rows rows = rows_of(stack_);
    rows.data += expert * stack_.stride(0) * stack_.element_size();
    rows.stride = stack_.stride(transposed_ ? 2 : 1) * stack_.element_size();
    return {.rows = rows, .transposed = transposed_};
  }

 private:
  bool transposed_;
  Tensor stack_;
};

class Pairs {
 public:
  Pairs() = default;
  // Each of `chosen` is one of `count` experts, and each token has `top_k` of them.
  Pairs(c10::ArrayRef<int64_t> chosen, int64_t top_k, int64_t count)
      : top_k_(top_k), starts_(count + 1), places_(chosen.size()) {
    for (int64_t pair = 0; pair < size(); ++pair) places_[pair] = starts_[chosen[pair] + 1]++;
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (int64_t pair = 0; pair < size(); ++pair) places_[pair] += starts_[chosen[pair]];
  }

  int64_t size() const { return places_.size(); }
  int64_t top_k() const { return top_k_; }
  cpu::Range rows_of(int64_t expert) const { return {starts_[expert], starts_[expert + 1]}; }

  // The row of each pair. Pairs are counted token by token.
  const int64_t* places() const { return places_.data(); }

  // Copies a pair's token into its row.
  void spread(int64_t pair, cpu::Rows tokens, const Table& to) const {
    const char* const token = tokens.data + pair / top_k_ * tokens.stride;
    std::memcpy(to.from(places_[pair]).data, token, to.rows.stride);
  }

  // Those that write `in matrix^T`, with each row's own matrix.
  std::vector<cpu::Product> products(const Table& in, const Matrices& matrices,
                                     const Table& out) const {
    std::vector<cpu::Product> products;
    for (size_t expert = 0; expert + 1 < starts_.size(); ++expert) {
      const cpu::Range rows = rows_of(expert);
      if (rows.size() == 0) continue;
      products.push_back({.x = in.from(rows.begin),
                          .weight = matrices.of(expert),
                          .out = out.from(rows.begin),
                          .rows = rows.size(),
                          .features = out.width,
                          .depth = in.width});
    }
    return products;
  }

 private:
  int64_t top_k_ = 0;
  std::vector<int64_t> starts_, places_;
};

}  // namespace pypto_ops::moe
