// One launch: PyPTO's own control flow and scheduler, with the host as every core.
#pragma once

#include "runner/memory.h"
#include "runner/program.h"

namespace engine {

struct Counts {
  uint64_t tasks = 0;
  uint64_t steps = 0;  // Loop bodies that the control flow set up.
};

// `tasks` is the library of the kernel's generated code. Without one, tasks are only counted.
Counts launch(ProgramHeader* program, void* tasks, DeviceMemory& memory,
              const std::vector<npu::tile_fwk::DevTensorData>& tensors);

}  // namespace engine
