#include "ops/attention/attention_bundles.h"

#include <bit>

#include "ops/attention/attention_problem.h"

namespace pypto_ops::attention {
namespace {

// The cost of one key, in units of its products with one row. For a few rows, keys are not packed.
constexpr int64_t key_cost(int64_t rows) {
  return rows <= 16 ? rows + 3 : rows + rows / 8 + 12;
}

// Bundles are made for about this many slots at a time, which bounds their memory.
constexpr int64_t kSlabSlots = 1 << 20;

// Halves a span of queries recursively, and picks the cheapest bundles among those parts.
template <class Index>
class Bundler {
 public:
  Bundler(const Tensor& indices, int64_t entry, const cpu::AttentionArgs& whole)
      : indices_(indices.accessor<const Index, 3>()[entry]),
        entry_(entry),
        slots_(indices.size(2)),
        keys_(whole.keys),
        group_(whole.group),
        set_words_(at::divup(keys_, 64)) {}

  std::vector<Bundle> cut(cpu::Range span) {
    std::vector<Bundle> bundles;
    // With so many keys, the bit sets would cost more than attention does.
    if (set_words_ > 4 * slots_) {
      for (int64_t query = span.begin; query < span.end; ++query) bundles.push_back(alone(query));
      return bundles;
    }
    span_ = span;
    bits_.assign((2 * span.size() - 1) * set_words_, 0);
    nodes_.resize(2 * span.size() - 1);
    plan(span);
    collect(span, bundles);
    return bundles;
  }

 private:
  struct Node {
    int64_t keys, cost;
    bool is_whole;
  };

  static int64_t middle(cpu::Range part) { return part.begin + part.size() / 2; }

  // Single queries are the even nodes, and each longer part has the odd one at its middle.
  int64_t node_of(cpu::Range part) const {
    return part.size() == 1 ? 2 * (part.begin - span_.begin) : 2 * (middle(part) - span_.begin) - 1;
  }

  uint64_t* bits_of(cpu::Range part) { return bits_.data() + node_of(part) * set_words_; }

  template <class Body>
  void each_key(int64_t query, Body body) const {
    const Index* const row = indices_[query].data();
    for (int64_t slot = 0, slots = slots_, keys = keys_; slot < slots; ++slot) {
      const int64_t key = row[slot];
      TORCH_CHECK(key < keys, "indices[", entry_, ", ", query, ", ", slot, "] is ", key,
                  ", but there are ", keys, " keys");
      if (key >= 0) body(key);
    }
  }

  int64_t plan(cpu::Range part) {
    uint64_t* const bits = bits_of(part);
    int64_t apart = INT64_MAX, keys = 0;
    if (part.size() == 1) {
      each_key(part.begin, [=](int64_t key) { bits[key >> 6] |= uint64_t{1} << (key & 63); });
    } else {
      const cpu::Range left{part.begin, middle(part)}, right{middle(part), part.end};
      apart = plan(left) + plan(right);
      std::transform(bits_of(left), bits_of(left) + set_words_, bits_of(right), bits,
                     std::bit_or());
    }
    for (int64_t word = 0; word < set_words_; ++word)
      keys += bits[word] ? std::popcount(bits[word]) : 0;
    const int64_t together = (keys + 1) * key_cost(part.size() * group_);
    return (nodes_[node_of(part)] = {keys, std::min(together, apart), together <= apart}).cost;
  }

  void collect(cpu::Range part, std::vector<Bundle>& bundles) {
    const Node& node = nodes_[node_of(part)];
    if (!node.is_whole) {
      collect({part.begin, middle(part)}, bundles);
      return collect({middle(part), part.end}, bundles);
    }
    Bundle& bundle = bundles.emplace_back(part.begin, part.size(), node.keys);
    bundle.picks.resize(node.keys + cpu::kKeyBlock);
    int32_t *const picks = bundle.picks.data(), *next = picks;
    for (int64_t word = 0; word < set_words_; ++word) {
      for (uint64_t left = bits_of(part)[word]; left; left &= left - 1) {
        *next++ = word * 64 + std::countr_zero(left);
      }
    }
    if (part.size() == 1) return;
    bundle.mask.resize(part.size() * node.keys);
    for (int64_t i = 0, keys = node.keys; i < part.size(); ++i) {
      const uint64_t* const own = bits_of({part.begin + i, part.begin + i + 1});
      uint8_t* const row = bundle.mask.data() + i * keys;
      for (int64_t j = 0; j < keys; ++j) row[j] = own[picks[j] >> 6] >> (picks[j] & 63) & 1;
    }
  }

  Bundle alone(int64_t query) const {
    std::vector<int32_t> picks;
    each_key(query, [&](int64_t key) { picks.push_back(key); });
    std::ranges::sort(picks);
    const int64_t keys = std::unique(picks.begin(), picks.end()) - picks.begin();
    picks.resize(keys + cpu::kKeyBlock);
    return {query, 1, keys, std::move(picks)};
  }

