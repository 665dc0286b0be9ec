#pragma once

#include "cpu/linear_attention/gated_delta_rule.h"
#include "ops/shared/common.h"

namespace pypto_ops::gated_delta_rule {

constexpr int64_t kLargestHead = 1024;

// Shares the recurrence between threads. The final state may take the initial one's place.
void run(const cpu::DeltaInputs& in, const cpu::DeltaResults& results, int64_t batch);

}  // namespace pypto_ops::gated_delta_rule
