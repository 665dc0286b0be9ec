#include "runner/launch.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <fstream>
#include <mutex>
#include <thread>

#include "runner/chip.h"
#include "runner/pipes.h"
#include "runner/races.h"

namespace engine {
namespace {

namespace fwk = npu::tile_fwk;

// PyPTO appends each batch's graph to dyn_topo.txt in this folder, and starts the file afresh when
// the folder's name changes.
std::string topology_folder = ".";

struct Batch {
  fwk::DynFuncHeader* functions;
  TaskGraph graph;
  uint64_t tasks_left = 0;
};

// A line has nine fields, of which we need the task and its kind of core, and then the successors.
Batch read_batch(fwk::DynFuncHeader* functions, std::istream& lines) {
  Batch batch{functions};
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("seqNo")) continue;
    std::vector<uint64_t> fields;
    std::istringstream parts(line);
    for (std::string part; std::getline(parts, part, ',');) {
      if (!part.empty()) fields.push_back(std::stoull(part));
    }
    batch.graph[fields[1]].assign(fields.begin() + 9, fields.end());
    batch.tasks_left += fields[7] == kVectorCore || fields[7] == kCubeCore;
  }
  lines.clear();
  return batch;
}

// Receives batches on the control thread, and runs their tasks on the scheduler's.
//
// Both of PyPTO's threads wait by spinning, as they have processors of their own on a card. So each
// is put to sleep here wherever it would soon have to wait for the other.
class Cores : public CoreModel {
 public:
  Cores(void* library, DeviceMemory& memory) : library_(library), memory_(memory) {}

  void receive(BatchHeader* header) {
    if (!topology_.is_open()) topology_.open(topology_folder + "/dyn_topo.txt");
    Batch batch = read_batch(header->functions, topology_);
    counts.steps += header->functions->Size();
    counts.tasks += batch.tasks_left;
    if (batch.tasks_left == 0) return;
    std::unique_lock lock(mutex_);
    batches_.push_back(std::move(batch));
    changed_.notify_all();
    changed_.wait(lock, [&] { return batches_.size() <= kBatchesAhead; });
  }

  void end_of_batches() {
    std::lock_guard lock(mutex_);
    ended_ = true;
    changed_.notify_all();
  }

  // The time limit is for a control thread that needs the memory of a batch that has yet to end.
  void wait_for_batches() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::milliseconds(10),
                      [&] { return ended_ || batches_.size() > kBatchesAhead; });
  }

  // The scheduler omits this call for a batch that it has fetched early, so `receive` keeps track.
  void begin_batch(int, int64_t) override {}

  void run_task(int core, uint64_t id) override {
    Batch& batch = first_batch();
    if (library_) execute(*batch.functions, core, id & 0x7fffffff);
    if (--batch.tasks_left) return;
    check_for_races(batch.graph, memory_);
    memory_.log.clear();
    wait_for_batches();
    std::lock_guard lock(mutex_);
    batches_.pop_front();
    changed_.notify_all();
  }

  Counts counts;

 private:
  static constexpr size_t kBatchesAhead = 2;
  using Task = void(fwk::CoreFuncParam*, int64_t spill, int64_t* communication, void*);

  Batch& first_batch() {
    std::lock_guard lock(mutex_);
    if (batches_.empty()) fault("PyPTO scheduled a task that is in no graph of its own");
    return batches_.front();
  }

  void execute(fwk::DynFuncHeader& functions, int core, uint32_t id) {
    fwk::DynFuncData& step = functions.At(fwk::FuncID(id));
    uint64_t* attributes = &step.opAttrs[step.opAtrrOffsets[fwk::TaskID(id)]];
    const fwk::DynFuncBin& code = functions.cceBinary[attributes[0] + step.exprTbl[0]];
    void* task = dlsym(library_, ("task_" + std::to_string(code.funcHash)).c_str());
    if (!task) fault("PyPTO scheduled a task for which it wrote no code");
    const uint64_t spill = step.stackWorkSpaceAddr + core * step.stackWorkSpaceSize;
    memory_.begin_task(id, spill, step.stackWorkSpaceSize);
    poison_chip(code.coreType == kCubeCore);
    fwk::CoreFuncParam parameters{&step, attributes, step.exprTbl, id, nullptr};
    begin_pipes();
    reinterpret_cast<Task*>(task)(&parameters, spill, nullptr, nullptr);
    end_pipes();
  }

  void* library_;
  DeviceMemory& memory_;
  std::ifstream topology_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Batch> batches_;
  bool ended_ = false;
};

