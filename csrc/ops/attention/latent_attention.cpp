// Weight absorption: a product for each head projects the queries into the latent space, where all
// heads share one key and one value. Another projects attention's results back.
#include "ops/attention/attention_bundles.h"
#include "ops/attention/attention_problem.h"
#include "ops/attention/paged_attention.h"
#include "ops/products/product_lists.h"
#include "ops/products/products.h"

namespace pypto_ops::latent_attention {

using namespace attention;

// The steps before and after attention. Every tensor is [tokens, heads, size].
class Absorption {
 public:
  // Checks the weight, and the rotary keys, which are called `name`.
  Absorption(const Tensor& query, const Tensor& latents, const Tensor& rotary, const Tensor& weight,
             const char* name)
      : heads(query.size(1)), rank(latents.size(3)) {
    check_dtype(rotary, name, query.scalar_type());
    TORCH_CHECK(rotary.dim() == 4, name, " must have 4 axes, got shape ", rotary.sizes());
    rope = rotary.size(3), plain_ = query.size(-1) - rope;
    check_shape(rotary, name, with_last_size(latents, rope));
    TORCH_CHECK(plain_ >= 0, name, " has ", rope, " features, but query has only ", query.size(-1));
    check_head_size(rotary, name);
    TORCH_CHECK(heads > 0, "query must have at least one head, got shape ", query.sizes());
    check_dtype(weight, "weight", query.scalar_type());
    TORCH_CHECK(weight.dim() == 2 && weight.size(1) == rank && weight.size(0) % heads == 0 &&
                    weight.size(0) / heads >= plain_,
                "weight must have shape [", heads, " * (", plain_, " + value_size), ", rank,
                "], got ", weight.sizes());
    value_size = weight.size(0) / heads - plain_;
    weight_ = as_dense_rows(weight);
  }

  Tensor empty_absorbed(int64_t tokens) const {
    return empty({tokens, heads, rank + rank % 2 + rope}, weight_.scalar_type());
  }

  // Writes the queries as AttentionArgs wants them for rotary keys.
  void absorb(const Tensor& query, const Tensor& absorbed) const {
    const int64_t even = rank + rank % 2;
    if (even > rank || plain_ == 0) absorbed.zero_();
    absorbed.slice(2, even).copy_(query.slice(2, plain_));
    multiply(with_contiguous_rows(query), 0, true, absorbed, rank, plain_);
  }

  void restore(const Tensor& mixed, const Tensor& out) const {
    multiply(mixed, plain_, false, out, value_size, rank);
  }

  // Completes the arguments of attention on the latents.
  void set_keys(cpu::AttentionArgs& args, cpu::Heads rotary) const {
    args.head_size = rank + rank % 2 + rope, args.value_size = rank;
    args.rotary = rope ? rotary : args.value, args.rotary_size = rope;
  }

  const int64_t heads, rank;
  int64_t rope, value_size;

 private:
  // Each head's part of `x` times its rows of the weight from `first_row` on.
  void multiply(const Tensor& x, int64_t first_row, bool transposed, const Tensor& out,
                int64_t features, int64_t depth) const {
    if (features == 0 || depth == 0) return;
    const auto rows = [](const Tensor& tensor, int64_t offset) {
      return cpu::Rows{address_of(tensor, offset), tensor.stride(0) * tensor.element_size(),
                       float_dtype(tensor, "query")};
    };
    std::vector<cpu::Product> products;
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t row = head * (plain_ + value_size) + first_row;
      products.push_back(
          {.x = rows(x, head * x.stride(1)),
           .weight = {.rows = rows(weight_, row * weight_.stride(0)), .transposed = transposed},
           .out = rows(out, head * out.stride(1)),
           .rows = x.size(0),
           .features = features,
           .depth = depth});
    }
    run_all_in_parallel(products);
  }

  int64_t plain_;
  Tensor weight_;
};

