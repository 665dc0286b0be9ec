#include "cpu/attention.h"

#include <ATen/EmptyTensor.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include "ops/common.h"
#include "ops/matrix_units.h"

namespace pypto_ops::attention {

using cpu::kLargestHead;

// From this many rows a key head, products outweigh memory and matrix units pay.
constexpr int64_t kManyRows = 32;
// With fewer keys than fill a register, ATen's kernel turns a row of NaN into zeros.
constexpr int64_t kFewestAtenKeys = 16;
// Decoding has few tasks, so their keys are split. The splits do not depend on the number of
// threads, and so neither does the result.
constexpr int64_t kEnoughTasks = 64, kKeysPerSplit = 512;
// Backward sums over strips of rows, whose size does not depend on the threads either.
constexpr int64_t kStripRows = 96;

Tensor with_contiguous_rows(const Tensor& tensor) {
  return tensor.stride(3) == 1 ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

// An uninitialised [batch, heads, tokens, size] that is contiguous as [batch, tokens, heads, size].
Tensor empty_by_token(int64_t batch, int64_t heads, int64_t tokens, int64_t size,
                      at::ScalarType dtype) {
  const int64_t head_step = std::max<int64_t>(size, 1);
  const int64_t token_step = std::max<int64_t>(heads, 1) * head_step;
  return at::detail::empty_strided_cpu(
      {batch, heads, tokens, size},
      {std::max<int64_t>(tokens, 1) * token_step, head_step, token_step, 1}, dtype);
}

Tensor empty_by_token(const Tensor& like) {
  return empty_by_token(like.size(0), like.size(1), like.size(2), like.size(3), like.scalar_type());
}

// ATen's kernels choose their own layout.
Tensor by_token(const Tensor& result) {
  const Tensor wanted = empty_by_token(result);
  return result.strides() == wanted.strides() ? result : wanted.copy_(result);
}

cpu::Heads heads_of(const Tensor& tensor) {
  return {const_cast<void*>(tensor.const_data_ptr()), tensor.stride(0), tensor.stride(1),
          tensor.stride(2)};
}

// Checked arguments, in a layout that both our loops and ATen's flash kernel read.
struct Problem {
  Tensor query, key, value, mask;
  cpu::AttentionArgs args{};

  Problem(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& given_mask,
          bool is_causal, std::optional<double> scale) {
    args.dtype = float_dtype(q, "query");
    for (const auto& [tensor, name] : {std::pair{&q, "query"}, {&k, "key"}, {&v, "value"}}) {
      check_dtype(*tensor, name, q.scalar_type());
      TORCH_CHECK(tensor->dim() == 4, name, " must have shape [batch, heads, tokens, size], got ",
                  tensor->sizes());
      TORCH_CHECK(tensor->size(3) <= kLargestHead, name, " has heads of size ", tensor->size(3),
                  "; the limit is ", kLargestHead);
    }
    check_shape(k, "key", {q.size(0), k.size(1), k.size(2), q.size(3)});
    check_shape(v, "value", {k.size(0), k.size(1), k.size(2), v.size(3)});
    args.group = q.size(1) / std::max<int64_t>(k.size(1), 1);
    TORCH_CHECK(args.group * k.size(1) == q.size(1), "key has ", k.size(1),
                " heads, which does not divide the ", q.size(1), " of query");
    if (given_mask && given_mask->defined()) {
      set_mask(*given_mask, q.scalar_type(), {q.size(0), q.size(1), q.size(2), k.size(2)});
    }
    args.query = heads_of(query = with_contiguous_rows(q));
    args.key = heads_of(key = with_contiguous_rows(k));
    args.value = heads_of(value = with_contiguous_rows(v));
    args.batch = q.size(0), args.key_heads = k.size(1);
    args.queries = q.size(2), args.keys = k.size(2);
    args.head_size = q.size(3), args.value_size = v.size(3);
    args.is_causal = is_causal;
    args.scale = scale.value_or(1 / std::sqrt(std::max<double>(args.head_size, 1)));
  }

  void set_mask(const Tensor& given, at::ScalarType dtype, at::IntArrayRef shape) {
    const at::ScalarType type = given.scalar_type();
    TORCH_CHECK(type == at::kBool || type == at::kFloat || type == dtype,
                "mask must be bool, float32 or of query's dtype, got ", type);
    check_broadcasts_to(given, "mask", shape);
    mask = type == at::kFloat && dtype == at::kDouble ? given.to(dtype) : given;
    const Tensor expanded = mask.expand(shape);
    args.mask = heads_of(expanded);
    args.mask_key_step = expanded.stride(3);
    args.mask_dtype = type == at::kBool ? cpu::DType::u8 : float_dtype(mask, "mask");
  }

  int64_t heads() const { return args.batch * args.key_heads; }
  int64_t rows() const { return args.queries * args.group; }
  int64_t tasks(int64_t rows_each) const { return heads() * at::divup(rows(), rows_each); }
  at::ScalarType sum_type() const { return at::toOpMathType(query.scalar_type()); }
  std::array<int64_t, 4> out_shape() const {
    return {args.batch, query.size(1), args.queries, args.value_size};
  }

  // ATen's kernel scales after its causal mask, whose -inf only a positive scale preserves.
  bool suits_aten() const {
    return has_matrix_units(query.scalar_type()) && rows() >= kManyRows &&
           args.keys >= kFewestAtenKeys && args.head_size == args.value_size &&
           float(args.scale) > 0;
  }

  // ATen's kernel takes an additive mask of four axes, with its keys side by side.
  OptionalTensor aten_mask() const {
    if (!mask.defined()) return std::nullopt;
    Tensor bias = mask;
    if (mask.scalar_type() == at::kBool) {
      bias = at::where(mask, at::scalar_tensor(0, query.options()),
                       at::scalar_tensor(-INFINITY, query.options()));
    }
    while (bias.dim() < 4) bias = bias.unsqueeze(0);
    return with_contiguous_rows(bias.expand({-1, -1, -1, args.keys}));
  }

  std::tuple<Tensor, Tensor> aten_forward(const OptionalTensor& bias) const {
    return at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, args.is_causal,
                                                           bias, args.scale);
  }

  // Calls work(next) on as many threads as `tasks` can keep busy.
  template <class Work>
  void share(int64_t tasks, Work work) const {
    const double cost = double(heads()) * rows() * args.keys * (args.head_size + args.value_size);
    std::atomic<int64_t> next = 0;
    at::parallel_for(0, tasks, grain(std::min(cost / tasks, 1e9)),
                     [&](int64_t, int64_t) { work(next); });
  }
};

Tensor forward(const Tensor& query, const Tensor& key, const Tensor& value,
               const OptionalTensor& mask, bool is_causal, std::optional<double> scale) {
  const Problem problem(query, key, value, mask, is_causal, scale);
  const cpu::AttentionArgs& args = problem.args;
  const auto [batch, heads, queries, size] = problem.out_shape();
  const Tensor out = empty_by_token(batch, heads, queries, size, query.scalar_type());
  if (out.numel() == 0 || args.keys == 0) return out.zero_();
  if (problem.suits_aten()) return by_token(std::get<0>(problem.aten_forward(problem.aten_mask())));

  cpu::AttentionOutput output{
      .out = heads_of(out), .tile_rows = cpu::kAttentionRows, .splits = 1, .partials = nullptr};
  if (problem.rows() < kManyRows && !is_causal) {
    output.splits =
        std::max<int64_t>(1, std::min(kEnoughTasks / problem.heads(), args.keys / kKeysPerSplit));
  }
  // A row's result is the same in a tile of any size.
  while (output.tile_rows > cpu::kFewestAttentionRows &&
         problem.tasks(output.tile_rows) * output.splits < 2 * at::get_num_threads()) {
    output.tile_rows /= 2;
  }
  Tensor partials;
  if (output.splits > 1) {
    partials =
        empty({problem.heads(), problem.rows(), output.splits, size + 2}, problem.sum_type());
    output.partials = partials.mutable_data_ptr();
  }
  problem.share(problem.tasks(output.tile_rows) * output.splits,
                [&](auto& next) { PYPTO_LOOP(attention)(args, output, next); });
  if (output.splits > 1) PYPTO_LOOP(attention_merge)(args, output);
  return out;
}

std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad, const Tensor& query,
                                            const Tensor& key, const Tensor& value,
                                            const OptionalTensor& mask, bool is_causal,
                                            std::optional<double> scale) {
  const Problem problem(query, key, value, mask, is_causal, scale);
  const cpu::AttentionArgs& args = problem.args;
  check_dtype(grad, "grad", query.scalar_type());
  check_shape(grad, "grad", problem.out_shape());
  const Tensor out_grad = with_contiguous_rows(grad);
  const bool is_empty = grad.numel() == 0 || args.keys == 0;

  // ATen's gradient is wrong for a row whose every key has a huge negative bias.
  const bool is_additive = problem.mask.defined() && args.mask_dtype != cpu::DType::u8;
  if (problem.suits_aten() && !is_additive && !is_empty) {
    const OptionalTensor bias = problem.aten_mask();
    const auto [out, logsumexp] = problem.aten_forward(bias);
    const auto [dq, dk, dv] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        out_grad, problem.query, problem.key, problem.value, out, logsumexp, 0, is_causal, bias,
        args.scale);
    return {by_token(dq), by_token(dk), by_token(dv)};
  }
  const Tensor dq = empty_by_token(query), dk = empty_by_token(key), dv = empty_by_token(value);
  if (is_empty) return {dq.zero_(), dk.zero_(), dv.zero_()};
  const int64_t strip_rows = problem.tasks(kStripRows) < kEnoughTasks ? kStripRows / 2 : kStripRows;
  cpu::AttentionGradients grads{heads_of(out_grad), heads_of(dq), heads_of(dk), heads_of(dv),
                                strip_rows,         nullptr,      nullptr};
  // Whole heads keep their sums in one core's cache, so they are split only if threads would idle.
  const int64_t threads = at::get_num_threads();
  const bool splits = problem.heads() % threads != 0 && problem.heads() < 4 * threads;
  Tensor sums;
  std::vector<std::atomic<int32_t>> turns(
      splits ? problem.heads() * at::divup(args.keys, cpu::kKeyBlock) : 0);
  if (splits) {
    sums =
        empty({problem.heads(), args.keys, args.head_size + args.value_size}, problem.sum_type());
    grads.sums = sums.zero_().mutable_data_ptr();
    grads.turns = turns.data();
  }
  problem.share(splits ? problem.tasks(strip_rows) : problem.heads(),
                [&](auto& next) { PYPTO_LOOP(attention_backward)(args, grads, next); });
  return {dq, dk, dv};
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("attention", forward);
  m.impl("_attention_backward", backward);
}

}  // namespace pypto_ops::attention
