#include "ops/hyper_connections/sinkhorn.h"

#include "cpu/hyper_connections/sinkhorn.h"
#include "ops/shared/flushing.h"

namespace pypto_ops::sinkhorn {

constexpr int64_t kLargestMatrix = 1024;
constexpr int64_t kMostIters = 10000;

void check_rounds(int64_t n, const char* name, int64_t num_iters, double eps) {
  TORCH_CHECK(n <= kLargestMatrix, name, " gives matrices of size ", n, "; the limit is ",
              kLargestMatrix);
  TORCH_CHECK(1 <= num_iters && num_iters <= kMostIters, "num_iters must be between 1 and ",
              kMostIters, ", got ", num_iters);
  TORCH_CHECK(0 <= eps && eps <= std::numeric_limits<float>::max(),
              "eps must be finite and not negative, got ", eps);
}

Tensor run(void (*loop)(const cpu::SinkhornArgs&), const Tensor& x, const Tensor& grad,
           int64_t num_iters, double eps) {
  const cpu::DType dtype = float_dtype(x, "x");
  TORCH_CHECK(x.dim() >= 2 && x.size(-1) == x.size(-2), "x must have shape [..., n, n], got ",
              x.sizes());
  const int64_t n = x.size(-1);
  check_rounds(n, "x", num_iters, eps);
  check_dtype(grad, "grad", x.scalar_type());
  check_shape(grad, "grad", x.sizes());
  Tensor out = empty(x.sizes(), x.scalar_type());
  if (out.numel() == 0) return out;

  const Tensor dense_x = x.contiguous(), dense_grad = grad.is_same(x) ? dense_x : grad.contiguous();
  char* const out_bytes = static_cast<char*>(out.mutable_data_ptr());
  const int64_t count = x.numel() / (n * n);
  const int64_t group = n > cpu::kSinkhornLargestGrouped ? 1 : cpu::kSinkhornGroup;
  const int64_t groups = (count + group - 1) / group;
  run_flushing({grad.is_same(x) ? Factor(1.0) : grad, Factor::term(x), 1 / eps}, {out}, [&] {
    parallel_for(0, groups, grain(group * n * n * num_iters), [&](int64_t begin, int64_t end) {
      const int64_t offset = begin * group * n * n * x.element_size();
      loop({.x = static_cast<const char*>(dense_x.const_data_ptr()) + offset,
            .grad = static_cast<const char*>(dense_grad.const_data_ptr()) + offset,
            .out = out_bytes + offset,
            .count = std::min(end * group, count) - begin * group,
            .n = n,
            .num_iters = num_iters,
            .eps = eps,
            .dtype = dtype});
    });
  });
  return out;
}

Tensor forward(const Tensor& x, int64_t num_iters, double eps) {
  return run(PYPTO_LOOP(sinkhorn), x, x, num_iters, eps);
}

Tensor backward(const Tensor& grad, const Tensor& x, int64_t num_iters, double eps) {
  return run(PYPTO_LOOP(sinkhorn_backward), x, grad, num_iters, eps);
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("sinkhorn", forward);
  m.impl("_sinkhorn_backward", backward);
}

}  // namespace pypto_ops::sinkhorn
