// What the ops that work along the last axis share: checks, results, and a walk over the rows of
// several tensors wherever their strides put them.
#pragma once

#include <c10/util/FunctionRef.h>

#include <array>

#include "cpu/shared/rows.h"
#include "ops/shared/flushing.h"

namespace pypto_ops::rows {

void check_rows(const Tensor& x, const char* name);
void check_operand(const Tensor& operand, const char* name, const Tensor& x);
void check_grad(const Tensor& grad, const char* name, const Tensor& x, at::ScalarType dtype);

// at::empty_like, without a trip through the dispatcher.
Tensor empty_like(const Tensor& x, at::ScalarType dtype);

// An empty result in x's memory order, or contiguous if that order would scatter its rows.
Tensor empty_rows(const Tensor& x, at::ScalarType dtype);

// `operand`, or a copy of it if its rows are not `width` adjacent elements.
Tensor with_dense_rows(const Tensor& operand, int64_t width);

// A contiguous copy in fp64, of a small tensor.
Tensor in_double(const Tensor& tensor);

// Working memory for one thread.
class Scratch {
 public:
  Scratch() = default;
  Scratch(cpu::Extent extent, at::ScalarType dtype);
  cpu::Rows rows() const { return rows_; }

 private:
  c10::DataPtr memory_;
  cpu::Rows rows_;
};

// Visits the rows of a dense result in memory order, together with those of its operands.
class Walk {
 public:
  static constexpr size_t kMostOperands = 6;
  using Operands = std::array<cpu::Rows, kMostOperands>;
  using Body = c10::function_ref<void(cpu::Extent, const Operands&)>;

  // The first tensor is the result, and the others broadcast against its leading axes or are
  // undefined. With `elementwise`, the last axis is walked too: a row is then one element.
  Walk(std::initializer_list<Tensor> tensors, bool elementwise = false);

  int64_t rows() const { return rows_; }

  // The largest block that a body is given: small enough to stay in the first-level cache from
  // one loop to the next.
  cpu::Extent block() const { return block_; }

  // Gives `body` rows [begin, end), in blocks of equally spaced rows.
  void visit(int64_t begin, int64_t end, Body body) const;

  // Shares all rows between threads. `cost` is the work per element, with an addition as 1.
  void in_parallel(int64_t cost, c10::function_ref<void(int64_t, int64_t)> range) const;
  void visit_in_parallel(int64_t cost, Body body) const;

 private:
  struct Axis {
    int64_t size;
    std::array<int64_t, kMostOperands> strides;  // In bytes.
  };

  std::array<Tensor, kMostOperands> tensors_;  // Keeps temporary copies alive.
  Operands origins_;
  c10::SmallVector<Axis, 4> axes_;  // Innermost first, and never empty.
  int64_t rows_ = 1;
  cpu::Extent block_;
};

}  // namespace pypto_ops::rows
