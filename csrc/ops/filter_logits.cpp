// Top-k and top-p by selection. As a rule, only the few tokens near the cut are sorted.
#include <ATen/Dispatch.h>
#include <ATen/ops/_softmax.h>

#include <numeric>
#include <span>

#include "cpu/subnormals.h"
#include "ops/common.h"

namespace pypto_ops::filter_logits {

// More candidates than this are first put into buckets.
constexpr size_t kMostSorted = 2048;
// A bucket spans a sixteenth of a nat, and the last takes all that is less likely still.
constexpr int kBuckets = 1024, kBucketsPerNat = 16;
// ATen's softmax sums in vector lanes, of which there are between these many.
constexpr int64_t kFewestLanes = 2, kMostLanes = 64;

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
    std::ranges::copy_if(scores_, std::back_inserter(live), [](T s) { return s != kRemoved; });
    if (std::ssize(live) <= min_keep) return;
    const auto quick = live.size() > kMostSorted ? cut_by_buckets(limit, min_keep) : std::nullopt;
    const Cut cut = quick ? *quick : cut_by_sorting(live, limit, min_keep);
    if (cut.splits_a_tie) {
      // torch's sort is not stable, so only it can tell which of equal tokens transformers drops.
      const Tensor order = std::get<1>(as_tensor(scores_).sort());
      const int64_t* tokens = order.const_data_ptr<int64_t>();
      for (int64_t i = 0; i < std::ssize(scores_) - cut.kept; ++i) scores_[tokens[i]] = kRemoved;
    } else {
      remove_below(cut.least);
    }
  }

 private:
  static constexpr T kRemoved = -std::numeric_limits<T>::infinity();

  struct Cut {
    int64_t kept;
    T least;
    bool splits_a_tie;
  };

  // As in torch.sort, NaN is the largest.
  static bool is_below(T a, T b) { return a < b || (a == a && b != b); }

  static Tensor as_tensor(std::span<const T> values) {
    Tensor copy = empty({std::ssize(values)}, c10::CppTypeToScalarType<T>());
    std::ranges::copy(values, copy.mutable_data_ptr<T>());
    return copy;
  }

  // A subnormal share is too small to move the cut, so it is flushed. That is safe around an ATen
  // op here, because ATen keeps the softmax of one row on this thread.
  static Tensor shares_of(std::span<const T> scores) {
    const cpu::SubnormalsAsZero zero;
    return at::_softmax(as_tensor(scores), 0, false);
  }

  void remove_below(T least) {
#pragma omp simd
    for (size_t i = 0; i < scores_.size(); ++i) {
      scores_[i] = scores_[i] < least ? kRemoved : scores_[i];
    }
  }

  // Rounds exactly as transformers' softmax and cumsum over the whole sorted row. Removed tokens
  // add only zeros, so just enough of them are kept to put each live one in the same vector lane.
  Cut cut_by_sorting(std::vector<T>& live, T limit, int64_t min_keep) const {
    std::ranges::sort(live, is_below);
    const int64_t absent = scores_.size() - live.size();
    const int64_t padding = std::min(absent, absent % kMostLanes + kMostLanes);
    std::vector<T> padded(padding, kRemoved);
    padded.insert(padded.end(), live.begin(), live.end());
    const Tensor shares = shares_of(padded);
    const T* share = shares.const_data_ptr<T>() + padding;
    int64_t first = 0;
    for (double sum = 0; first < std::ssize(live) - min_keep; ++first) {
      if (!(T(sum += share[first]) <= limit)) break;
    }
    return {std::ssize(live) - first, live[first], first > 0 && live[first - 1] == live[first]};
  }

  // Sorts only the bucket that holds the cut. Gives up if the cut is so close to a token that
  // the roundings of `cut_by_sorting` would decide it.
  std::optional<Cut> cut_by_buckets(T limit, int64_t min_keep) const {
    const Tensor shares = shares_of(scores_);
    const T* share = shares.const_data_ptr<T>();
    if (std::isnan(share[0])) return std::nullopt;
    const T top = std::ranges::max(scores_);
    const auto bucket_of = [&](T score) {
      return int(std::min<T>((top - score) * kBucketsPerNat, kBuckets - 1));
    };
    std::vector<double> masses(kBuckets);
    std::vector<int64_t> ranks(kBuckets);
    for (size_t i = 0; i < scores_.size(); ++i) {
      const int bucket = bucket_of(scores_[i]);
      masses[bucket] += share[i];
      ++ranks[bucket];
    }
    std::partial_sum(ranks.begin(), ranks.end(), ranks.begin());
    const double cut = limit * std::reduce(masses.begin(), masses.end());
    // In a rising sum, a term is rounded once for each larger one in its lane. The rest are the
    // roundings across the lanes, of each share, of the sum as it is compared, and of our own sums.
    const double mean_rank = std::inner_product(masses.begin(), masses.end(), ranks.begin(), 0.0);
    const double doubt = (mean_rank / kFewestLanes + 16) * std::numeric_limits<T>::epsilon() / 2 +
                         scores_.size() * std::numeric_limits<double>::epsilon();

    double sum = 0;
    int edge = kBuckets - 1;
    for (; edge > 0 && sum + masses[edge] <= cut; --edge) sum += masses[edge];
    std::vector<std::pair<T, T>> near;
    for (size_t i = 0; i < scores_.size(); ++i) {
      if (bucket_of(scores_[i]) == edge) near.emplace_back(scores_[i], share[i]);
    }
    std::ranges::sort(near);
    size_t first = 0;
    for (; first < near.size() && sum + near[first].second <= cut; ++first) {
      sum += near[first].second;
    }
    if (first == near.size() || ranks[edge] - int64_t(first) < min_keep) return std::nullopt;
    if (sum > cut * (1 - doubt) || sum + near[first].second < cut * (1 + doubt))
      return std::nullopt;
    const T least = near[first].first;
    return Cut{ranks[edge] - int64_t(first), least, first > 0 && near[first - 1].first == least};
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
