// Checks every layer, and then runs all their blocks in one parallel region.
#include "ops/attention_problem.h"
#include "ops/delta_block.h"
#include "ops/experts_block.h"
#include "ops/named_weights.h"
#include "ops/output_block.h"
#include "ops/paged_attention.h"
#include "ops/qkv_block.h"

namespace pypto_ops::decoder_layers {

using namespace blocks;

// What all the layers of a call share, besides its `Call`.
struct Settings {
  OptionalTensor cos, sin, mask, slots;
  std::optional<paged_attention::Batch> paged;
  std::optional<double> scale;
  bool gated;
  int64_t top_k;
  bool renormalize;
};

// A layer from its norm to the result of attention.
class Attention {
 public:
  Attention(Call& call, const Table& x, NamedWeights& named, const Tensor& key_cache,
            const Tensor& value_cache, const Settings& at) {
    const qkv_block::Weights weights{named.tensor("norm_weight"),
                                     named.operands("q_"),
                                     named.operands("k_"),
                                     named.operands("v_"),
                                     named.optional("q_norm_weight"),
                                     named.optional("k_norm_weight")};
    TORCH_CHECK(at.cos && at.sin, "attention needs ", at.cos ? "sin" : "cos");
    (at.paged ? check_paged : check_rows)(call, key_cache, value_cache);
    const auto readable = [&](const Tensor& cache) {
      return cache.stride(3) == 1 ? cache : call.dense_in_place(cache);
    };
    const Tensor keys = readable(key_cache), values = readable(value_cache);
    const int64_t key_heads = keys.size(at.paged ? 2 : 1), size = keys.size(3);
    const auto pages = [&](const Tensor& cache) {
      return CacheWriter(cache, 2, paged_attention::checked_places(*at.slots, call.rows, cache));
    };
    qkv_.emplace(call, x, weights, *at.cos, *at.sin,
                 at.paged ? qkv_block::Caches{pages(keys), pages(values), key_heads, size}
                          : qkv_block::rows_from(call, keys, values, keys.size(2) - call.tokens),
                 at.gated);
    const int64_t heads = qkv_->heads, width = heads * size;
    TORCH_CHECK(heads % key_heads == 0, "key_cache has ", key_heads,
                " heads, which does not divide the ", heads, " of q_weight");
    out = call.table(width), qkv_->query = call.table(width);
    if (at.gated) qkv_->gate = call.table(width);

    const cpu::Heads query{qkv_->query.rows.data, call.tokens * width, size, width};
    const cpu::Heads result{out.rows.data, call.tokens * width, size, width};
    if (at.paged) {
      jobs_ = at.paged->jobs(query, result, heads, keys, values, at.scale);
      unused_ = {at.paged->end(), call.rows};
    } else {
      const cpu::AttentionArgs args = over_rows(call, query, heads, keys, values, at);
      if (call.rows > 0) jobs_.emplace_back(args, result, attention::splits_for(args), 0);
    }
    for (const attention::ForwardJob& job : jobs_) {
      call.cost += job.args.cost();
      merges_ |= job.output.splits > 1;
    }
  }

  void run(Member& member, Products next) {
    qkv_->run(member, next);
    member.together([&] { attention::draw_from(jobs_); });
    if (!merges_ && unused_.size() == 0) return;
    member.share(jobs_.size() + 1, [&](int64_t task) {
      if (task < std::ssize(jobs_)) return jobs_[task].merge();
      std::memset(out.from(unused_.begin).data, 0, unused_.size() * out.rows.stride);
    });
  }

  const Table& gate() const { return qkv_->gate; }

  Table out;

 private:
  static void check_paged(const Call& call, const Tensor& keys, const Tensor& values) {
    paged_attention::check_caches(keys, values);
    check_dtype(keys, "key_cache", call.dtype);
    TORCH_CHECK(keys.size(3) > 0, "key_cache must have heads of size 1 or more");
    check_shape(values, "value_cache", keys.sizes());
    check_writable(keys, "key_cache");
    check_writable(values, "value_cache");
  }

