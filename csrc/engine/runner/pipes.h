// A core's pipes run side by side, and flags put them in order. Here a task's instructions run one
// after another, and each access is checked against those that a card might not have finished.
#pragma once

#include "instructions.h"
#include "runner/fault.h"
#include "runner/memory.h"

namespace engine {

// Between two tasks all pipes are idle, and no flag is set.
void begin_pipes();
void end_pipes();

// That of the instruction in progress.
const char* instruction_name();
Pipe current_pipe();

// Faults unless a run-time condition of the instruction in progress holds.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fault("refused instruction: ", instruction_name(), " ", parts...);
}

// Faults if the access could meet one on another pipe, of which either writes. On chip, its address
// is an offset in the buffer.
void order_on_chip(Pipe, Buffer, const Access&);
void order_in_device_memory(Pipe, const Access&);

// Until it ends, the vector instruction in progress works on the scalar unit. It synchronises the
// two pipes itself, with flag 0 in each direction.
struct OnScalarUnit {
  OnScalarUnit();
  ~OnScalarUnit();
};

}  // namespace engine
