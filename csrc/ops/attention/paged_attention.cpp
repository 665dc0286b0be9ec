// Each sequence of a paged cache is a problem of its own for attention's loops.
#include "ops/attention/paged_attention.h"

#include "ops/attention/attention_problem.h"
#include "ops/attention/cache_writer.h"

namespace pypto_ops::paged_attention {

using attention::address_of;
using attention::check_axes;
using attention::check_head_size;
using attention::with_contiguous_rows;

void check_caches(const Tensor& keys, const Tensor& values) {
  float_dtype(keys, "key_cache");
  for (const auto& [cache, name] : {std::pair{&keys, "key_cache"}, {&values, "value_cache"}}) {
    check_dtype(*cache, name, keys.scalar_type());
    check_axes(*cache, name, 4, "blocks, block_size, heads, size");
    check_head_size(*cache, name);
  }
  check_shape(values, "value_cache", {keys.size(0), keys.size(1), keys.size(2), values.size(3)});
  TORCH_CHECK(keys.size(0) > 0 && keys.size(1) > 0 && keys.size(2) > 0,
              "key_cache must have at least one slot and one head, got shape ", keys.sizes());
}

void check_query(const Tensor& query, const Tensor& keys) {
  check_dtype(query, "query", keys.scalar_type());
  check_axes(query, "query", 3, "tokens, heads, size");
  check_shape(query, "query", {query.size(0), query.size(1), keys.size(3)});
  TORCH_CHECK(query.size(1) % keys.size(2) == 0, "key_cache has ", keys.size(2),
              " heads, which does not divide the ", query.size(1), " of query");
}

// Where each sequence's queries begin, and where the last ends.
std::vector<int64_t> checked_starts(const Tensor& given, int64_t sequences, int64_t tokens) {
  std::vector<int64_t> starts(sequences + 1);
  for (int64_t i = 0; i <= sequences; ++i) {
    starts[i] = given.defined() ? given.const_data_ptr<int32_t>()[i * given.stride(0)] : i;
    TORCH_CHECK(i == 0 ? starts[i] == 0 : starts[i - 1] <= starts[i] && starts[i] <= tokens,
                "query_starts must rise from 0 to at most ", tokens, ", but entry ", i, " is ",
                starts[i]);
  }
  return starts;
}

// A sequence's row of a contiguous table. Entries of blocks that it does not see may hold anything.
const int32_t* checked_blocks(const Tensor& table, int64_t sequence, const cpu::AttentionArgs& args,
                              const Tensor& cache) {
  const int64_t length = args.keys, room = table.size(1) * cache.size(1);
  TORCH_CHECK(0 <= length && length <= room, "lengths[", sequence, "] is ", length,
              ", but a row of block_table holds 0 to ", room, " keys");
  const int32_t* const row = table.const_data_ptr<int32_t>() + sequence * table.size(1);
  const int64_t first = args.seen().begin;
  for (int64_t i = first / cache.size(1); first < length && i * cache.size(1) < length; ++i) {
    TORCH_CHECK(0 <= row[i] && row[i] < cache.size(0), "block_table[", sequence, ", ", i, "] is ",
                row[i], ", but the cache has ", cache.size(0), " blocks");
  }
  return row;
}

cpu::Heads by_token(const Tensor& tensor) {
  return {address_of(tensor), 0, tensor.stride(1), tensor.stride(0)};
}

cpu::Heads blocks_of(const Tensor& cache) {
  return {address_of(cache), cache.stride(0), cache.stride(2), cache.stride(1)};
}

Batch::Batch(const Tensor& table, const Tensor& lengths, const Tensor& starts, int64_t tokens)
    : table_(table.contiguous()), lengths_(lengths) {
  check_dtype(table, "block_table", at::kInt);
  check_axes(table, "block_table", 2, "sequences, blocks");
  check_dtype(lengths, "lengths", at::kInt);
  check_shape(lengths, "lengths", {table.size(0)});
  if (starts.defined()) {
    check_dtype(starts, "query_starts", at::kInt);
    check_shape(starts, "query_starts", {table.size(0) + 1});
  } else {
    TORCH_CHECK(tokens == table.size(0), "query_starts must be given for ", tokens, " tokens of ",
                table.size(0), " sequences");
  }
  starts_ = checked_starts(starts, table.size(0), tokens);
}

Batch::Sequences Batch::sequences(cpu::Heads query, cpu::Heads out, int64_t heads,
                                  const Tensor& keys, const Tensor& values,
                                  std::optional<double> scale,
                                  const attention::Scoring& scoring) const {
  Sequences all;
  for (int64_t i = 0; i < table_.size(0); ++i) {
    const int64_t length = lengths_.const_data_ptr<int32_t>()[i * lengths_.stride(0)];
    const int64_t queries = starts_[i + 1] - starts_[i];
    const auto own = [&](cpu::Heads all) {
      all.data = static_cast<char*>(all.data) + starts_[i] * all.token_step * keys.element_size();
      return all;
    };
    cpu::AttentionArgs args{.query = own(query),
                            .key = blocks_of(keys),
                            .value = blocks_of(values),
                            .dtype = float_dtype(keys, "key_cache"),
                            .batch = 1,
                            .key_heads = keys.size(2),
                            .group = heads / keys.size(2),
                            .queries = queries,
                            .keys = length,
                            .head_size = keys.size(3),
                            .value_size = values.size(3),
                            .is_causal = queries > 1,
                            .scale = attention::scale_for(scale, keys.size(3)),
                            .past = length - queries,
                            .page_size = keys.size(1)};
    scoring.apply(args);
    args.pages = checked_blocks(table_, i, args, keys);
    all.emplace_back(args, own(out));
  }
  return all;
}

attention::ForwardJobs Batch::jobs(cpu::Heads query, cpu::Heads out, int64_t heads,
                                   const Tensor& keys, const Tensor& values,
                                   std::optional<double> scale,
                                   const attention::Scoring& scoring) const {
  attention::ForwardJobs jobs;
  for (const auto& [args, own] : sequences(query, out, heads, keys, values, scale, scoring)) {
    // The splits depend on no other sequence, so neither does the result.
    const int64_t splits = args.queries == 1 ? args.seen().size() / attention::kKeysPerSplit : 1;
    jobs.emplace_back(args, own, std::max<int64_t>(splits, 1), table_.size(0) - 1);
  }
  return jobs;
}

UsedCache::UsedCache(const attention::ForwardJobs& jobs, const Tensor& cache)
    : jobs_(jobs), cache_(cache) {
  for (const attention::ForwardJob& job : jobs) {
    const cpu::Range seen = job.args.seen();
    if (job.args.queries == 0 || seen.size() == 0) continue;
    token_ = cache[job.args.pages[seen.begin / cache.size(1)]][seen.begin % cache.size(1)];
    return;
  }
}

std::vector<Tensor> UsedCache::operator()() const {
  std::vector<Tensor> parts;
  const int64_t size = cache_.size(1);
  for (const attention::ForwardJob& job : jobs_) {
    const cpu::Range seen = job.args.seen();
    for (int64_t key = seen.begin; key < seen.end; key += size - key % size) {
      const int64_t count = std::min(size - key % size, seen.end - key);
      parts.push_back(cache_[job.args.pages[key / size]].narrow(0, key % size, count));
    }
  }
  return parts;
}

Tensor forward(const Tensor& given_query, const Tensor& key_cache, const Tensor& value_cache,
               const Tensor& block_table, const Tensor& lengths, const OptionalTensor& query_starts,
               std::optional<double> scale, std::optional<int64_t> window,
               const OptionalTensor& sinks, std::optional<double> softcap) {
  check_caches(key_cache, value_cache);
  check_query(given_query, key_cache);
  const int64_t tokens = given_query.size(0), heads = given_query.size(1);
  const Batch batch(block_table, lengths, query_starts.value_or(Tensor()), tokens);
  const Tensor query = with_contiguous_rows(given_query);
  const Tensor keys = with_contiguous_rows(key_cache), values = with_contiguous_rows(value_cache);
  const Tensor out = empty({tokens, heads, values.size(3)}, query.scalar_type());
  const attention::Scoring scoring(heads, query.scalar_type(), window, sinks, softcap);
  auto jobs = batch.jobs(by_token(query), by_token(out), heads, keys, values, scale, scoring);
  if (out.numel() == 0) return out;
  if (batch.end() < tokens) out.slice(0, batch.end()).zero_();
  const UsedCache used_keys(jobs, keys), used_values(jobs, values);
  run_flushing(
      {query, used_keys, used_values, scale.value_or(1), scoring.softcap(), Factor::term(sinks)},
      {out}, [&] { attention::run_and_merge(jobs); });
  return out;
}

std::vector<int64_t> checked_places(const Tensor& slots, int64_t tokens, const Tensor& cache) {
  const bool is_long = slots.scalar_type() == at::kLong;
  check_index_dtype(slots, "slots");
  check_shape(slots, "slots", {tokens});
  const int64_t size = cache.size(1), room = cache.size(0) * size;
  std::vector<int64_t> places(tokens);
  for (int64_t i = 0, step = slots.stride(0); i < tokens; ++i) {
    const int64_t slot = is_long ? slots.const_data_ptr<int64_t>()[i * step]
                                 : slots.const_data_ptr<int32_t>()[i * step];
    TORCH_CHECK(-1 <= slot && slot < room, "slots[", i, "] is ", slot, ", but the cache has ", room,
                " slots");
    places[i] = slot < 0 ? -1 : slot / size * cache.stride(0) + slot % size * cache.stride(1);
  }
  return places;
}

// Threads split the heads, so if two tokens have the same slot, the later one wins.
void write_rows(const CacheWriter& writer, const Tensor& rows) {
  if (rows.numel() == 0) return;
  const int64_t size = rows.size(2);
  at::parallel_for(0, rows.size(1), grain(rows.size(0) * size),
                   [&](int64_t begin, int64_t end) { writer.write(by_token(rows), {begin, end}); });
}

void write(const Tensor& key_cache, const Tensor& value_cache, const Tensor& key,
           const Tensor& value, const Tensor& slots) {
  check_caches(key_cache, value_cache);
  check_axes(slots, "slots", 1, "tokens");
  const int64_t tokens = slots.size(0);
  const auto checked = [&](const Tensor& rows, const char* name, const Tensor& cache,
                           const char* cache_name) {
    check_dtype(rows, name, cache.scalar_type());
    check_shape(rows, name, {tokens, cache.size(2), cache.size(3)});
    check_writable(cache, cache_name);
    return copy_if_overlapping(copy_if_overlapping(with_contiguous_rows(rows), key_cache),
                               value_cache);
  };
  const Tensor keys = checked(key, "key", key_cache, "key_cache");
  const Tensor values = checked(value, "value", value_cache, "value_cache");
  check_apart(value_cache, "value_cache", key_cache, "key_cache");
  const CacheWriter key_writer(key_cache, 2, checked_places(slots, tokens, key_cache));
  const CacheWriter value_writer(value_cache, 2, checked_places(slots, tokens, value_cache));
  write_rows(key_writer, keys);
  write_rows(value_writer, values);
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("paged_attention", forward);
  m.impl("write_paged_cache", write);
}

}  // namespace pypto_ops::paged_attention
