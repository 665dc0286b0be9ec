// Top-k and top-p, bit for bit as transformers' warpers compute them.
#include <ATen/Dispatch.h>
#include <ATen/ops/_softmax.h>

#include "cpu/shared/subnormals.h"
#include "ops/decoding/sorting.h"

namespace pypto_ops::filter_logits {

using sorting::is_below;

// ATen's softmax sums in vector lanes, of which there are at most this many.
constexpr int64_t kMostLanes = 64;

template <class T>
class Row {
 public:
  explicit Row(std::span<T> scores) : scores_(scores) {}

  // Ties with the k-th score stay.
  void keep_top(int64_t k) {
    std::vector<T> best(scores_.begin(), scores_.begin() + k);
    const auto above = [](T a, T b) { return is_below(b, a); };
    std::ranges::make_heap(best, above);
    for (const T score : scores_.subspan(k)) {
      if (score <= best.front() || !is_below(best.front(), score)) continue;
      std::ranges::pop_heap(best, above);
      best.back() = score;
      std::ranges::push_heap(best, above);
    }
    remove_below(best.front());
  }

  // Removes the least likely tokens while their probabilities sum to at most `limit`.
  void remove_tail(T limit, int64_t min_keep) {
    std::vector<T> live;
    live.reserve(scores_.size());
    std::ranges::copy_if(scores_, std::back_inserter(live), [](T s) { return s != kRemoved; });
    if (std::ssize(live) <= min_keep) return;
    sorting::sort(live);
    const int64_t dropped = tail_of(live, limit, min_keep);
    if (dropped == 0) return;
    if (live[dropped - 1] != live[dropped]) return remove_below(live[dropped]);
    const int64_t count = scores_.size() - live.size() + dropped;
    for (const int64_t token : sorting::first_indices<T>(scores_, count)) scores_[token] = kRemoved;
  }

 private:
  static constexpr T kRemoved = -std::numeric_limits<T>::infinity();

  // A subnormal probability is too small to move the cut, so it is flushed. That is safe around an
  // ATen op here, because ATen keeps the softmax of one row on this thread.
  static Tensor softmax_of(const Tensor& scores) {
    const cpu::FlushScope scope(cpu::Flush::results_and_operands);
    return at::_softmax(scores, 0, false);
  }

  void remove_below(T least) {
#pragma omp simd
    for (size_t i = 0; i < scores_.size(); ++i) {
      scores_[i] = scores_[i] < least ? kRemoved : scores_[i];
    }
  }

  // How many of the sorted `live` scores go. Rounds exactly as transformers' softmax and cumsum
  // over the whole sorted row. Removed tokens add only zeros, so just enough of them are kept to
  // put each live one in the same vector lane.
  int64_t tail_of(const std::vector<T>& live, T limit, int64_t min_keep) const {
    const int64_t absent = scores_.size() - live.size();
    const int64_t padding = std::min(absent, absent % kMostLanes + kMostLanes);
    const Tensor padded = empty({padding + std::ssize(live)}, c10::CppTypeToScalarType<T>());
    std::ranges::copy(live, std::fill_n(padded.mutable_data_ptr<T>(), padding, kRemoved));
    const Tensor probabilities = softmax_of(padded);
    const T* probability = probabilities.const_data_ptr<T>() + padding;
    int64_t count = 0;
    for (double sum = 0; count < std::ssize(live) - min_keep; ++count) {
      if (!(T(sum += probability[count]) <= limit)) break;
    }
    return count;
  }

  std::span<T> scores_;
};

Tensor forward(const Tensor& logits, double temperature, int64_t top_k, double top_p,
               int64_t min_keep) {
  float_dtype(logits, "logits");
  TORCH_CHECK(logits.dim() >= 1, "logits must have at least one axis");
  TORCH_CHECK(0 < temperature && std::isfinite(temperature),
              "temperature must be positive and finite, got ", temperature);
  TORCH_CHECK(top_k >= 0, "top_k must not be negative, got ", top_k);
  TORCH_CHECK(0 <= top_p && top_p <= 1, "top_p must be between 0 and 1, got ", top_p);
  TORCH_CHECK(min_keep >= 1, "min_keep must be at least 1, got ", min_keep);
  const at::ScalarType wide = at::promoteTypes(logits.scalar_type(), at::kFloat);
  const Tensor scores = empty(logits.sizes(), wide).copy_(logits).div_(temperature);
  const int64_t width = logits.size(-1), k = std::max(top_k, min_keep);
  AT_DISPATCH_FLOATING_TYPES(wide, "filter_logits", [&] {
    scalar_t* const first = scores.mutable_data_ptr<scalar_t>();
    const int64_t rows = width ? scores.numel() / width : 0;
    at::parallel_for(0, rows, grain(width), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        Row<scalar_t> row({first + i * width, size_t(width)});
        if (top_k > 0 && k < width) row.keep_top(k);
        if (top_p < 1) row.remove_tail(1 - top_p, min_keep);
      }
    });
  });
  return scores.to(logits.scalar_type());
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("filter_logits", forward);
}

}  // namespace pypto_ops::filter_logits
