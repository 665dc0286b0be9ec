#include "ops/decoding/qkv_block.h"

#include "cpu/norms/rope.h"

namespace pypto_ops::qkv_block {

using namespace blocks;

void check_caches(const Call& call, const Tensor& keys, const Tensor& values, bool are_written) {
  check_dtype(keys, "key_cache", call.dtype);
  TORCH_CHECK(keys.dim() == 4 && keys.size(0) == call.batch && keys.size(3) > 0,
              "key_cache must have shape [", call.batch,
              ", heads, capacity, size], with a size of 1 or more, got ", keys.sizes());
  check_like(values, "value_cache", call.dtype, keys.sizes());
  if (!are_written) return;
  check_writable(keys, "key_cache");
  check_writable(values, "value_cache");
}

Caches rows_from(const Call& call, const Tensor& keys, const Tensor& values, int64_t position) {
  const auto writer = [&](const Tensor& cache) {
    std::vector<int64_t> places(call.rows);
    for (int64_t i = 0; i < call.rows; ++i) {
      places[i] =
          i / call.tokens * cache.stride(0) + (position + i % call.tokens) * cache.stride(2);
    }
    return CacheWriter(cache, 1, std::move(places));
  };
  return {writer(keys), writer(values), keys.size(1), keys.size(3)};
}

void check_tables(const Call& call, const Tensor& cos, const Tensor& sin, int64_t size) {
  check_dtype(cos, "cos", call.dtype);
  TORCH_CHECK(cos.dim() == 3 && (cos.size(0) == call.batch || cos.size(0) == 1) &&
                  cos.size(1) == call.tokens && cos.size(2) % 2 == 0 && 0 < cos.size(2) &&
                  cos.size(2) <= size,
              "cos must have shape [", call.batch, " or 1, ", call.tokens,
              ", channels], with an even number of channels from 2 to ", size, ", got ",
              cos.sizes());
  check_like(sin, "sin", call.dtype, cos.sizes());
}

Block::Block(Call& call, const Table& x, const Weights& weights, const Tensor& cos,
             const Tensor& sin, Caches caches, bool gated)
    : rows_(call.rows),
      caches_(std::move(caches)),
      input_(call, x, weights.norm, "norm_weight"),
      q_(call, weights.q, "q_", call.hidden) {
  const int64_t size = caches_.size, pitch = gated ? 2 * size : size;
  check_tables(call, cos, sin, size);
  TORCH_CHECK(q_.features() % pitch == 0, "q_weight must have a multiple of ", pitch, " rows, got ",
              q_.features());
  const int64_t width = caches_.heads * size;
  if (weights.k) k_.emplace(call, *weights.k, "k_", call.hidden).check_features(width);
  if (weights.v) v_.emplace(call, *weights.v, "v_", call.hidden).check_features(width);
  if (weights.q_norm) q_norm_ = call.norm(*weights.q_norm, "q_norm_weight", size);
  if (weights.k_norm) k_norm_ = call.norm(*weights.k_norm, "k_norm_weight", size);
  if (weights.has_value_norm) v_norm_.emplace(size, call.dtype, Tensor(), "", call.eps, call.style);

  heads = q_.features() / pitch;
  cos_ = cos.contiguous(), sin_ = sin.contiguous();
  queries_ = call.table(q_.features());
  for (Table* each : {&keys_, &values_, &rotated_keys_}) *each = call.table(width);
  products_ = {q_.product(call, input_.out, queries_)};
  if (k_) products_.push_back(k_->product(call, input_.out, keys_));
  if (v_) products_.push_back(v_->product(call, input_.out, values_));
}

// Normalises a token's heads in place, and writes them rotated. In `from`, a gate may lie between
// the heads.
void Block::rotate(int64_t row, const Table& from, const std::optional<rms_norm::Norm>& norm,
                   const Table& to) const {
  const cpu::Extent extent{to.width / caches_.size, caches_.size};
  const cpu::Rows each = from.recut(from.width / extent.rows, row).rows;
  const auto angles = [&](const Tensor& table) {
    return Table(table).recut(0, row % (table.size(0) * table.size(1))).rows;
  };
  if (norm) norm->forward(extent, each, {}, each);
  PYPTO_LOOP(rope)({.channels = cos_.size(2)}, extent, each, angles(cos_), angles(sin_),
                   to.recut(caches_.size, row).rows);
}

void Block::write_caches() const {
  const int64_t size = caches_.size;
  if (!v_) std::memcpy(values_.rows.data, keys_.rows.data, rows_ * keys_.rows.stride);
  const cpu::Rows values = values_.recut(size).rows;
  if (v_norm_) v_norm_->forward({rows_ * caches_.heads, size}, values, {}, values);
  for (int64_t row = 0; row < rows_; ++row) rotate(row, keys_, k_norm_, rotated_keys_);
  caches_.keys.write({rotated_keys_.rows.data, 0, size, keys_.width}, {0, caches_.heads});
  caches_.values.write({values_.rows.data, 0, size, keys_.width}, {0, caches_.heads});
}

void Block::run(Member& member, Products next) const {
  const int64_t size = caches_.size;
  input_.run(member, products_);
  member.multiply(products_);
  member.expect(next);
  // One task writes the caches, so if two tokens have the same slot, the later one wins.
  member.share(1 + rows_, [&](int64_t task) {
    if (task == 0) return k_ ? write_caches() : void();
    rotate(task - 1, queries_, q_norm_, query);
    for (int64_t head = 0; head < gate.width / size; ++head) {
      std::memcpy(gate.from(task - 1, head * size).data,
                  queries_.from(task - 1, (2 * head + 1) * size).data, size * gate.element);
    }
  });
}

void forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Arguments args(op, *stack);
  const Tensor x = args.tensor();
  Weights weights{args.tensor(), args.operands(), args.operands(), args.operands()};
  Tensor tables[] = {args.tensor(), args.tensor()};
  const Tensor key_cache = args.tensor(), value_cache = args.tensor();
  const int64_t position = args.integer();
  weights.q_norm = args.optional(), weights.k_norm = args.optional();
  const bool gated = args.flag();
  Call call{x, true, args.real(), args.text(), args.flag()};

  check_caches(call, key_cache, value_cache);
  check_apart(value_cache, "value_cache", key_cache, "key_cache");
  const int64_t size = key_cache.size(3), last = key_cache.size(2) - call.tokens;
  TORCH_CHECK(0 <= position && position <= last, "position must be between 0 and ", last, ", got ",
              position);
  // Only these are still read while the caches are written.
  for (Tensor& table : tables) {
    table = copy_if_overlapping(copy_if_overlapping(table, key_cache), value_cache);
  }
  Block block(call, call.x, weights, tables[0], tables[1],
              rows_from(call, key_cache, value_cache, position), gated);
  const int64_t width = block.heads * size;
  const Tensor query = empty({call.batch, call.tokens, width}, call.dtype);
  const Tensor gate = empty({call.batch, call.tokens, gated ? width : 0}, call.dtype);
  block.query = query, block.gate = gate;
  call.run([&](Member& member) { block.run(member); });
  query.unsafeGetTensorImpl()->set_sizes_and_strides(
      at::IntArrayRef{call.batch, block.heads, call.tokens, size},
      {call.tokens * width, size, width, 1});
  torch::jit::push(*stack, query, gate);
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("qkv_block", torch::CppFunction::makeFromBoxedFunction<forward>());
}

}  // namespace pypto_ops::qkv_block
