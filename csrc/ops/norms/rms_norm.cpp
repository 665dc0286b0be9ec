// rms_norm, add_rms_norm and gated_rms_norm.
#include "ops/norms/rms_norm.h"

#include <cstring>

namespace pypto_ops::rms_norm {

using rows::empty_rows;
using rows::Walk;
using rows::with_dense_rows;

// The weight's gradient is summed over this many rows at a time, and then over those sums. That
// bounds the rounding error, and makes the result the same for any number of threads.
constexpr int64_t kRowsPerSum = 32;

// The same rows from a column on. Absent ones stay so.
cpu::Rows from_column(cpu::Rows rows, int64_t column) {
  const int64_t element = rows.dtype == cpu::DType::f64 ? 8 : rows.dtype == cpu::DType::f32 ? 4 : 2;
  if (rows.data) rows.data += column * element;
  return rows;
}

Norm::Norm(int64_t width, at::ScalarType dtype, const Tensor& weight, const char* weight_name,
           double eps, std::string_view style, bool has_double_operand, bool has_rows)
    : weight_(weight),
      width_(width),
      group_size_(width),
      adds_one_(style == "one_plus"),
      normed_dtype_(dtype) {
  if (weight.defined()) {
    float_dtype(weight, weight_name);
    check_shape(weight, weight_name, {width});
  }
  TORCH_CHECK(0 <= eps && eps <= std::numeric_limits<float>::max(),
              "eps must be finite and not negative, got ", eps);
  TORCH_CHECK(style == "cast_first" || style == "cast_last" || style == "one_plus",
              "style must be cast_first, cast_last or one_plus, got ", style);

  const at::ScalarType weight_dtype = weight.defined() ? weight.scalar_type() : dtype;
  const bool casts_first = weight.defined() && style == "cast_first";
  if (casts_first) normed_dtype_ = c10::promoteTypes(dtype, weight_dtype);
  const bool in_double = has_double_operand || dtype == at::kDouble || weight_dtype == at::kDouble;
  wide_dtype_ = in_double ? at::kDouble : at::kFloat;
  if (!has_rows) width = 0;
  scale_ = rows::Scratch({1, width}, wide_dtype_);
  loop_args_ = {.scale = scale_.rows(),
                .eps = eps,
                .round_unit = casts_first,
                .round_scaled = normed_dtype_ == dtype};

  if (weight.defined()) {
    const Tensor dense = with_dense_rows(weight, width);
    // Adding 1 would round a subnormal weight away in any case.
    const cpu::FlushScope scope(adds_one_ ? cpu::Flush::results_and_operands : cpu::Flush::nothing);
    PYPTO_LOOP(widen_row)(width, rows_of(dense), adds_one_ ? 1 : 0, scale_.rows());
  } else if (in_double) {
    std::fill_n(reinterpret_cast<double*>(scale_.rows().data), width, 1);
  } else {
    std::fill_n(reinterpret_cast<float*>(scale_.rows().data), width, 1);
  }
}

void Norm::set_group_size(int64_t size) {
  TORCH_CHECK(size >= 1 && width_ % size == 0, "group_size must be a positive divisor of the ",
              width_, " features, got ", size);
  group_size_ = size;
}

void check_activation(std::string_view activation, const char* name) {
  TORCH_CHECK(activation == "silu" || activation == "sigmoid", name,
              " must be silu or sigmoid, got ", activation);
}

void Norm::set_activation(std::string_view activation) {
  check_activation(activation, "activation");
  loop_args_.sigmoid_gate = activation == "sigmoid";
}

cpu::Norm Norm::group_at(int64_t column) const {
  cpu::Norm args = loop_args_;
  args.scale = from_column(args.scale, column);
  return args;
}

void Norm::forward(cpu::Extent extent, cpu::Rows x, cpu::Rows gate, cpu::Rows out) const {
  for (int64_t column = 0; column < extent.width; column += group_size_) {
    PYPTO_LOOP(rms_norm)(group_at(column), {extent.rows, group_size_}, from_column(x, column), gate,
                         from_column(out, column));
  }
}

Tensor Norm::backward(const Walk& walk, at::ScalarType scratch_dtype, Operands operands) const {
  const int64_t width = walk.block().width, sums = (walk.rows() + kRowsPerSum - 1) / kRowsPerSum;
  const int64_t sum_bytes = scale_.rows().stride;
  const Tensor partial_sums = empty({sums, width}, wide_dtype_);
  char* const first_sum = static_cast<char*>(partial_sums.mutable_data_ptr());
  parallel_for(0, sums, grain(2 * kRowsPerSum * width), [&](int64_t begin, int64_t end) {
    const rows::Scratch block(walk.block(), scratch_dtype), row({1, width}, wide_dtype_);
    for (int64_t sum = begin; sum < end; ++sum) {
      void* const grad_scale = std::memset(first_sum + sum * sum_bytes, 0, sum_bytes);
      const int64_t last_row = std::min((sum + 1) * kRowsPerSum, walk.rows());
      walk.visit(sum * kRowsPerSum, last_row, [&](cpu::Extent extent, const Walk::Operands& at) {
        cpu::NormGradients gradients = operands(extent, at, block.rows());
        gradients.scratch = row.rows().data;
        for (int64_t column = 0; column < width; column += group_size_) {
          gradients.grad_scale =
              static_cast<char*>(grad_scale) + column * partial_sums.element_size();
          PYPTO_LOOP(rms_norm_backward)(group_at(column), {extent.rows, group_size_}, gradients);
          for (cpu::Rows* each : {&gradients.grad, &gradients.x, &gradients.grad_x}) {
            *each = from_column(*each, group_size_);
          }
        }
      });
    }
  });
  if (!weight_.defined()) return empty({0}, normed_dtype_);
  return partial_sums.sum(0).to(weight_.scalar_type());
}

Norm plain_norm(const Tensor& x, const OptionalTensor& weight, double eps, std::string_view style,
                std::optional<int64_t> group_size = {}) {
  rows::check_rows(x, "x");
  Norm norm(x.size(-1), x.scalar_type(), weight.value_or(Tensor()), "weight", eps, style, false,
            x.numel() > 0);
  if (group_size) norm.set_group_size(*group_size);
  return norm;
}

Tensor forward(const Tensor& x, const OptionalTensor& weight, double eps, std::string_view style,
               std::optional<int64_t> group_size) {
  const Norm norm = plain_norm(x, weight, eps, style, group_size);
  Tensor out = empty_rows(x, norm.normed_dtype());
  const Walk walk({out, with_dense_rows(x, x.size(-1))});
  run_flushing({x, weight, 1 / eps}, {out}, [&] {
    walk.visit_in_parallel(1, [&](cpu::Extent extent, const Walk::Operands& at) {
      norm.forward(extent, at[1], {}, at[0]);
    });
  });
  return out;
}

std::tuple<Tensor, Tensor> backward(const Tensor& grad, const Tensor& x,
                                    const OptionalTensor& weight, double eps,
                                    std::string_view style, std::optional<int64_t> group_size) {
  const Norm norm = plain_norm(x, weight, eps, style, group_size);
  rows::check_grad(grad, "grad", x, norm.normed_dtype());
  const Tensor grad_x = empty_rows(x, x.scalar_type());
  const int64_t width = x.size(-1);
  const Walk walk({grad_x, with_dense_rows(grad, width), with_dense_rows(x, width)});
  const auto operands = [](cpu::Extent, const Walk::Operands& at, cpu::Rows) {
    return cpu::NormGradients{.grad = at[1], .x = at[2], .grad_x = at[0]};
  };
  Tensor grad_weight;
  run_flushing({grad, x, weight, 1 / eps}, {grad_x, grad_weight},
               [&] { grad_weight = norm.backward(walk, x.scalar_type(), operands); });
  return {grad_x, grad_weight};
}

at::ScalarType sum_dtype(const Tensor& x, const Tensor& residual) {
  rows::check_rows(x, "x");
  rows::check_operand(residual, "residual", x);
  return c10::promoteTypes(x.scalar_type(), residual.scalar_type());
}

std::tuple<Tensor, Tensor> add_forward(const Tensor& x, const Tensor& residual,
                                       const OptionalTensor& weight, double eps,
                                       std::string_view style) {
  const Tensor sum = empty_rows(x, sum_dtype(x, residual));
  const Norm norm = plain_norm(sum, weight, eps, style);
  const Tensor out = empty_rows(sum, norm.normed_dtype());
  const int64_t width = x.size(-1);
  const Walk walk({out, sum, with_dense_rows(x, width), with_dense_rows(residual, width)});
  run_flushing({x, residual, weight, 1 / eps}, {out, sum}, [&] {
    walk.visit_in_parallel(2, [&](cpu::Extent extent, const Walk::Operands& at) {
      PYPTO_LOOP(add_rows)(extent, at[2], at[3], at[1]);
      norm.forward(extent, at[1], {}, at[0]);
    });
  });
  return {out, sum};
}

std::tuple<Tensor, Tensor> add_backward(const Tensor& grad, const Tensor& grad_sum, const Tensor& x,
                                        const Tensor& residual, const OptionalTensor& weight,
                                        double eps, std::string_view style) {
  const at::ScalarType dtype = sum_dtype(x, residual);
  const Tensor grad_x = empty_rows(x, dtype);
  const Norm norm = plain_norm(grad_x, weight, eps, style);
  rows::check_grad(grad, "grad", x, norm.normed_dtype());
  rows::check_grad(grad_sum, "grad_sum", x, dtype);
  const int64_t width = x.size(-1);
  const Walk walk({grad_x, with_dense_rows(grad, width), with_dense_rows(grad_sum, width),
                   with_dense_rows(x, width), with_dense_rows(residual, width)});
  const auto operands = [](cpu::Extent extent, const Walk::Operands& at, cpu::Rows sum) {
    PYPTO_LOOP(add_rows)(extent, at[3], at[4], sum);
    return cpu::NormGradients{.grad = at[1], .x = sum, .grad_x = at[0], .addend = at[2]};
  };
  Tensor grad_weight;
  run_flushing({grad, x, residual, weight, Factor::term(grad_sum), 1 / eps}, {grad_x, grad_weight},
               [&] { grad_weight = norm.backward(walk, dtype, operands); });
  return {grad_x, grad_weight};
}

Norm gated_norm(const Tensor& x, const Tensor& gate, const Tensor& weight, double eps,
                std::string_view activation) {
  rows::check_rows(x, "x");
  rows::check_operand(gate, "gate", x);
  Norm norm(x.size(-1), x.scalar_type(), weight, "weight", eps, "cast_first",
            gate.scalar_type() == at::kDouble);
  norm.set_activation(activation);
  return norm;
}

Tensor gated_forward(const Tensor& x, const Tensor& gate, const Tensor& weight, double eps,
                     std::string_view activation) {
  const Norm norm = gated_norm(x, gate, weight, eps, activation);
  Tensor out = empty_rows(x, x.scalar_type());
  const int64_t width = x.size(-1);
  const Walk walk({out, with_dense_rows(x, width), with_dense_rows(gate, width)});
  run_flushing({x, gate, weight, 1 / eps}, {out}, [&] {
    walk.visit_in_parallel(3, [&](cpu::Extent extent, const Walk::Operands& at) {
      norm.forward(extent, at[1], at[2], at[0]);
    });
  });
  return out;
}

std::tuple<Tensor, Tensor, Tensor> gated_backward(const Tensor& grad, const Tensor& x,
                                                  const Tensor& gate, const Tensor& weight,
                                                  double eps, std::string_view activation) {
  const Norm norm = gated_norm(x, gate, weight, eps, activation);
  rows::check_grad(grad, "grad", x, x.scalar_type());
  const Tensor grad_x = empty_rows(x, x.scalar_type());
  const Tensor grad_gate = empty_rows(x, gate.scalar_type());
  const int64_t width = x.size(-1);
  const Walk walk({grad_x, grad_gate, with_dense_rows(grad, width), with_dense_rows(x, width),
                   with_dense_rows(gate, width)});
  const auto operands = [](cpu::Extent, const Walk::Operands& at, cpu::Rows) {
    return cpu::NormGradients{
        .grad = at[2], .x = at[3], .grad_x = at[0], .gate = at[4], .grad_gate = at[1]};
  };
  Tensor grad_weight;
  run_flushing({grad, x, gate, weight, 1 / eps}, {grad_x, grad_gate, grad_weight},
               [&] { grad_weight = norm.backward(walk, x.scalar_type(), operands); });
  return {grad_x, grad_gate, grad_weight};
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("rms_norm", forward);
  m.impl("_rms_norm_backward", backward);
  m.impl("add_rms_norm", add_forward);
  m.impl("_add_rms_norm_backward", add_backward);
  m.impl("gated_rms_norm", gated_forward);
  m.impl("_gated_rms_norm_backward", gated_backward);
}

}  // namespace pypto_ops::rms_norm