Tensor forward(const Tensor& query, const Tensor& given_latents, const Tensor& given_rotary,
               const Tensor& weight, const OptionalTensor& mask, std::optional<double> scale,
               const OptionalTensor& indices) {
  const cpu::DType dtype = float_dtype(query, "query");
  check_axes(query, "query", 4, "batch, heads, tokens, size");
  const int64_t batch = query.size(0), tokens = query.size(2);
  check_dtype(given_latents, "latents", query.scalar_type());
  check_axes(given_latents, "latents", 4, "batch, 1, keys, rank");
  const int64_t keys = given_latents.size(2);
  check_shape(given_latents, "latents", {batch, 1, keys, given_latents.size(3)});
  check_head_size(given_latents, "latents");
  const Absorption maps(query, given_latents, given_rotary, weight, "rotary_keys");
  TORCH_CHECK(!mask || !indices, "mask must be None if indices are given");
  const Tensor latents = with_contiguous_rows(given_latents);
  const Tensor rotary = with_contiguous_rows(given_rotary);
  const Part whole{};
  cpu::AttentionArgs args{.key = whole.place(latents),
                          .value = whole.place(latents),
                          .dtype = dtype,
                          .batch = batch,
                          .key_heads = 1,
                          .group = maps.heads,
                          .queries = tokens,
                          .keys = keys,
                          .is_causal = !mask && !indices && tokens > 1,
                          .scale = scale_for(scale, query.size(3)),
                          .past = keys - tokens};
  maps.set_keys(args, whole.place(rotary));
  if (mask) set_step_mask(args, *mask);
  if (indices) check_indices(*indices, batch, tokens);
  const Tensor out =
      empty_by_token({batch, maps.heads, tokens, maps.value_size}, query.scalar_type());
  if (out.numel() == 0) return out;
  if (maps.rank == 0) return out.zero_();

  const Tensor absorbed = maps.empty_absorbed(batch * tokens);
  const Tensor mixed = empty({batch * tokens, maps.heads, maps.rank}, query.scalar_type());
  const auto by_entry = [&](const Tensor& rows) {
    return rows.unflatten(0, {batch, tokens}).transpose(1, 2);
  };
  args.query = whole.place(by_entry(absorbed));
  // The weight and the latents each enter twice, through the keys and through the values.
  run_flushing({query, weight, weight, latents, latents, rotary, args.scale}, {out}, [&] {
    maps.absorb(query.transpose(1, 2).flatten(0, 1), absorbed);
    if (indices) {
      attend_chosen(*indices, args, by_entry(mixed));
    } else {
      ForwardJobs jobs;
      jobs.emplace_back(args, whole.place(by_entry(mixed)), splits_for(args), 0);
      run_and_merge(jobs);
    }
    maps.restore(mixed, out.transpose(1, 2).flatten(0, 1));
  });
  return out;
}

Tensor paged(const Tensor& query, const Tensor& latent_cache, const Tensor& rotary_cache,
             const Tensor& weight, const Tensor& block_table, const Tensor& lengths,
             const OptionalTensor& query_starts, std::optional<double> scale) {
  using paged_attention::by_token;
  float_dtype(query, "query");
  check_axes(query, "query", 3, "tokens, heads, size");
  check_dtype(latent_cache, "latent_cache", query.scalar_type());
  check_axes(latent_cache, "latent_cache", 4, "blocks, block_size, 1, rank");
  const int64_t tokens = query.size(0), blocks = latent_cache.size(0), size = latent_cache.size(1);
  check_shape(latent_cache, "latent_cache", {blocks, size, 1, latent_cache.size(3)});
  check_head_size(latent_cache, "latent_cache");
  TORCH_CHECK(blocks > 0 && size > 0, "latent_cache must have at least one slot, got shape ",
              latent_cache.sizes());
  const Absorption maps(query, latent_cache, rotary_cache, weight, "rotary_cache");
  const paged_attention::Batch batch(block_table, lengths, query_starts.value_or(Tensor()), tokens);
  const Tensor out = empty({tokens, maps.heads, maps.value_size}, query.scalar_type());
  if (out.numel() == 0 || maps.rank == 0) return out.zero_();

  const Tensor latents = with_contiguous_rows(latent_cache);
  const Tensor rotary = with_contiguous_rows(rotary_cache);
  const Tensor absorbed = maps.empty_absorbed(tokens);
  const Tensor mixed = empty({tokens, maps.heads, maps.rank}, query.scalar_type());
  if (batch.end() < tokens) mixed.slice(0, batch.end()).zero_();
  auto sequences = batch.sequences(by_token(absorbed), by_token(mixed), maps.heads, latents,
                                   latents, scale_for(scale, query.size(2)), {});
  ForwardJobs jobs;
  for (auto& [args, own] : sequences) {
    maps.set_keys(args, paged_attention::blocks_of(rotary));
    jobs.emplace_back(args, own, splits_for(args), sequences.size() - 1);
  }
  const paged_attention::UsedCache used(jobs, latents), used_rotary(jobs, rotary);
  run_flushing({query, weight, weight, used, used, used_rotary, scale.value_or(1)}, {out}, [&] {
    maps.absorb(query, absorbed);
    run_and_merge(jobs);
    maps.restore(mixed, out);
  });
  return out;
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("latent_attention", forward);
  m.impl("paged_latent_attention", paged);
}

}  // namespace pypto_ops::latent_attention
