// Finding tasks that a card could run in either order, with different results.
#pragma once

#include <unordered_map>

#include "runner/memory.h"

namespace engine {

// For each task of a batch, those that wait for it. A batch starts when the last one has ended.
using TaskGraph = std::unordered_map<uint32_t, std::vector<uint32_t>>;

// Faults if two logged accesses share a byte, one writes, and neither task waits for the other.
void check_for_races(const TaskGraph&, const DeviceMemory&);

}  // namespace engine
