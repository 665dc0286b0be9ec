// The parts of RMSNorm that the ops built around it share.
#pragma once

#include <string_view>

#include "cpu/norms/rms_norm.h"
#include "ops/norms/rows.h"

namespace pypto_ops::rms_norm {

// Checks a gate's activation function. `name` is that of the argument.
void check_activation(std::string_view activation, const char* name);

// Checks the arguments, and holds the weight in the form that the loops take.
class Norm {
 public:
  // `dtype` is that of the values to be normalised. An undefined weight means none. A norm
  // that will have no rows takes no memory, however wide it is.
  Norm(int64_t width, at::ScalarType dtype, const Tensor& weight, const char* weight_name,
       double eps, std::string_view style, bool has_double_operand = false, bool has_rows = true);

  // Normalises each group of that many elements separately. Not for a gated norm.
  void set_group_size(int64_t size);

  // Checks and sets the gate's activation function. The default is SiLU.
  void set_activation(std::string_view activation);

  at::ScalarType normed_dtype() const { return normed_dtype_; }

  double eps() const { return loop_args_.eps; }
  const Tensor& weight() const { return weight_; }

  void forward(cpu::Extent extent, cpu::Rows x, cpu::Rows gate, cpu::Rows out) const;

  // Given a block of the walk and a block of working memory, names the loop's operands.
  using Operands =
      c10::function_ref<cpu::NormGradients(cpu::Extent, const rows::Walk::Operands&, cpu::Rows)>;

  // Runs the backward loop over a walk, and returns the weight's gradient.
  Tensor backward(const rows::Walk& walk, at::ScalarType scratch_dtype, Operands operands) const;

 private:
  // The loop's arguments for the group that begins at this column.
  cpu::Norm group_at(int64_t column) const;

  Tensor weight_;
  int64_t width_, group_size_;
  bool adds_one_;
  at::ScalarType normed_dtype_, wide_dtype_;
  rows::Scratch scale_;
  cpu::Norm loop_args_;
};

}  // namespace pypto_ops::rms_norm
