// Hands tensors to the matrix products of cpu/products/products.h, and shares a product between
// threads.
#pragma once

#include "cpu/products/products.h"
#include "ops/shared/flushing.h"

namespace pypto_ops {

// `tensor`, or a copy if its rows are not contiguous and equally spaced.
Tensor as_dense_rows(const Tensor& tensor);

// A matrix or a stack of them, copied only if its rows are not contiguous.
Tensor with_dense_rows(const Tensor& stack);

// The rows of one matrix of such a stack. Any other tensor gives its `rows_of`.
cpu::Rows matrix_of(const Tensor& stack, int64_t index);

// Cuts the result into one rectangle for each thread, with no barrier between them.
void run_in_parallel(const cpu::Product& product);

}  // namespace pypto_ops
