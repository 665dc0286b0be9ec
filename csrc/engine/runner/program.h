// The parts of PyPTO 0.2.0's runtime interface that its wheel has no header for.
#pragma once

#include <algorithm>
#include <cstdint>

#include "tilefwk/aicpu_common.h"
#include "tilefwk/core_func_data.h"

namespace engine {

// The start of a compiled program: its control flow and task graphs follow.
struct ProgramHeader {
  DeviceArgs machine;
  uint64_t workspace_bytes;
  uint64_t unused[5];
  uint64_t inner_bytes, passed_bytes, static_slot_bytes, dynamic_slot_bytes, slots, spill_bytes;
  uint64_t general_metadata_bytes, stitch_metadata_bytes;
  uint64_t debug_bytes[2];
  DeviceRuntimeOffset metadata;

  // What PyPTO's launcher asks of the device's allocator, apart from tensors of dynamic size.
  uint64_t needed_workspace() const {
    constexpr uint64_t unit = 32 << 10;
    const uint64_t tensors =
        inner_bytes + passed_bytes + std::max(static_slot_bytes, dynamic_slot_bytes) * slots;
    return (tensors + unit - 1) / unit * unit + spill_bytes + debug_bytes[0] + debug_bytes[1];
  }
};

// The scheduler's stand-in for the cores, where there is no device.
struct CoreModel {
  virtual ~CoreModel() = default;
  virtual void begin_batch(int core, int64_t functions) = 0;
  virtual void run_task(int core, uint64_t task) = 0;
};

struct LaunchArguments {
  void* control_flow_cache = nullptr;
  const void* tensors;  // The counts of inputs and outputs, then a DevTensorData for each.
  void* outputs = nullptr;
  uint64_t workspace;
  void* tiling = nullptr;
  ProgramHeader* program;
  void* communication = nullptr;
  void* task_times = nullptr;
  CoreModel* cores;
  uint64_t start_time = 0;
  uint8_t machine_config = 0;
  ToSubMachineConfig profiling;
  DeviceKernelArgsParameter role;
};

// The tasks that the control flow hands to the scheduler together.
struct BatchHeader {
  npu::tile_fwk::DeviceTask queues;
  npu::tile_fwk::DynFuncHeader* functions;
};

enum CoreKind { kVectorCore = 0, kCubeCore = 1 };

using BatchInspector = void (*)(void* user, void* context, BatchHeader*);

extern "C" {
int PyptoKernelCtrlServerRegisterTaskInspector(BatchInspector, void* user);
int PyptoKernelCtrlServerInit(LaunchArguments*);
int PyptoKernelCtrlServer(LaunchArguments*);
int DynTileFwkBackendKernelServer(LaunchArguments*);
}

}  // namespace engine