  const at::TensorAccessor<const Index, 2> indices_;
  const int64_t entry_, slots_, keys_, group_, set_words_;
  cpu::Range span_{};
  std::vector<uint64_t> bits_;  // For each node, the keys that any of its queries has chosen.
  std::vector<Node> nodes_;
};

template <class Index>
std::vector<Bundle> bundles_of(const Tensor& indices, int64_t entry,
                               const cpu::AttentionArgs& whole, cpu::Range slab, int64_t span) {
  std::vector<std::vector<Bundle>> by_span(at::divup(slab.size(), span));
  at::parallel_for(0, by_span.size(), grain(span * indices.size(2)), [&](int64_t from, int64_t to) {
    Bundler<Index> bundler(indices, entry, whole);
    for (int64_t i = from; i < to; ++i) {
      const int64_t first = slab.begin + i * span;
      by_span[i] = bundler.cut({first, std::min(first + span, slab.end)});
    }
  });
  std::vector<Bundle> all;
  for (std::vector<Bundle>& some : by_span) std::ranges::move(some, std::back_inserter(all));
  return all;
}

// Whether no element has all of these bits.
template <class Bits>
bool lacks_bits(const Tensor& dense, Bits bits) {
  const Bits* const all = static_cast<const Bits*>(dense.const_data_ptr());
  std::atomic<bool> is_found = false;
  at::parallel_for(0, dense.numel(), 8 * grain(1), [&](int64_t begin, int64_t end) {
    Bits found = 0;
#pragma omp simd reduction(| : found)
    for (int64_t i = begin; i < end; ++i) found |= Bits(all[i] & bits) == bits;
    if (found) is_found = true;
  });
  return !is_found;
}

}  // namespace

cpu::Heads Bundle::place(cpu::Heads all, int64_t entry, int64_t element) const {
  if (all.data) {
    all.data =
        static_cast<char*>(all.data) + (entry * all.batch_step + first * all.token_step) * element;
  }
  return all;
}

cpu::AttentionArgs Bundle::args(cpu::AttentionArgs own, int64_t entry, int64_t element) const {
  own.query = place(own.query, entry, element);
  for (cpu::Heads* each : {&own.key, &own.value, &own.rotary}) {
    *each = Bundle{}.place(*each, entry, element);
  }
  own.batch = 1, own.queries = queries, own.keys = keys, own.picks = picks.data();
  if (!mask.empty()) {
    own.mask = {const_cast<uint8_t*>(mask.data()), 0, 0, keys};
    own.mask_key_step = 1, own.mask_dtype = cpu::DType::u8;
  }
  return own;
}

void check_indices(const Tensor& indices, int64_t batch, int64_t queries) {
  check_index_dtype(indices, "indices");
  check_axes(indices, "indices", 3, "batch, queries, slots");
  check_shape(indices, "indices", {batch, queries, indices.size(2)});
}

void for_each_slab(const Tensor& given, const cpu::AttentionArgs& whole, bool apart,
                   c10::function_ref<void(int64_t, const std::vector<Bundle>&)> body) {
  TORCH_CHECK(whole.keys <= INT32_MAX, "indices can choose among at most ", INT32_MAX,
              " keys, got ", whole.keys);
  const Tensor indices = with_contiguous_rows(given);
  const int64_t span = apart ? 1 : std::max<int64_t>(1, cpu::kAttentionRows / whole.group);
  const int64_t slab = span * at::divup(kSlabSlots, span * (indices.size(2) + cpu::kKeyBlock));
  const auto make = indices.scalar_type() == at::kInt ? bundles_of<int32_t> : bundles_of<int64_t>;
  for (int64_t entry = 0; entry < whole.batch; ++entry) {
    for (int64_t first = 0; first < whole.queries; first += slab) {
      body(entry,
           make(indices, entry, whole, {first, std::min(first + slab, whole.queries)}, span));
    }
  }
}

bool is_finite(const Tensor& result) {
  const at::ScalarType type = result.scalar_type();
  if (type == at::kDouble) return lacks_bits<uint64_t>(result, 0x7ffull << 52);
  if (type == at::kFloat) return lacks_bits<uint32_t>(result, 0xffu << 23);
  return lacks_bits<uint16_t>(result, type == at::kHalf ? 0x1f << 10 : 0xff << 7);
}

void attend_chosen(const Tensor& indices, const cpu::AttentionArgs& whole, const Tensor& out,
                   cpu::Heads top, cpu::Heads total) {
  const int64_t element = out.element_size(), wide = std::max<int64_t>(element, sizeof(float));
  const bool may_split = !top.data && whole.queries * whole.key_heads < kEnoughTasks;
  const auto attend = [&](int64_t entry, const std::vector<Bundle>& bundles) {
    ForwardJobs jobs;
    for (const Bundle& bundle : bundles) {
      const cpu::AttentionArgs args = bundle.args(whole, entry, element);
      ForwardJob& job = jobs.emplace_back(args, bundle.place(Part{}.place(out), entry, element),
                                          may_split ? splits_for(args) : 1, bundles.size() - 1);
      job.output.top = bundle.place(top, entry, wide);
      job.output.total = bundle.place(total, entry, wide);
    }
    run_and_merge(jobs);
  };
  for_each_slab(indices, whole, false, attend);
  if (whole.queries > 1 && !is_finite(out)) for_each_slab(indices, whole, true, attend);
}

}  // namespace pypto_ops::attention