// Gives the program an Atlas A2's cores, one scheduler thread, and room for its records.
void install(ProgramHeader& program) {
  DeviceArgs& machine = program.machine;
  machine.nrAic = 25;
  machine.nrAiv = 50;
  machine.nrValidAic = 24;
  machine.nrAicpu = 2;
  machine.scheCpuNum = 1;
  machine.enableCtrl = 1;
  machine.taskId = 0;
  machine.taskType = DEVICE_TASK_TYPE_DYN;
  machine.archInfo = ArchInfo::DAV_2201;
  program.workspace_bytes = program.needed_workspace();

  constexpr uint64_t kTableBytes = 256 << 10;  // Ample for each of three fixed-size tables.
  DeviceRuntimeOffset& offsets = program.metadata;
  offsets.startArgsOffset = 0;
  offsets.taskCtrlPoolOffset = kTableBytes;
  offsets.taskQueueOffset = 2 * kTableBytes;
  offsets.generalOffset = 3 * kTableBytes;
  offsets.stitchPoolOffset = offsets.generalOffset + program.general_metadata_bytes;
  offsets.size = offsets.stitchPoolOffset + program.stitch_metadata_bytes;
  offsets.count = 1;

  // Shared by all launches, since fresh pages would cost a small one most of its time.
  constexpr uint64_t kRecordBytes = uint64_t{16} << 30;
  static void* const records = mmap(nullptr, kRecordBytes, PROT_READ | PROT_WRITE,
                                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  machine.runtimeDataRingBufferAddr = reinterpret_cast<uint64_t>(records);
}

std::vector<uint64_t> tensor_table(const std::vector<fwk::DevTensorData>& tensors) {
  std::vector<uint64_t> table(2 + tensors.size() * sizeof(tensors[0]) / sizeof(uint64_t));
  table[0] = tensors.size();  // Outputs are inputs that the kernel writes to.
  std::memcpy(&table[2], tensors.data(), tensors.size() * sizeof(tensors[0]));
  return table;
}

}  // namespace

Counts launch(ProgramHeader* program, void* tasks, DeviceMemory& memory,
              const std::vector<fwk::DevTensorData>& tensors) {
  topology_folder = topology_folder == "." ? "./." : ".";
  install(*program);
  Cores cores(tasks, memory);
  const std::vector<uint64_t> table = tensor_table(tensors);
  LaunchArguments control{.tensors = table.data(),
                          .workspace = memory.workspace(),
                          .program = program,
                          .cores = &cores};
  LaunchArguments scheduler = control;
  scheduler.role.runMode = RUN_SPLITTED_STREAM_SCHE;

  PyptoKernelCtrlServerRegisterTaskInspector(
      [](void* user, void*, BatchHeader* batch) { static_cast<Cores*>(user)->receive(batch); },
      &cores);
  if (PyptoKernelCtrlServerInit(&control)) fault("PyPTO could not load the program");
  std::thread control_thread([&] {
    if (PyptoKernelCtrlServer(&control)) fault("PyPTO's control flow failed");
    cores.end_of_batches();
  });
  cores.wait_for_batches();
  if (DynTileFwkBackendKernelServer(&scheduler)) fault("PyPTO's scheduler failed");
  control_thread.join();
  return cores.counts;
}

}  // namespace engine

// Takes the place of PyPTO's own, which would make a new folder under ./output.
namespace npu::tile_fwk {
struct ConfigManager {
  const std::string& LogTopFolder();
};
const std::string& ConfigManager::LogTopFolder() {
  return engine::topology_folder;
}
}  // namespace npu::tile_fwk
