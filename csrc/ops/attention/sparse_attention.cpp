// Attention's own loops, run on bundles of queries.
#include "ops/attention/attention_bundles.h"
#include "ops/attention/attention_problem.h"

namespace pypto_ops::sparse_attention {

using namespace attention;

Problem checked(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& indices,
                std::optional<double> scale) {
  Problem problem(query, key, value, {.scale = scale});
  check_indices(indices, query.size(0), query.size(2));
  if (problem.parts.empty() && indices.numel() > 0) {
    const int64_t largest = indices.max().item<int64_t>();
    TORCH_CHECK(largest < key.size(2), "indices has ", largest, ", but there are ", key.size(2),
                " keys");
  }
  return problem;
}

Results attend(const Problem& problem, const Tensor& indices, bool for_backward) {
  const Results results = problem.empty_results(for_backward);
  problem.run_forward(results, [&] {
    for (const Part& all : problem.parts) {
      attend_chosen(indices, all.args, results.out, all.place(results.top),
                    all.place(results.total));
    }
  });
  return results;
}

Tensor forward(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& indices,
               std::optional<double> scale) {
  return attend(checked(query, key, value, indices, scale), indices, false).out;
}

std::tuple<Tensor, Tensor, Tensor> forward_for_backward(const Tensor& query, const Tensor& key,
                                                        const Tensor& value, const Tensor& indices,
                                                        std::optional<double> scale) {
  const auto [out, top, total] = attend(checked(query, key, value, indices, scale), indices, true);
  return {out, top, total};
}

std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& given_grad, const Tensor& query,
                                            const Tensor& key, const Tensor& value,
                                            const Tensor& indices, std::optional<double> scale,
                                            const OptionalTensor& out, const OptionalTensor& top,
                                            const OptionalTensor& total) {
  const Problem problem = checked(query, key, value, indices, scale);
  const std::optional<Results> given = problem.checked_results(given_grad, out, top, total);
  const Results kept = given ? *given : attend(problem, indices, true);
  const Tensor grad = with_contiguous_rows(given_grad);
  const Tensor dq = empty_by_token(query), dk = empty_by_token(key), dv = empty_by_token(value);
  if (problem.parts.empty()) return {dq.zero_(), dk.zero_(), dv.zero_()};

  const Part& all = problem.parts[0];
  const int64_t heads = key.size(1), element = query.element_size(), wide = kept.top.element_size();
  problem.run_backward(grad, kept, {dq, dk, dv}, [&] {
    SharedSums shared(all.args, problem.sum_type());
    const auto add_up = [&](int64_t entry, const std::vector<Bundle>& bundles) {
      std::deque<BackwardJob> jobs;
      int64_t all_strips = 0;
      for (const Bundle& bundle : bundles) {
        cpu::AttentionGradients grads = all.gradients(grad, kept, dq, kStripRows);
        for (auto* each : {&grads.out, &grads.query}) *each = bundle.place(*each, entry, element);
        for (auto* each : {&grads.top, &grads.total}) *each = bundle.place(*each, entry, wide);
        const int64_t strips = at::divup(bundle.queries * all.args.group, kStripRows);
        jobs.emplace_back(bundle.args(all.args, entry, element), grads, heads * strips);
        all_strips += strips;
      }
      shared.start_queue(heads, all_strips);
      for (BackwardJob& job : jobs) shared.join(job, entry);
      run_all(jobs);
    };
    for_each_slab(indices, all.args, false, add_up);
    if (!is_finite(dq) || !is_finite(shared.sums)) {
      shared.sums.zero_();
      for_each_slab(indices, all.args, true, add_up);
    }
    dk.copy_(shared.sums.slice(3, 0, key.size(3)));
    dv.copy_(shared.sums.slice(3, key.size(3)));
  });
  return {dq, dk, dv};
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("sparse_attention", forward);
  m.impl("_sparse_attention_forward", forward_for_backward);
  m.impl("_sparse_attention_backward", backward);
}

}  // namespace pypto_ops::sparse_attention
