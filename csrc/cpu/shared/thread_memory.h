// Working memory from a pool of the calling thread's own. A stage of decoding takes microseconds,
// and malloc would spend a good part of them on its lock and on lines that another core has used.
#pragma once

#include <cstddef>

namespace pypto_ops::cpu {

// Memory must be returned by the thread that took it. csrc/ops/shared/memory.cpp has the pools.
void* take_memory(size_t bytes);
void give_back_memory(void* memory, size_t bytes);

}  // namespace pypto_ops::cpu
