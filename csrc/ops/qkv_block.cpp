#include <cstring>

#include "cpu/rope.h"
#include "ops/blocks.h"
#include "ops/product_lists.h"

namespace pypto_ops::qkv_block {

using namespace blocks;

void check_caches(const Tensor& x, const Tensor& keys, const Tensor& values, int64_t position) {
  check_dtype(keys, "key_cache", x.scalar_type());
  TORCH_CHECK(keys.dim() == 4 && keys.size(0) == x.size(0) && keys.size(3) > 0,
              "key_cache must have shape [", x.size(0),
              ", heads, capacity, size], with a size of 1 or more, got ", keys.sizes());
  check_like(values, "value_cache", x.scalar_type(), keys.sizes());
  check_writable(keys, "key_cache");
  check_writable(values, "value_cache");
  const int64_t last = keys.size(2) - x.size(1);
  TORCH_CHECK(0 <= position && position <= last, "position must be between 0 and ", last, ", got ",
              position);
}

void check_tables(const Tensor& x, const Tensor& cos, const Tensor& sin, int64_t size) {
  check_dtype(cos, "cos", x.scalar_type());
  TORCH_CHECK(cos.dim() == 3 && (cos.size(0) == x.size(0) || cos.size(0) == 1) &&
                  cos.size(1) == x.size(1) && cos.size(2) % 2 == 0 && 0 < cos.size(2) &&
                  cos.size(2) <= size,
              "cos must have shape [", x.size(0), " or 1, ", x.size(1),
              ", channels], with an even number of channels from 2 to ", size, ", got ",
              cos.sizes());
  check_like(sin, "sin", x.scalar_type(), cos.sizes());
}

// One token of a contiguous [batch, tokens, features], as heads that start `pitch` elements apart.
cpu::Rows heads_of(const Tensor& tensor, int64_t token, int64_t pitch) {
  cpu::Rows rows = rows_of(tensor);
  rows.data += token * rows.stride;
  rows.stride = pitch * tensor.element_size();
  return rows;
}

// Normalises the first `size` of every `pitch` features in place, and returns them rotated.
Tensor rotated(const Tensor& projected, int64_t size, int64_t pitch,
               const std::optional<rms_norm::Norm>& norm, const Tensor& cos, const Tensor& sin) {
  const int64_t batch = projected.size(0), tokens = projected.size(1);
  const cpu::Extent extent{projected.size(2) / pitch, size};
  const Tensor out = empty({batch, tokens, extent.rows * size}, projected.scalar_type());
  for (int64_t token = 0; token < batch * tokens; ++token) {
    const cpu::Rows heads = heads_of(projected, token, pitch);
    const int64_t angle = token % (cos.size(0) * tokens);
    on_this_thread([&] {
      if (norm) norm->forward(extent, heads, {}, heads);
      PYPTO_LOOP(rope)({.channels = cos.size(2)}, extent, heads, heads_of(cos, angle, 0),
                       heads_of(sin, angle, 0), heads_of(out, token, size));
    });
  }
  return out;
}

void write(const Tensor& cache, int64_t position, const Tensor& projected) {
  const int64_t batch = cache.size(0), heads = cache.size(1), size = cache.size(3);
  const int64_t tokens = projected.size(1), element = cache.element_size();
  if (cache.stride(3) != 1) {
    cache.narrow(2, position, tokens)
        .transpose(1, 2)
        .copy_(projected.view({batch, tokens, heads, size}));
    return;
  }
  char* const to = static_cast<char*>(cache.mutable_data_ptr());
  const char* from = rows_of(projected).data;
  for (int64_t b = 0; b < batch; ++b) {
    for (int64_t row = position; row < position + tokens; ++row) {
      for (int64_t head = 0; head < heads; ++head, from += size * element) {
        const int64_t at = b * cache.stride(0) + head * cache.stride(1) + row * cache.stride(2);
        std::memcpy(to + at * element, from, size * element);
      }
    }
  }
}

void forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Arguments args(op, *stack);
  const Tensor x = args.tensor(), norm_weight = args.tensor();
  const Operands operands[] = {args.operands(), args.operands(), args.operands()};
  const Tensor cos = args.tensor(), sin = args.tensor();
  const Tensor key_cache = args.tensor(), value_cache = args.tensor();
  const int64_t position = args.integer();
  const OptionalTensor q_norm_weight = args.optional(), k_norm_weight = args.optional();
  const bool gated = args.flag();
  const double eps = args.real();
  const std::string_view style = args.text();
  const bool quantize_input = args.flag();

  check_input(x, true);
  const at::ScalarType dtype = x.scalar_type();
  const int64_t batch = x.size(0), tokens = x.size(1), hidden = x.size(2);
  const auto norm = checked_norm(norm_weight, "norm_weight", dtype, hidden, eps, style);
  check_caches(x, key_cache, value_cache, position);
  const int64_t size = key_cache.size(3), pitch = gated ? 2 * size : size;
  check_tables(x, cos, sin, size);
  const Projection q(operands[0], "q_", dtype, hidden, quantize_input);
  TORCH_CHECK(q.features() % pitch == 0, "q_weight must have a multiple of ", pitch, " rows, got ",
              q.features());
  const Projection k(operands[1], "k_", dtype, hidden, quantize_input);
  const Projection v(operands[2], "v_", dtype, hidden, quantize_input);
  k.check_features(key_cache.size(1) * size);
  v.check_features(key_cache.size(1) * size);
  std::optional<rms_norm::Norm> q_norm, k_norm;
  if (q_norm_weight)
    q_norm = checked_norm(*q_norm_weight, "q_norm_weight", dtype, size, eps, style);
  if (k_norm_weight)
    k_norm = checked_norm(*k_norm_weight, "k_norm_weight", dtype, size, eps, style);

  const MayFlush flush({x, norm.weight(), norm.eps(), q.factor(), k.factor(), v.factor(), cos,
                        q_norm ? q_norm->weight() : 1.0, k_norm ? k_norm->weight() : 1.0});
  const Tensor n = normed(norm, x);
  const Tensor queries = q.result_for(x), keys = k.result_for(x), values = v.result_for(x);
  if (x.numel() > 0) {
    run_all_in_parallel({q.product(n, queries), k.product(n, keys), v.product(n, values)});
  }
  const int64_t heads = q.features() / pitch;
  const Tensor dense_cos = cos.contiguous(), dense_sin = sin.contiguous();
  const Tensor query = rotated(queries, size, pitch, q_norm, dense_cos, dense_sin);
  const Tensor gate = empty({batch, tokens, gated ? heads * size : 0}, dtype);
  for (int64_t head = 0, bytes = size * x.element_size(); head < gate.numel() / size; ++head) {
    std::memcpy(rows_of(gate).data + head * bytes, rows_of(queries).data + (2 * head + 1) * bytes,
                bytes);
  }
  // No input is read after the first write, so any may overlap the caches.
  write(key_cache, position, rotated(keys, size, size, k_norm, dense_cos, dense_sin));
  write(value_cache, position, values);
  query.unsafeGetTensorImpl()->set_sizes_and_strides(
      at::IntArrayRef{batch, heads, tokens, size}, {tokens * heads * size, size, heads * size, 1});
  torch::jit::push(*stack, query, gate);
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("qkv_block", torch::CppFunction::makeFromBoxedFunction<forward>());
}

}  // namespace pypto_ops::qkv_block
