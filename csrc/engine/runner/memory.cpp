#include "runner/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "runner/pipes.h"

namespace engine {
namespace {

// Between two mappings, so that an overrun lands in no other tensor and can be traced to its own.
constexpr uint64_t kGapBytes = uint64_t{1} << 32;
constexpr uint64_t kMaxWorkspaceBytes = uint64_t{64} << 30;
constexpr uint64_t kPoisonBytes = 4 << 20;

void* pointer(uint64_t address) {
  return reinterpret_cast<void*>(address);
}

uint64_t map_pages(uint64_t address, uint64_t bytes, int access, int flags, int file = -1,
                   uint64_t offset = 0) {
  void* result = mmap(pointer(address), bytes, access, flags | MAP_NORESERVE, file, offset);
  if (result == MAP_FAILED) fault("the host has no room for ", bytes, " bytes of device memory");
  return reinterpret_cast<uint64_t>(result);
}

uint64_t reserve_between_gaps(uint64_t bytes) {
  return map_pages(0, bytes + 2 * kGapBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS) + kGapBytes;
}

// Private mappings of this file read as NaN, and take memory only where they are written.
int poison_file() {
  static const int file = [] {
    const int descriptor = memfd_create("poison", 0);
    const std::string poison(kPoisonBytes, '\xff');
    if (write(descriptor, poison.data(), poison.size()) < 0) fault("the host is out of memory");
    return descriptor;
  }();
  return file;
}

uint64_t distance(const Argument& argument, uint64_t address) {
  if (address < argument.address) return argument.address - address;
  return address - std::min(address, argument.address + argument.bytes - 1);
}

void note_store(Argument& argument, const Access& access) {
  for (uint64_t run = 0; run < access.count; ++run) {
    const uint64_t start = access.address - argument.address + run * access.pitch;
    argument.stores.emplace_back(start, start + access.bytes);
  }
}

}  // namespace

std::vector<Range> Argument::written() const {
  std::vector<Range> sorted = stores, merged;
  std::ranges::sort(sorted);
  for (const Range& range : sorted) {
    if (merged.empty() || range.first > merged.back().second) merged.push_back(range);
    merged.back().second = std::max(merged.back().second, range.second);
  }
  return merged;
}

DeviceMemory* device_memory = nullptr;

void declare_tensor(const void* address, uint64_t bytes) {
  device_memory->declare(reinterpret_cast<uint64_t>(address), bytes);
}

DeviceMemory::DeviceMemory(uint64_t workspace_bytes, uint64_t workspace_limit, bool has_values)
    : has_values(has_values), workspace_limit_(std::min(workspace_limit, kMaxWorkspaceBytes)) {
  mappings_.push_back({reserve_between_gaps(kMaxWorkspaceBytes), kMaxWorkspaceBytes});
  grow_workspace(workspace_bytes);
  device_memory = this;
}

DeviceMemory::~DeviceMemory() {
  device_memory = nullptr;
  for (const Span& span : mappings_) {
    munmap(pointer(span.address - kGapBytes), span.bytes + 2 * kGapBytes);
  }
}

uint64_t DeviceMemory::map(int file, uint64_t offset, uint64_t bytes) {
  const uint64_t address = reserve_between_gaps(bytes);
  mappings_.push_back({address, bytes});
  map_pages(address, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, offset);
  return address + bytes;
}

uint64_t DeviceMemory::workspace() const {
  return mappings_.front().address;
}

void DeviceMemory::grow_workspace(uint64_t bytes) {
  if (bytes > workspace_limit_) {
    fault("workspace too large: it takes ", bytes, " bytes, and the limit is ", workspace_limit_);
  }
  const uint64_t mapped = (workspace_bytes + kPoisonBytes - 1) / kPoisonBytes * kPoisonBytes;
  for (uint64_t offset = mapped; offset < bytes; offset += kPoisonBytes) {
    map_pages(workspace() + offset, kPoisonBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED,
              poison_file());
  }
  workspace_bytes = std::max(workspace_bytes, bytes);
}

void DeviceMemory::begin_task(uint32_t task, uint64_t spill, uint64_t spill_bytes) {
  task_ = task;
  spill_ = {spill, spill_bytes};
  tensors_.clear();
}

void DeviceMemory::declare(uint64_t address, uint64_t bytes) {
  tensors_.push_back({address, bytes});
  const bool spilled = address - spill_.address < spill_.bytes;
  if (address - workspace() < kMaxWorkspaceBytes && !spilled) {
    grow_workspace(address - workspace() + bytes);
  }
}

bool DeviceMemory::Span::holds(const Access& access) const {
  return access.address - address <= bytes && access.end() - address <= bytes &&
         access.end() > access.address;
}

std::pair<bool, bool> DeviceMemory::claim(const Access& access) {
  bool owned = Span{workspace(), workspace_bytes}.holds(access), filled = owned;
  for (Argument& argument : arguments) {
    if (!Span{argument.address, argument.bytes}.holds(access)) continue;
    argument.is_read |= access.use == Use::read;
    if (argument.has_values && access.use != Use::read) note_store(argument, access);
    owned = true;
    filled |= argument.has_values;
  }
  return {owned, filled};
}

void DeviceMemory::record(Pipe pipe, Access access) {
  order_in_device_memory(pipe, access);
  access.task = task_;
  if (!spill_.holds(access)) log.push_back(access);
}

char* DeviceMemory::touch(Access access, bool declared) {
  if (access.pitch == access.bytes)
    access = {access.use, access.address, access.bytes * access.count, 1, 0};
  const auto [owned, filled] = claim(access);
  const auto holds = [&](const Span& tensor) { return tensor.holds(access); };
  if (!owned || (declared && std::ranges::none_of(tensors_, holds))) refuse(access);
  record(current_pipe(), access);
  return filled ? static_cast<char*>(pointer(access.address)) : nullptr;
}

void DeviceMemory::touch_as_scalar(const Access& access) {
  if (!claim(access).first) fault("out-of-bounds scalar access to ", describe(access.address));
  record(Pipe::S, access);
}

void DeviceMemory::require_readable(const Access& access) const {
  const auto holds = [&](const Argument& argument) {
    return Span{argument.address, argument.bytes + argument.slack}.holds(access);
  };
  if (Span{workspace(), workspace_bytes}.holds(access) || std::ranges::any_of(arguments, holds)) {
    return;
  }
  const Argument* argument = nearest(access.address);
  const uint64_t end = argument ? argument->address + argument->bytes + argument->slack
                                : workspace() + workspace_bytes;
  fault("out-of-bounds read of ", describe(access.address), ": the cube loads a whole tile of ",
        access.count, " rows of ", access.bytes, " bytes, which ends ", access.end() - end,
        " bytes past the storage");
}

bool DeviceMemory::is_near(uint64_t address) const {
  return std::ranges::any_of(mappings_, [&](const Span& span) {
    return address - (span.address - kGapBytes) < span.bytes + 2 * kGapBytes;
  });
}

const Argument* DeviceMemory::nearest(uint64_t address) const {
  const auto how_far = [&](const Argument& argument) { return distance(argument, address); };
  const auto found = std::ranges::min_element(arguments, {}, how_far);
  return how_far(*found) < kGapBytes ? &*found : nullptr;
}

std::string DeviceMemory::describe(uint64_t address) const {
  const Argument* first = nearest(address);
  if (!first) {
    const bool near = address - (workspace() - kGapBytes) < kMaxWorkspaceBytes + 2 * kGapBytes;
    return near ? "the workspace" : "no tensor";
  }
  std::string names;
  for (const Argument& argument : arguments) {
    if (distance(argument, address) != distance(*first, address)) continue;
    names += (names.empty() ? "'" : " and '") + argument.name + "'";
  }
  return names;
}

void DeviceMemory::refuse(const Access& access) const {
  const char* kind = access.use == Use::read ? "out-of-bounds read of " : "out-of-bounds write to ";
  const Argument* argument = nearest(access.address);
  if (!argument) fault(kind, describe(access.address), ": it leaves every tensor of its task");
  fault(kind, describe(access.address), ": bytes ", int64_t(access.address - argument->address),
        " to ", int64_t(access.end() - argument->address), " of ", argument->bytes);
}

}  // namespace engine
