// Hands tensors to the matrix products of cpu/products.h, and shares a product between threads.
#pragma once

#include "cpu/products.h"
#include "ops/flushing.h"

namespace pypto_ops {

// `tensor`, or a copy if its rows are not contiguous and equally spaced.
Tensor as_dense_rows(const Tensor& tensor);

void run_in_parallel(const cpu::Product& product);

}  // namespace pypto_ops
