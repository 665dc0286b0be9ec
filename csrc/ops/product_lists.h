#pragma once

#include "cpu/products.h"
#include "ops/common.h"

namespace pypto_ops {

// Shares independent products, of any mix of sizes, between threads.
void run_all_in_parallel(c10::ArrayRef<cpu::Product> products);

}  // namespace pypto_ops