  static void check_rows(const Call& call, const Tensor& keys, const Tensor& values) {
    TORCH_CHECK(keys.dim() != 4 || keys.size(2) >= call.tokens,
                "key_cache must have a row for each of ", call.tokens, " tokens, got ",
                keys.sizes());
    qkv_block::check_caches(call, keys, values);
    attention::check_head_size(keys, "key_cache");
  }

  static cpu::AttentionArgs over_rows(const Call& call, cpu::Heads query, int64_t heads,
                                      const Tensor& keys, const Tensor& values,
                                      const Settings& at) {
    const attention::Part whole{};
    cpu::AttentionArgs args{.query = query,
                            .key = whole.place(keys),
                            .value = whole.place(values),
                            .dtype = float_dtype(keys, "key_cache"),
                            .batch = call.batch,
                            .key_heads = keys.size(1),
                            .group = heads / keys.size(1),
                            .queries = call.tokens,
                            .keys = keys.size(2),
                            .head_size = keys.size(3),
                            .value_size = keys.size(3),
                            .is_causal = !at.mask && call.tokens > 1,
                            .scale = attention::scale_for(at.scale, keys.size(3)),
                            .past = keys.size(2) - call.tokens};
    if (at.mask) attention::set_step_mask(args, *at.mask);
    return args;
  }

  std::optional<qkv_block::Block> qkv_;
  attention::ForwardJobs jobs_;
  cpu::Range unused_{0, 0};  // The rows that only pad a paged batch.
  bool merges_ = false;
};

// It updates the hidden states `x` in place.
class Layer {
 public:
  Layer(Call& call, const Table& x, NamedWeights named, const Tensor* caches, const Settings& at) {
    call.work.reuse();
    if (named.has("qkv_weight")) {
      add_delta_rule(call, x, named, caches, at);
    } else {
      attention_.emplace(call, x, named, caches[0], caches[1], at);
    }
    const Table& mixed = delta_ ? delta_->out : attention_->out;
    Projection out(call, named.operands("out_"), "out_", mixed.width);
    out.check_features(call.hidden);
    output_.emplace(call, std::move(out), mixed, delta_ ? Table() : attention_->gate(), x, x);
    add_second_half(call, x, named, at);
    named.check_all_are_taken();
  }

  void run(Member& member) {
    if (attention_) attention_->run(member, output_->product());
    if (delta_) delta_->run(member, output_->product());
    output_->run(member);
    if (mlp_) mlp_->run_with_norm(member);
    if (experts_) experts_->run(member);
  }

 private:
  void add_delta_rule(Call& call, const Table& x, NamedWeights& named, const Tensor* caches,
                      const Settings& at) {
    TORCH_CHECK(!at.paged, "slots must be None for a layer with the delta rule");
    delta_block::Weights weights{
        named.tensor("norm_weight"), named.operands("qkv_"),  named.operands("z_"),
        named.operands("b_"),        named.operands("a_"),    named.tensor("conv_weight"),
        named.tensor("a_log"),       named.tensor("dt_bias"), named.tensor("head_norm_weight")};
    if (weights.conv.dim() == 3) weights.conv = weights.conv.squeeze(1);
    delta_.emplace(call, x, weights, caches[0], caches[1], caches[1].dim() == 5);
    delta_->out = call.table(delta_->features());
  }

  void add_second_half(Call& call, const Table& x, NamedWeights& named, const Settings& at) {
    std::optional<mlp_block::Weights> mlp;
    if (named.has("gate_weight")) {
      mlp = {named.operands("gate_"), named.operands("up_"), named.operands("down_")};
    }
    const bool has_experts = named.has("router_weight");
    if (!mlp && !has_experts) return;
    mlp_input_.emplace(call, x, named.tensor("mlp_norm_weight"), "mlp_norm_weight");
    if (!has_experts) return void(mlp_.emplace(call, *mlp_input_, *mlp, x, x));
    const experts_block::Weights weights{
        named.operands("router_"), named.tensor("experts_gate_up_weight"),
        named.tensor("experts_down_weight"), mlp, mlp ? named.operands("shared_") : Operands{}};
    experts_ = std::make_unique<experts_block::Block>(call, x, *mlp_input_, weights, at.top_k,
                                                      at.renormalize);
  }

