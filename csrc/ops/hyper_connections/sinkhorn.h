#pragma once

#include <cstdint>

namespace pypto_ops::sinkhorn {

// Checks what every op with Sinkhorn rounds takes. `name` is the argument that n comes from.
void check_rounds(int64_t n, const char* name, int64_t num_iters, double eps);

}  // namespace pypto_ops::sinkhorn
