// Scores a slab of queries at a time, and then picks each one's keys. Subnormal numbers are kept,
// since the result is a ranking, in which no loss is too small to matter.
#include "cpu/attention/top_keys.h"

#include <numeric>

#include "ops/attention/attention_problem.h"
#include "ops/shared/table.h"

namespace pypto_ops::top_keys {

// A slab has about this many scores, and a task at most this many keys.
constexpr int64_t kSlabScores = 1 << 20, kTaskKeys = 1024;

void check_arguments(const Tensor& query, const Tensor& key, const OptionalTensor& weights,
                     const OptionalTensor& starts, const OptionalTensor& ends, int64_t count) {
  float_dtype(query, "query");
  attention::check_axes(query, "query", 4, "batch, queries, heads, size");
  attention::check_head_size(query, "query");
  check_dtype(key, "key", query.scalar_type());
  attention::check_axes(key, "key", 3, "batch, keys, size");
  check_shape(key, "key", {query.size(0), key.size(1), query.size(3)});
  TORCH_CHECK(key.size(1) <= INT32_MAX, "key has more than ", INT32_MAX, " keys");
  if (weights) {
    float_dtype(*weights, "weights");
    check_shape(*weights, "weights", query.sizes().slice(0, 3));
  }
  for (const auto& [bound, name] : {std::pair{&starts, "starts"}, {&ends, "ends"}}) {
    if (!*bound) continue;
    check_index_dtype(**bound, name);
    check_shape(**bound, name, query.sizes().slice(0, 2));
  }
  TORCH_CHECK(0 <= count && count <= INT32_MAX, "count must be from 0 to ", INT32_MAX, ", got ",
              count);
}

// The keys that each query may choose from, for the whole batch.
std::vector<cpu::Range> open_keys(const OptionalTensor& starts, const OptionalTensor& ends,
                                  int64_t queries, int64_t keys) {
  std::vector<cpu::Range> open(queries, {0, keys});
  for (const auto& [given, side] :
       {std::pair{&starts, &cpu::Range::begin}, {&ends, &cpu::Range::end}}) {
    if (!*given) continue;
    const Tensor bounds = (*given)->to(at::kLong).contiguous();
    const int64_t* const values = bounds.const_data_ptr<int64_t>();
    for (int64_t i = 0; i < queries; ++i) open[i].*side = std::clamp<int64_t>(values[i], 0, keys);
  }
  for (cpu::Range& each : open) each.end = std::max(each.begin, each.end);
  return open;
}

Tensor forward(const Tensor& given_query, const Tensor& given_key,
               const OptionalTensor& given_weights, const OptionalTensor& starts,
               const OptionalTensor& ends, int64_t count) {
  check_arguments(given_query, given_key, given_weights, starts, ends, count);
  const int64_t batch = given_query.size(0), queries = given_query.size(1);
  const int64_t size = given_query.size(3), keys = given_key.size(1);
  // Heads of size 0 add nothing to a score, but their weights may still be NaN.
  const int64_t heads = size == 0 && !given_weights ? 0 : given_query.size(2);
  const Tensor out = empty({batch, queries, count}, at::kInt);
  if (out.numel() == 0) return out;
  const at::ScalarType wide = at::toOpMathType(given_query.scalar_type());
  const Tensor query = given_query.contiguous(), key = attention::with_contiguous_rows(given_key);
  const Tensor weights = given_weights ? given_weights->to(wide).contiguous() : Tensor();
  const std::vector<cpu::Range> open = open_keys(starts, ends, batch * queries, keys);

  const int64_t tile = std::max<int64_t>(1, cpu::kAttentionRows / std::max<int64_t>(heads, 1));
  const int64_t slab = std::min(queries, tile * at::divup(kSlabScores, tile * (keys + 1)));
  const Tensor room = empty({slab, keys}, wide);
  const Table scores(room), query_rows(query);
  std::vector<cpu::KeyScoresArgs> tasks;

  // A query that may keep all its keys needs no scores.
  const auto add_tasks = [&](int64_t entry, cpu::Range some, int64_t slab_start) {
    cpu::Range wanted{keys, 0};
    for (int64_t i = some.begin; i < some.end; ++i) {
      if (open[i].size() <= count) continue;
      wanted = {std::min(wanted.begin, open[i].begin), std::max(wanted.end, open[i].end)};
    }
    for (int64_t start = wanted.begin; start < wanted.end; start += kTaskKeys) {
      const cpu::Rows key_rows{
          attention::address_of(key, entry * key.stride(0) + start * key.stride(1)),
          key.stride(1) * key.element_size(), query_rows.rows.dtype};
      tasks.push_back(
          {query_rows.from(some.begin * heads), key_rows,
           weights.defined() ? attention::address_of(weights, some.begin * heads) : nullptr,
           some.size(), heads, std::min(kTaskKeys, wanted.end - start), size,
           scores.from(some.begin - slab_start, start)});
    }
  };
  const auto choose = [&](int64_t i, cpu::Rows own_scores) {
    int32_t* const to = out.mutable_data_ptr<int32_t>() + i * count;
    if (open[i].size() > count) {
      return PYPTO_LOOP(best_keys)(own_scores, open[i].size(), count, open[i].begin, to);
    }
    std::iota(to, to + open[i].size(), open[i].begin);
    std::fill(to + open[i].size(), to + count, -1);
  };

  for (int64_t entry = 0; entry < batch; ++entry) {
    for (int64_t first = entry * queries, end = first + queries; first < end; first += slab) {
      const int64_t last = std::min(first + slab, end);
      tasks.clear();
      for (int64_t i = first; i < last; i += tile) {
        add_tasks(entry, {i, std::min(i + tile, last)}, first);
      }
      std::atomic<size_t> next = 0;
      at::parallel_for(0, tasks.size(), 1, [&](int64_t, int64_t) {
        for (size_t task; (task = next++) < tasks.size();) PYPTO_LOOP(score_keys)(tasks[task]);
      });
      at::parallel_for(first, last, grain(keys + count), [&](int64_t from, int64_t to) {
        for (int64_t i = from; i < to; ++i) choose(i, scores.from(i - first, open[i].begin));
      });
    }
  }
  return out;
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("top_keys", forward);
}

}  // namespace pypto_ops::top_keys