  std::optional<Attention> attention_;
  std::optional<delta_block::Block> delta_;
  std::optional<output_block::Block> output_;
  std::optional<InputNorm> mlp_input_;
  std::optional<mlp_block::Mlp> mlp_;
  std::unique_ptr<experts_block::Block> experts_;
};

// The caches, and copies of the inputs that lie among them.
class Written {
 public:
  explicit Written(c10::ArrayRef<c10::IValue> list) {
    for (const c10::IValue& each : list) caches.push_back(each.toTensor());
    for (const Tensor& cache : caches) storages_.push_back(storage_of(cache));
    std::ranges::sort(storages_);
  }

  Tensor apart(Tensor input) const {
    if (!std::ranges::binary_search(storages_, storage_of(input))) return input;
    for (const Tensor& cache : caches) input = copy_if_overlapping(input, cache);
    return input;
  }

  OptionalTensor apart(const OptionalTensor& input) const { return input ? apart(*input) : input; }

  std::vector<Tensor> caches;

 private:
  static const void* storage_of(const Tensor& tensor) {
    return tensor.storage().unsafeGetStorageImpl();
  }

  std::vector<const void*> storages_;
};

void forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Arguments args(op, *stack);
  const Tensor x = args.tensor();
  const c10::ArrayRef<c10::IValue> given_weights = args.list();
  const std::string_view names = args.text();
  const Written written(args.list());
  const auto input = [&] { return written.apart(args.optional()); };
  Settings at{input(), input(), input(), input()};
  const OptionalTensor table = input(), lengths = input(), starts = input();
  at.scale = args.optional_real(), at.gated = args.flag();
  Call call{x, true, args.real(), args.text(), args.flag()};
  at.top_k = args.integer(), at.renormalize = args.flag();

  if (at.slots) {
    TORCH_CHECK(!at.mask, "mask must be None with a paged cache");
    TORCH_CHECK(table && lengths, "slots needs ", table ? "lengths" : "block_table");
    at.paged.emplace(*table, *lengths, starts.value_or(Tensor()), call.rows);
  } else {
    TORCH_CHECK(!table && !lengths && !starts,
                table     ? "block_table"
                : lengths ? "lengths"
                          : "query_starts",
                " needs slots");
  }
  std::vector<Tensor> weights;
  weights.reserve(given_weights.size());
  for (const c10::IValue& each : given_weights) weights.push_back(written.apart(each.toTensor()));
  std::vector<decltype(words_of(names))> by_layer;
  size_t count = 0;
  for (size_t begin = 0, end; begin <= names.size(); begin = end + 1) {
    end = std::min(names.find(';', begin), names.size());
    count += by_layer.emplace_back(words_of(names.substr(begin, end - begin))).size();
  }
  TORCH_CHECK(weights.size() == count, "weights must have a tensor for each of the ", count,
              " names, got ", weights.size());
  TORCH_CHECK(written.caches.size() == 2 * by_layer.size(),
              "caches must have two tensors for each of ", by_layer.size(), " layers, got ",
              written.caches.size());

  const Tensor out = empty(x.sizes(), call.dtype);
  std::deque<Layer> layers;
  for (const Tensor* next = weights.data(); const auto& own : by_layer) {
    try {
      const Tensor* const caches = &written.caches[2 * layers.size()];
      layers.emplace_back(call, out, NamedWeights(own, next), caches, at);
    } catch (const c10::Error& error) {
      TORCH_CHECK(false, "in layer ", layers.size(), ", ", error.msg());
    }
    next += own.size();
  }
  if (call.rows > 0) std::memcpy(out.mutable_data_ptr(), call.x.const_data_ptr(), out.nbytes());
  call.run([&](Member& member) {
    for (Layer& layer : layers) layer.run(member);
  });
  stack->push_back(out);
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("decoder_layers", torch::CppFunction::makeFromBoxedFunction<forward>());
}

}  // namespace pypto_ops::decoder_layers
