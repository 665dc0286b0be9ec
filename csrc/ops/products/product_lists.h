// Shares independent products, of any mix of sizes, between threads.
#pragma once

#include <c10/util/FunctionRef.h>

#include "cpu/products/products.h"
#include "ops/shared/common.h"

namespace pypto_ops {

using Products = c10::ArrayRef<cpu::Product>;
using PartBody = c10::function_ref<void(const cpu::Product&, cpu::Range rows, cpu::Range features)>;

// Each thread takes the next share when it is free, so more shares than threads even out the load.
constexpr int64_t kMostSharesPerThread = 4;

// In multiplications, plus an allowance for moving the operands through memory.
double cost_of(Products products);

// How many threads work of this cost is worth.
int threads_for(double cost);

// Lays the products end to end, cuts them into `count` shares of equal cost, and calls `body` with
// each part of share `index`.
void visit_share(Products products, int64_t index, int64_t count, PartBody body);

void run_all_in_parallel(Products products);

}  // namespace pypto_ops
