// Checks every layer, and then runs all their blocks in one parallel region.
#include "ops/attention/attention_problem.h"
#include "ops/attention/paged_attention.h"
#include "ops/decoding/branches.h"
#include "ops/decoding/delta_block.h"
#include "ops/decoding/experts_block.h"
#include "ops/decoding/named_weights.h"
#include "ops/decoding/output_block.h"
#include "ops/decoding/qkv_block.h"
#include "ops/decoding/stream_branch.h"

namespace pypto_ops::decoder_layers {

using namespace blocks;

// The tensors of a call that a layer with attention may replace by its own.
struct Context {
  OptionalTensor cos, sin, mask, slots, table, lengths, starts;

  Context with_own(NamedWeights& named) const {
    const auto own = [&](const char* name, const OptionalTensor& shared) {
      OptionalTensor found = named.optional(name);
      return found ? found : shared;
    };
    return {own("cos", cos),
            own("sin", sin),
            own("mask", mask),
            own("slots", slots),
            own("block_table", table),
            own("lengths", lengths),
            own("query_starts", starts)};
  }

  void check_paging() const {
    TORCH_CHECK(!slots || !mask, "mask must be None with a paged cache");
    TORCH_CHECK(!slots || (table && lengths), "slots needs ", table ? "lengths" : "block_table");
    TORCH_CHECK(slots || !(table || lengths || starts),
                table     ? "block_table"
                : lengths ? "lengths"
                          : "query_starts",
                " needs slots");
  }
};

// What all the layers of a call share, besides its `Call`.
struct Settings {
  Context context;
  std::optional<double> scale, softcap;
  bool gated, renormalize, value_norm;
  int64_t top_k;
  std::string_view head_activation;
};

// A layer from its norm to the result of attention.
class Attention {
 public:
  // `caches` is null for a layer that shares another's KV cache, which it finds among its weights.
  Attention(Call& call, const Table& x, const Tensor& norm_weight, NamedWeights& named,
            const Tensor* caches, int64_t window, const Settings& at) {
    qkv_block::Weights weights{
        .norm = norm_weight, .q = named.operands("q_"), .q_norm = named.optional("q_norm_weight")};
    if (caches) {
      weights.k = named.operands("k_"), weights.v = named.optional_operands("v_");
      weights.k_norm = named.optional("k_norm_weight"), weights.has_value_norm = at.value_norm;
    }
    const Context own = at.context.with_own(named);
    own.check_paging();
    TORCH_CHECK(own.cos && own.sin, "attention needs ", own.cos ? "sin" : "cos");
    TORCH_CHECK(caches || !own.slots, "slots must be None for a layer that is given key_cache");
    keys_ = caches ? caches[0] : named.tensor("key_cache");
    values_ = caches ? caches[1] : named.tensor("value_cache");
    own.slots ? check_paged(call) : check_rows(call, caches);
    for (Tensor* cache : {&keys_, &values_}) {
      if (cache->stride(3) != 1)
        *cache = caches ? call.dense_in_place(*cache) : cache->contiguous();
    }
    const int64_t key_heads = keys_.size(own.slots ? 2 : 1), size = keys_.size(3);
    const auto pages = [&](const Tensor& cache) {
      return CacheWriter(cache, 2, paged_attention::checked_places(*own.slots, call.rows, cache));
    };
    qkv_.emplace(call, x, weights, *own.cos, *own.sin,
                 own.slots ? qkv_block::Caches{pages(keys_), pages(values_), key_heads, size}
                 : caches  ? qkv_block::rows_from(call, keys_, values_, keys_.size(2) - call.tokens)
                           : qkv_block::Caches{{}, {}, key_heads, size},
                 at.gated);
    const int64_t heads = qkv_->heads, width = heads * size;
    TORCH_CHECK(heads % key_heads == 0, "key_cache has ", key_heads,
                " heads, which does not divide the ", heads, " of q_weight");
    out = call.table(width), qkv_->query = call.table(width);
    if (at.gated) qkv_->gate = call.table(width);

    const cpu::Heads query{qkv_->query.rows.data, call.tokens * width, size, width};
    const cpu::Heads result{out.rows.data, call.tokens * width, size, width};
    scoring_ = {heads, call.dtype, window ? std::optional(window) : std::nullopt,
                named.optional("sinks"), at.softcap};
    if (own.slots) {
      paged_.emplace(*own.table, *own.lengths, own.starts.value_or(Tensor()), call.rows);
      jobs_ = paged_->jobs(query, result, heads, keys_, values_, at.scale, scoring_);
      unused_ = {paged_->end(), call.rows};
    } else {
      const cpu::AttentionArgs args = over_rows(call, query, heads, own.mask, at.scale);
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
  void check_paged(const Call& call) const {
    paged_attention::check_caches(keys_, values_);
    check_dtype(keys_, "key_cache", call.dtype);
    TORCH_CHECK(keys_.size(3) > 0, "key_cache must have heads of size 1 or more");
    check_shape(values_, "value_cache", keys_.sizes());
    check_writable(keys_, "key_cache");
    check_writable(values_, "value_cache");
  }

  void check_rows(const Call& call, bool are_written) const {
    TORCH_CHECK(keys_.dim() != 4 || keys_.size(2) >= call.tokens,
                "key_cache must have a row for each of ", call.tokens, " tokens, got ",
                keys_.sizes());
    qkv_block::check_caches(call, keys_, values_, are_written);
    attention::check_head_size(keys_, "key_cache");
  }

  cpu::AttentionArgs over_rows(const Call& call, cpu::Heads query, int64_t heads,
                               const OptionalTensor& mask, std::optional<double> scale) const {
    const attention::Part whole{};
    cpu::AttentionArgs args{.query = query,
                            .key = whole.place(keys_),
                            .value = whole.place(values_),
                            .dtype = float_dtype(keys_, "key_cache"),
                            .batch = call.batch,
                            .key_heads = keys_.size(1),
                            .group = heads / keys_.size(1),
                            .queries = call.tokens,
                            .keys = keys_.size(2),
                            .head_size = keys_.size(3),
                            .value_size = keys_.size(3),
                            .is_causal = !mask && call.tokens > 1,
                            .scale = attention::scale_for(scale, keys_.size(3)),
                            .past = keys_.size(2) - call.tokens};
    if (mask) attention::set_step_mask(args, *mask, /*may_be_added=*/true);
    scoring_.apply(args);
    return args;
  }

  Tensor keys_, values_;
  std::optional<qkv_block::Block> qkv_;
  attention::Scoring scoring_;
  std::optional<paged_attention::Batch> paged_;
  attention::ForwardJobs jobs_;
  cpu::Range unused_{0, 0};  // The rows that only pad a paged batch.
  bool merges_ = false;
};

// It updates the hidden states `x` in place.
class Layer {
 public:
  Layer(Call& call, const Table& x, NamedWeights named, const Tensor* caches, int64_t window,
        const Settings& at) {
    call.work.reuse();
    const bool has_delta_rule = caches && named.has("qkv_weight");
    has_streams_ = caches && named.has("inject_weight");
    call.hidden = has_streams_ ? stream_width(call.x, named) : x.width;
    if (has_delta_rule) {
      TORCH_CHECK(window == 0, "windows must have 0 for a layer with the delta rule");
      add_delta_rule(call, x, named, caches, at);
    } else {
      const Tensor norm = named.tensor("norm_weight");
      const Table& input = add_input(0, call, x, named, norm, has_streams_ ? caches + 2 : nullptr);
      attention_.emplace(call, input, norm, named, caches, window, at);
    }
    const Table& mixed = delta_ ? delta_->out : attention_->out;
    Projection out(call, named.operands("out_"), "out_", mixed.width);
    out.check_features(call.hidden);
    const auto [residual, result] = add_result(0, call, x, named);
    output_.emplace(call, std::move(out), mixed, delta_ ? Table() : attention_->gate(), residual,
                    result);
    add_second_half(call, x, named, at);
    named.check_all_are_taken();
  }

  void run(Member& member) {
    if (streams_[0]) streams_[0]->begin(member);
    if (attention_) attention_->run(member, output_->product());
    if (delta_) delta_->run(member, output_->product());
    output_->run(member);
    streams_[0] ? streams_[0]->end(member) : ends_[0]->run(member);
    if (streams_[1]) streams_[1]->begin(member);
    if (streams_[1] && experts_) streams_[1]->clear(member);
    if (experts_) experts_->run(member);
    if (mlp_) mlp_->run_with_norm(member);
    if (streams_[1]) streams_[1]->end(member);
    if (ends_[1]) ends_[1]->run(member);
    if (input_) input_->run(member), ends_[2]->run(member);
  }

 private:
  static constexpr std::array kPostNorms{"post_norm_weight", "mlp_post_norm_weight",
                                         "input_post_norm_weight"};

  branches::End& add_end(int which, Call& call, const Table& x, NamedWeights& named) {
    return ends_[which].emplace(call, x, named.optional(kPostNorms[which]), kPostNorms[which]);
  }

  // `which` is 0 for attention or the delta rule, and 1 for the MLP. Returns that branch's input. A
  // mix of streams is left in `mixed`, if there is one.
  const Table& add_input(int which, Call& call, const Table& x, NamedWeights& named,
                         const Tensor& norm_weight, const Tensor* mixed = nullptr) {
    if (!has_streams_) return x;
    if (mixed) {
      check_like(*mixed, "mixed", call.dtype, {call.batch, call.tokens, call.hidden});
      check_writable(*mixed, "mixed");
    }
    const Table input = mixed ? call.dense_in_place(*mixed) : call.table(call.hidden);
    return streams_[which].emplace(call, x, named, norm_weight, kBranchNames[which], input).input;
  }

  // Returns the residual of a branch's last product, and where that product goes.
  std::pair<Table, Table> add_result(int which, Call& call, const Table& x, NamedWeights& named) {
    if (has_streams_) return {Table(), streams_[which]->result};
    const branches::End& end = add_end(which, call, x, named);
    return {end.residual, end.out};
  }

  // Only a layer whose MLP has a norm after it may have an input of its own, or a scalar.
  void add_mlp(Call& call, const Table& x, NamedWeights& named, const mlp_block::Weights& weights) {
    const bool has_post_norm = !has_streams_ && named.has(kPostNorms[1]);
    const auto [residual, result] = add_result(1, call, x, named);
    mlp_.emplace(call, *mlp_input_, weights, residual, result);
    if (!has_post_norm) return;
    branches::End* end = &*ends_[1];
    if (const OptionalTensor input = named.optional("layer_input")) {
      TORCH_CHECK(named.has(kPostNorms[2]), "names lacks ", kPostNorms[2]);
      end = &add_end(2, call, x, named);
      input_.emplace(call, x, *input, named.operands("input_gate_"), named.operands("input_down_"),
                     *end);
    }
    if (const OptionalTensor scalar = named.optional("layer_scalar")) {
      end->scale_by(call, *scalar, "layer_scalar");
    }
  }

  void add_delta_rule(Call& call, const Table& x, NamedWeights& named, const Tensor* caches,
                      const Settings& at) {
    at.context.check_paging();
    TORCH_CHECK(!at.context.slots, "slots must be None for a layer with the delta rule");
    delta_block::Weights weights{
        named.tensor("norm_weight"), named.operands("qkv_"),  named.operands("z_"),
        named.operands("b_"),        named.operands("a_"),    named.tensor("conv_weight"),
        named.tensor("a_log"),       named.tensor("dt_bias"), named.tensor("head_norm_weight")};
    if (weights.conv.dim() == 3) weights.conv = weights.conv.squeeze(1);
    weights.activation = at.head_activation;
    delta_.emplace(call, add_input(0, call, x, named, weights.norm), weights, caches[0], caches[1],
                   caches[1].dim() == 5);
    delta_->out = call.table(delta_->features());
  }

  void add_second_half(Call& call, const Table& x, NamedWeights& named, const Settings& at) {
    std::optional<mlp_block::Weights> mlp;
    if (named.has("gate_weight")) {
      mlp = {named.operands("gate_"), named.operands("up_"), named.operands("down_")};
    }
    const bool has_experts = named.has("router_weight");
    if (!mlp && !has_experts) return;
    const Tensor norm = named.tensor("mlp_norm_weight");
    mlp_input_.emplace(call, add_input(1, call, x, named, norm), norm, "mlp_norm_weight");
    if (!has_experts) return add_mlp(call, x, named, *mlp);
    const experts_block::Weights weights{named.operands("router_"), named.stack("experts_gate_up_"),
                                         named.stack("experts_down_"), mlp,
                                         mlp ? named.operands("shared_") : Operands{}};
    const Table& sum = has_streams_ ? streams_[1]->result : x;
    experts_ = std::make_unique<experts_block::Block>(call, sum, *mlp_input_, weights, at.top_k,
                                                      at.renormalize);
  }

  bool has_streams_;
  std::array<std::optional<StreamBranch>, 2> streams_;
  std::optional<Attention> attention_;
  std::optional<delta_block::Block> delta_;
  std::optional<output_block::Block> output_;
  std::optional<InputNorm> mlp_input_;
  std::optional<mlp_block::Mlp> mlp_;
  std::unique_ptr<experts_block::Block> experts_;
  std::optional<branches::GatedInput> input_;
  std::array<std::optional<branches::End>, kPostNorms.size()> ends_;
};

// The caches, and copies of the inputs that lie among them.
class Written {
 public:
  explicit Written(c10::ArrayRef<c10::IValue> list) {
    for (const c10::IValue& each : list) caches.push_back(each.toTensor());
    for (const Tensor& cache : caches) storages_.push_back(storage_of(cache));
    std::ranges::sort(storages_);
  }

  // Checks the next layer's caches. Paged layers may share theirs with other layers, since each can
  // have its own slots.
  void check_next_layer(size_t count, bool is_paged) {
    Addresses own;
    Addresses& taken = is_paged ? own : dense_;
    for (const size_t end = checked_ + count; checked_ < end; ++checked_) {
      const void* const address = caches[checked_].const_data_ptr();
      for (const auto& [other_address, other] : taken) {
        if (other_address != address) continue;
        check_apart(caches[checked_], name_of(checked_).c_str(), caches[other],
                    name_of(other).c_str());
      }
      taken.emplace_back(address, checked_);
    }
  }

  Tensor apart(Tensor input) const {
    if (!std::ranges::binary_search(storages_, storage_of(input))) return input;
    for (const Tensor& cache : caches) input = copy_if_overlapping(input, cache);
    return input;
  }

  OptionalTensor apart(const OptionalTensor& input) const { return input ? apart(*input) : input; }

  std::vector<Tensor> caches;

 private:
  using Addresses = c10::SmallVector<std::pair<const void*, size_t>, 4>;

  static std::string name_of(size_t index) { return c10::str("caches[", index, "]"); }

  static const void* storage_of(const Tensor& tensor) {
    return tensor.storage().unsafeGetStorageImpl();
  }

  std::vector<const void*> storages_;
  Addresses dense_;  // Of the caches that are not paged, each with its index.
  size_t checked_ = 0;
};

// How many of the caches belong to a layer with these names.
size_t caches_of(c10::ArrayRef<std::string_view> names) {
  const auto has = [&](std::string_view name) { return std::ranges::count(names, name) > 0; };
  return has("key_cache") ? 0 : has("inject_weight") && !has("qkv_weight") ? 3 : 2;
}

void forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Arguments args(op, *stack);
  const Tensor x = args.tensor();
  const c10::ArrayRef<c10::IValue> given_weights = args.list();
  const std::string_view names = args.text();
  Written written(args.list());
  const auto input = [&] { return written.apart(args.optional()); };
  Settings at{.context = {input(), input(), input(), input(), input(), input(), input()}};
  at.scale = args.optional_real(), at.gated = args.flag();
  Call call{x, true, args.real(), args.text(), args.flag()};
  at.top_k = args.integer(), at.renormalize = args.flag();
  const std::optional<std::vector<int64_t>> windows = args.integers();
  at.softcap = args.optional_real(), at.value_norm = args.flag();
  call.gating = Gating(args.text());
  at.head_activation = args.text();
  rms_norm::check_activation(at.head_activation, "head_activation");

  std::vector<Tensor> weights;
  weights.reserve(given_weights.size());
  for (const c10::IValue& each : given_weights) weights.push_back(written.apart(each.toTensor()));
  std::vector<decltype(split_names(names))> by_layer;
  size_t count = 0, wanted = 0;
  for (size_t begin = 0, end; begin <= names.size(); begin = end + 1) {
    end = std::min(names.find(';', begin), names.size());
    count += by_layer.emplace_back(split_names(names.substr(begin, end - begin))).size();
    wanted += caches_of(by_layer.back());
  }
  TORCH_CHECK(weights.size() == count, "weights must have a tensor for each of the ", count,
              " names, got ", weights.size());
  TORCH_CHECK(written.caches.size() == wanted, "caches must have ", wanted,
              " tensors for these layers, got ", written.caches.size());
  TORCH_CHECK(!windows || (windows->size() == by_layer.size() && std::ranges::min(*windows) >= 0),
              "windows must have a size, or 0 for none, for each of ", by_layer.size(),
              " layers, got ", at::IntArrayRef(*windows));

  const Tensor out = empty(x.sizes(), call.dtype);
  std::deque<Layer> layers;
  const Tensor* left = written.caches.data();
  for (const Tensor* next = weights.data(); const auto& own : by_layer) {
    try {
      const size_t writes = caches_of(own);
      const Tensor* const caches = writes ? std::exchange(left, left + writes) : nullptr;
      const int64_t window = windows ? (*windows)[layers.size()] : 0;
      written.check_next_layer(writes, at.context.slots || std::ranges::count(own, "slots"));
      layers.emplace_back(call, out, NamedWeights(own, next), caches, window, at);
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
