// The checked arguments of `attention`, and the independent parts of its work.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/OpMathType.h>

#include "cpu/attention/attention.h"
#include "ops/attention/attention_scoring.h"
#include "ops/shared/flushing.h"
#include "ops/shared/offsets.h"

namespace pypto_ops::attention {

inline void check_axes(const Tensor& tensor, const char* name, int64_t count, const char* axes) {
  TORCH_CHECK(tensor.dim() == count, name, " must have shape [", axes, "], got ", tensor.sizes());
}

inline void check_head_size(const Tensor& tensor, const char* name) {
  TORCH_CHECK(tensor.size(3) <= cpu::kLargestHead, name, " has heads of size ", tensor.size(3),
              "; the limit is ", cpu::kLargestHead);
}

inline double scale_for(std::optional<double> given, int64_t head_size) {
  return given.value_or(1 / std::sqrt(std::max<double>(head_size, 1)));
}

inline char* address_of(const Tensor& tensor, int64_t offset = 0) {
  return static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())) +
         offset * tensor.element_size();
}

inline Tensor with_contiguous_rows(const Tensor& tensor) {
  return tensor.stride(-1) == 1 ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

// An uninitialised [batch, heads, tokens, size] that is contiguous as [batch, tokens, heads, size].
inline Tensor empty_by_token(at::IntArrayRef shape, at::ScalarType dtype) {
  const int64_t head_step = std::max<int64_t>(shape[3], 1);
  const int64_t token_step = std::max<int64_t>(shape[1], 1) * head_step;
  return at::detail::empty_strided_cpu(
      shape, {std::max<int64_t>(shape[2], 1) * token_step, head_step, token_step, 1}, dtype);
}

inline Tensor empty_by_token(const Tensor& like) {
  return empty_by_token(like.sizes(), like.scalar_type());
}

// Checks and sets the mask of a decoding step, which all heads share.
inline void set_step_mask(cpu::AttentionArgs& args, const Tensor& mask, bool may_be_added = false) {
  const bool is_shared = mask.dim() == 4 && mask.size(0) == 1;
  const bool is_added = may_be_added && mask.is_floating_point();
  if (!is_added) check_dtype(mask, "mask", at::kBool);
  check_shape(mask, "mask", {is_shared ? 1 : args.batch, 1, args.queries, args.keys});
  args.mask = {address_of(mask), is_shared ? 0 : mask.stride(0), 0, mask.stride(2)};
  args.mask_key_step = mask.stride(3),
  args.mask_dtype = is_added ? float_dtype(mask, "mask") : cpu::DType::u8;
  TORCH_CHECK(!is_added || args.mask_dtype == args.dtype,
              "mask must be bool or have the dtype of x, got ", mask.scalar_type());
}

// The forward's results. Only backward needs `top` and `total`, so they may be undefined.
struct Results {
  Tensor out, top, total;
};

// The arguments of `attention` after the value.
struct Options {
  OptionalTensor mask;
  bool is_causal = false;
  std::optional<double> scale;
  OptionalTensor offsets;
  std::optional<int64_t> window;
  OptionalTensor sinks;
  std::optional<double> softcap;
};

// An independent piece of the work: one document, or without offsets the whole batch.
struct Part {
  cpu::AttentionArgs args;
  int64_t entry = 0, first_token = 0;

  int64_t heads() const { return args.batch * args.key_heads; }
  int64_t rows() const { return args.queries * args.group; }
  int64_t tasks(int64_t rows_each) const { return heads() * at::divup(rows(), rows_each); }

  // Where its share of a tensor of [batch, heads, tokens, ...] begins.
  cpu::Heads place(const Tensor& tensor, int64_t further = 0) const {
    if (!tensor.defined()) return {};
    const int64_t offset = entry * tensor.stride(0) + first_token * tensor.stride(2) + further;
    return {address_of(tensor, offset), tensor.stride(0), tensor.stride(1), tensor.stride(2)};
  }

  cpu::AttentionGradients gradients(const Tensor& grad, const Results& kept, const Tensor& query,
                                    int64_t strip_rows) const {
    return {.out = place(grad),
            .top = place(kept.top),
            .total = place(kept.total),
            .query = place(query),
            .strip_rows = strip_rows};
  }

  // That share as a view, of a tensor with a row for each query or for each key.
  Tensor of_queries(const Tensor& tensor) const { return view(tensor, args.queries); }
  Tensor of_keys(const Tensor& tensor) const { return view(tensor, args.keys); }

 private:
  Tensor view(const Tensor& tensor, int64_t tokens) const {
    return tensor.narrow(0, entry, args.batch).narrow(2, first_token, tokens);
  }
};

// The tensors have a layout that both our loops and ATen's flash kernel read.
struct Problem {
  Tensor query, key, value;
  Tensor mask;  // Expanded to [batch, heads, queries, keys], or undefined.
  // The longest first, and none that has nothing to compute.
  c10::SmallVector<Part, 1> parts;

  Problem(const Tensor& q, const Tensor& k, const Tensor& v, const Options& options) {
    const auto& [given_mask, is_causal, scale, offsets, window, sinks, softcap] = options;
    args.dtype = float_dtype(q, "query");
    for (const auto& [tensor, name] : {std::pair{&q, "query"}, {&k, "key"}, {&v, "value"}}) {
      check_dtype(*tensor, name, q.scalar_type());
      check_axes(*tensor, name, 4, "batch, heads, tokens, size");
      check_head_size(*tensor, name);
    }
    check_shape(k, "key", {q.size(0), k.size(1), k.size(2), q.size(3)});
    check_shape(v, "value", {k.size(0), k.size(1), k.size(2), v.size(3)});
    args.group = q.size(1) / std::max<int64_t>(k.size(1), 1);
    TORCH_CHECK(args.group * k.size(1) == q.size(1), "key has ", k.size(1),
                " heads, which does not divide the ", q.size(1), " of query");
    if (given_mask && given_mask->defined()) {
      set_mask(*given_mask, q.scalar_type(), {q.size(0), q.size(1), q.size(2), k.size(2)});
    }
    query = with_contiguous_rows(q), key = with_contiguous_rows(k), value = with_contiguous_rows(v);
    args.batch = q.size(0), args.key_heads = k.size(1);
    args.queries = q.size(2), args.keys = k.size(2);
    args.head_size = q.size(3), args.value_size = v.size(3);
    args.is_causal = is_causal;
    args.scale = scale_for(scale, args.head_size);
    scoring = Scoring(q.size(1), q.scalar_type(), window, sinks, softcap);
    if (window && !is_causal) args.past = args.keys - args.queries;
    if (offsets && offsets->defined()) {
      add_documents(*offsets);
    } else {
      add({args});
    }
  }

  at::ScalarType sum_type() const { return at::toOpMathType(query.scalar_type()); }
  std::array<int64_t, 4> out_shape() const {
    return {args.batch, query.size(1), args.queries, args.value_size};
  }
  at::IntArrayRef rows_shape() const { return query.sizes().slice(0, 3); }

  // Room for the forward's results. If there is nothing to compute, they are zeros.
  Results empty_results(bool for_backward) const {
    Results results{empty_by_token(out_shape(), query.scalar_type())};
    if (for_backward) {
      results.top = empty(rows_shape(), sum_type());
      results.total = empty(rows_shape(), sum_type());
    }
    for (const Tensor& each : {results.out, results.top, results.total}) {
      if (parts.empty() && each.defined()) each.zero_();
    }
    return results;
  }

  // Runs the forward pass under `run_flushing`. Keys that score 87 below the best have subnormal
  // weights.
  void run_forward(const Results& results, c10::function_ref<void()> body) const {
    run_backward(Tensor(), {}, {results.out, results.top}, body);
  }

  // The same for the backward pass, which has more operands.
  void run_backward(const Tensor& grad, const Results& kept, TensorRefs results,
                    c10::function_ref<void()> body) const {
    run_flushing({grad, query, key, value, args.scale, scoring.softcap(), Factor::term(mask),
                  Factor::term(scoring.sinks()), Factor::term(kept.top), Factor::term(kept.total)},
                 results, body);
  }

  // Checks what a backward op was given. It must have all of the forward's results, or none.
  std::optional<Results> checked_results(const Tensor& grad, const OptionalTensor& out,
                                         const OptionalTensor& top,
                                         const OptionalTensor& total) const {
    check_dtype(grad, "grad", query.scalar_type());
    check_shape(grad, "grad", out_shape());
    TORCH_CHECK(out.has_value() == top.has_value() && out.has_value() == total.has_value(),
                "out, top and total must be given together");
    if (!out) return std::nullopt;
    check_dtype(*out, "out", query.scalar_type());
    check_shape(*out, "out", out_shape());
    for (const auto& [tensor, name] : {std::pair{&*top, "top"}, {&*total, "total"}}) {
      check_dtype(*tensor, name, sum_type());
      check_shape(*tensor, name, rows_shape());
    }
    return Results{*out, *top, *total};
  }

 private:
  void set_mask(const Tensor& given, at::ScalarType dtype, at::IntArrayRef shape) {
    const at::ScalarType type = given.scalar_type();
    TORCH_CHECK(type == at::kBool || type == at::kFloat || type == dtype,
                "mask must be bool, float32 or of query's dtype, got ", type);
    check_broadcasts_to(given, "mask", shape);
    mask = (type == at::kFloat && dtype == at::kDouble ? given.to(dtype) : given).expand(shape);
    args.mask_key_step = mask.stride(3);
    args.mask_dtype = type == at::kBool ? cpu::DType::u8 : float_dtype(mask, "mask");
  }

  void add_documents(const Tensor& offsets) {
    TORCH_CHECK(args.keys == args.queries, "offsets need as many keys as queries, got ", args.keys,
                " and ", args.queries);
    const Documents documents(offsets, args.batch, args.queries);
    if (is_empty(args)) return;
    for (int64_t i = 0; i < documents.size(); ++i) {
      const Document document = documents[i];
      Part part{args, document.batch, document.begin};
      part.args.batch = 1, part.args.queries = part.args.keys = document.tokens();
      add(part);
    }
    std::stable_sort(parts.begin(), parts.end(),
                     [](const Part& a, const Part& b) { return a.args.keys > b.args.keys; });
  }

  static bool is_empty(const cpu::AttentionArgs& of) {
    return std::min({of.batch, of.key_heads, of.group, of.queries, of.keys, of.value_size}) == 0;
  }

  void add(Part part) {
    if (is_empty(part.args)) return;
    part.args.query = part.place(query);
    part.args.key = part.place(key);
    part.args.value = part.place(value);
    part.args.mask = part.place(mask, part.first_token * args.mask_key_step);
    scoring.apply(part.args);
    parts.push_back(part);
  }

  cpu::AttentionArgs args{};
  Scoring scoring;
};

}  // namespace pypto_ops::attention
