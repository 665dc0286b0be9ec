// A pair is a token and one of its chosen experts. Sorted by expert, pairs make the rows of each
// expert's products, so that every matrix is read once.
#pragma once

#include <cstring>
#include <numeric>

#include "ops/experts/moe_stacks.h"
#include "ops/shared/table.h"

namespace pypto_ops::moe {

class Pairs {
 public:
  Pairs() = default;
  // Each token has `top_k` of `chosen`. Each is one of `count` experts, or else `count` for another
  // rank's, whose pair gets no row.
  Pairs(c10::ArrayRef<int64_t> chosen, int64_t top_k, int64_t count)
      : top_k_(top_k), starts_(count + 1), places_(chosen.size()) {
    for (int64_t pair = 0; pair < size(); ++pair) {
      places_[pair] = chosen[pair] == count ? -1 : starts_[chosen[pair] + 1]++;
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (int64_t pair = 0; pair < size(); ++pair) {
      if (places_[pair] >= 0) places_[pair] += starts_[chosen[pair]];
    }
  }

  int64_t size() const { return places_.size(); }
  int64_t rows() const { return starts_.back(); }
  int64_t top_k() const { return top_k_; }
  cpu::Range rows_of(int64_t expert) const { return {starts_[expert], starts_[expert + 1]}; }
  int64_t expert_of(int64_t row) const {
    return std::ranges::upper_bound(starts_, row) - starts_.begin() - 1;
  }

  // The row of each pair, or -1. Pairs are counted token by token.
  const int64_t* places() const { return places_.data(); }

  // Copies a pair's token into its row.
  void spread(int64_t pair, cpu::Rows tokens, const Table& to) const {
    if (places_[pair] < 0) return;
    const char* const token = tokens.data + pair / top_k_ * tokens.stride;
    std::memcpy(to.from(places_[pair]).data, token, to.rows.stride);
  }

  // The products that apply each row's own expert, or with `backward` give the row's gradient.
  std::vector<cpu::Product> products(const Table& in, const LinearLayer& stack, const Table& out,
                                     bool backward = false) const {
    std::vector<cpu::Product> products;
    for (size_t expert = 0; expert + 1 < starts_.size(); ++expert) {
      const cpu::Range rows = rows_of(expert);
      if (rows.size() == 0) continue;
      cpu::Product& product = products.emplace_back(stack.product(expert, backward));
      product.x = in.from(rows.begin), product.out = out.from(rows.begin);
      product.rows = rows.size(), product.features = out.width, product.depth = in.width;
    }
    return products;
  }

 private:
  int64_t top_k_ = 0;
  std::vector<int64_t> starts_, places_;
};

}  // namespace pypto_ops::moe
