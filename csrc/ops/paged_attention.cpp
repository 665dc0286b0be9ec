// Each sequence of a paged cache is a problem of its own for attention's loops.
#include <cstring>

#include "ops/attention_problem.h"
#include "ops/flushing.h"

namespace pypto_ops::paged_attention {

using attention::address_of;
using attention::check_axes;
using attention::check_head_size;
using attention::with_contiguous_rows;

// A single query gets a task for each key head and each run of this many keys.
constexpr int64_t kKeysPerTask = 512;

void check_caches(const Tensor& keys, const Tensor& values) {
  float_dtype(keys, "key_cache");
  for (const auto& [cache, name] : {std::pair{&keys, "key_cache"}, {&values, "value_cache"}}) {
    check_dtype(*cache, name, keys.scalar_type());
    check_axes(*cache, name, 4, "blocks, block_size, heads, size");
    check_head_size(*cache, name);
  }
  check_shape(values, "value_cache", {keys.size(0), keys.size(1), keys.size(2), values.size(3)});
  TORCH_CHECK(keys.size(0) > 0 && keys.size(1) > 0 && keys.size(2) > 0,
              "key_cache must have a slot and a head, got shape ", keys.sizes());
}

void check_arguments(const Tensor& query, const Tensor& keys, const Tensor& values,
                     const Tensor& table, const Tensor& lengths, const Tensor& starts) {
  check_caches(keys, values);
  check_dtype(query, "query", keys.scalar_type());
  check_axes(query, "query", 3, "tokens, heads, size");
  check_shape(query, "query", {query.size(0), query.size(1), keys.size(3)});
  TORCH_CHECK(query.size(1) % keys.size(2) == 0, "key_cache has ", keys.size(2),
              " heads, which does not divide the ", query.size(1), " of query");
  check_dtype(table, "block_table", at::kInt);
  check_axes(table, "block_table", 2, "sequences, blocks");
  check_dtype(lengths, "lengths", at::kInt);
  check_shape(lengths, "lengths", {table.size(0)});
  if (starts.defined()) {
    check_dtype(starts, "query_starts", at::kInt);
    check_shape(starts, "query_starts", {table.size(0) + 1});
  } else {
    TORCH_CHECK(query.size(0) == table.size(0), "query_starts must be given for ", query.size(0),
                " tokens of ", table.size(0), " sequences");
  }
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

// A sequence's row of a contiguous table. Entries past its length may hold anything.
const int32_t* checked_blocks(const Tensor& table, int64_t sequence, int64_t length,
                              const Tensor& cache) {
  const int64_t room = table.size(1) * cache.size(1);
  TORCH_CHECK(0 <= length && length <= room, "lengths[", sequence, "] is ", length,
              ", but a row of block_table holds 0 to ", room, " keys");
  const int32_t* const row = table.const_data_ptr<int32_t>() + sequence * table.size(1);
  for (int64_t i = 0; i * cache.size(1) < length; ++i) {
    TORCH_CHECK(0 <= row[i] && row[i] < cache.size(0), "block_table[", sequence, ", ", i, "] is ",
                row[i], ", but the cache has ", cache.size(0), " blocks");
  }
  return row;
}

cpu::Heads tokens_from(const Tensor& tensor, int64_t first) {
  return {address_of(tensor, first * tensor.stride(0)), 0, tensor.stride(1), tensor.stride(0)};
}

cpu::Heads blocks_of(const Tensor& cache) {
  return {address_of(cache), cache.stride(0), cache.stride(2), cache.stride(1)};
}

struct Sequence {
  cpu::AttentionArgs args;
  cpu::AttentionOutput output;
  Tensor partials;
  int64_t tasks = 0;
  std::atomic<int64_t> next = 0;

  // Its tasks depend on no other sequence and not on the threads, so neither does its result.
  void plan(const Tensor& out, int64_t first) {
    const int64_t rows = args.queries * args.group;
    output = {tokens_from(out, first), cpu::kAttentionRows, 1, nullptr};
    if (args.queries == 1 && args.keys >= 2 * kKeysPerTask) {
      output.splits = args.keys / kKeysPerTask;
      partials = empty({args.key_heads, rows, output.splits, args.value_size + 2},
                       at::toOpMathType(out.scalar_type()));
      output.partials = partials.mutable_data_ptr();
    }
    tasks = args.key_heads * at::divup(rows, output.tile_rows) * output.splits;
  }
};

Tensor forward(const Tensor& given_query, const Tensor& key_cache, const Tensor& value_cache,
               const Tensor& block_table, const Tensor& lengths, const OptionalTensor& query_starts,
               std::optional<double> scale) {
  const Tensor given_starts = query_starts.value_or(Tensor());
  check_arguments(given_query, key_cache, value_cache, block_table, lengths, given_starts);
  const Tensor query = with_contiguous_rows(given_query), table = block_table.contiguous();
  const Tensor keys = with_contiguous_rows(key_cache), values = with_contiguous_rows(value_cache);
  const int64_t tokens = query.size(0), heads = query.size(1), size = query.size(2);
  const std::vector<int64_t> starts = checked_starts(given_starts, table.size(0), tokens);
  const Tensor out = empty({tokens, heads, values.size(3)}, query.scalar_type());

  std::vector<Sequence> sequences(table.size(0));
  int64_t tasks = 0;
  double cost = 0;
  for (int64_t i = 0; i < table.size(0); ++i) {
    const int64_t length = lengths.const_data_ptr<int32_t>()[i * lengths.stride(0)];
    const int64_t queries = starts[i + 1] - starts[i];
    sequences[i].args = {.query = tokens_from(query, starts[i]),
                         .key = blocks_of(keys),
                         .value = blocks_of(values),
                         .dtype = float_dtype(query, "query"),
                         .batch = 1,
                         .key_heads = keys.size(2),
                         .group = heads / keys.size(2),
                         .queries = queries,
                         .keys = length,
                         .head_size = size,
                         .value_size = values.size(3),
                         .is_causal = queries > 1,
                         .scale = scale.value_or(1 / std::sqrt(std::max<double>(size, 1))),
                         .past = length - queries,
                         .pages = checked_blocks(table, i, length, keys),
                         .page_size = keys.size(1)};
    sequences[i].plan(out, starts[i]);
    tasks += sequences[i].tasks;
    cost += double(queries) * heads * length * (size + values.size(3));
  }
  if (out.numel() == 0) return out;
  if (starts.back() < tokens) out.slice(0, starts.back()).zero_();
  // Most of a cache is unused and may hold anything, so one token in use stands for it.
  const auto used =
      std::ranges::find_if(sequences, [](const Sequence& each) { return each.args.keys > 0; });
  const auto token_of = [&](const Tensor& cache) {
    return used == sequences.end() ? Tensor() : cache[used->args.pages[0]][0];
  };
  const MayFlush flush({query, token_of(keys), token_of(values)});
  // A thread moves on as soon as a sequence has no task left to draw.
  parallel_for(0, tasks, grain(std::min(cost / (tasks + 1), 1e9)), [&](int64_t, int64_t) {
    for (Sequence& each : sequences) {
      if (each.next < each.tasks) PYPTO_LOOP(attention)(each.args, each.output, each.next);
    }
  });
  for (const Sequence& each : sequences) {
    if (each.output.splits > 1)
      on_this_thread([&] { PYPTO_LOOP(attention_merge)(each.args, each.output); });
  }
  return out;
}

// Threads take heads, so of two tokens with one slot the later stays.
void write_rows(const Tensor& cache, const Tensor& rows, const std::vector<int64_t>& slots) {
  const int64_t size = cache.size(3), block_size = cache.size(1), item = cache.element_size();
  const cpu::Heads to = blocks_of(cache), from = tokens_from(rows, 0);
  const int64_t step = cache.stride(3);
  at::parallel_for(0, cache.size(2), grain(rows.size(0) * size), [&](int64_t begin, int64_t end) {
    for (size_t token = 0; token < slots.size(); ++token) {
      if (slots[token] < 0) continue;
      const int64_t place =
          slots[token] / block_size * to.batch_step + slots[token] % block_size * to.token_step;
      for (int64_t head = begin; head < end; ++head) {
        char* const target = static_cast<char*>(to.data) + (place + head * to.head_step) * item;
        const char* const source = static_cast<const char*>(from.data) +
                                   (token * from.token_step + head * from.head_step) * item;
        const int64_t run = step == 1 ? size : 1;
        for (int64_t i = 0; i < size; i += run) {
          std::memcpy(target + i * step * item, source + i * item, run * item);
        }
      }
    }
  });
}

void write(const Tensor& key_cache, const Tensor& value_cache, const Tensor& key,
           const Tensor& value, const Tensor& given_slots) {
  check_caches(key_cache, value_cache);
  const bool is_long = given_slots.scalar_type() == at::kLong;
  TORCH_CHECK(is_long || given_slots.scalar_type() == at::kInt,
              "slots must be int32 or int64, got ", given_slots.scalar_type());
  check_axes(given_slots, "slots", 1, "tokens");
  const int64_t tokens = given_slots.size(0), room = key_cache.size(0) * key_cache.size(1);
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
  std::vector<int64_t> slots(tokens);
  for (int64_t i = 0, step = given_slots.stride(0); i < tokens; ++i) {
    slots[i] = is_long ? given_slots.const_data_ptr<int64_t>()[i * step]
                       : given_slots.const_data_ptr<int32_t>()[i * step];
    TORCH_CHECK(-1 <= slots[i] && slots[i] < room, "slots[", i, "] is ", slots[i],
                ", but the cache has ", room, " slots");
  }
  write_rows(key_cache, keys, slots);
  write_rows(value_cache, values, slots);
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("paged_attention", forward);
  m.impl("write_paged_cache", write);
}

}  // namespace pypto_ops::paged_attention
