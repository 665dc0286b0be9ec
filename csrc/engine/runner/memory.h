// Device memory during one launch: the arguments, the workspace, and who touched what.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "instructions.h"

namespace engine {

// The bytes from `first` up to `second`, counted from a tensor's start.
using Range = std::pair<uint64_t, uint64_t>;

struct Argument {
  std::string name;
  uint64_t address, bytes;
  uint64_t slack;   // The bytes that follow it in its storage.
  bool has_values;  // If not, it reads as zeros, and stores to it are dropped.
  bool is_read = false;
  std::vector<Range> stores;  // Only if it holds values.

  // The stores, merged and in order.
  std::vector<Range> written() const;
};

enum class Use { read, write, add };

// `count` runs of `bytes`, whose starts are `pitch` apart.
struct Access {
  Use use;
  uint64_t address, bytes, count, pitch;
  uint32_t task = 0;

  uint64_t end() const { return address + (count - 1) * pitch + bytes; }
};

class DeviceMemory {
 public:
  // The workspace starts as poison.
  DeviceMemory(uint64_t workspace_bytes, uint64_t workspace_limit, bool has_values);
  ~DeviceMemory();

  // Maps whole pages of a file between guards. Returns the address of their end.
  uint64_t map(int file, uint64_t offset, uint64_t bytes);
  uint64_t workspace() const;

  // A task also owns its core's part of the workspace, where it spills what fits no buffer.
  void begin_task(uint32_t task, uint64_t spill, uint64_t spill_bytes);
  void declare(uint64_t address, uint64_t bytes);
  // Faults unless the running task may make this access, and logs it. An access through one of
  // the task's `declared` tensors must stay inside it. Returns its first byte, or null in an
  // argument that holds no values.
  char* touch(Access, bool declared = true);
  void touch_as_scalar(const Access&);
  // For a read whose values are not used. It need only stay inside an allocation.
  void require_readable(const Access&) const;
  bool is_near(uint64_t address) const;

  // The argument at or next to an address, in quotes, or else "the workspace" or the like.
  std::string describe(uint64_t address) const;

  const bool has_values;  // If not, the cube computes nothing, and all products are zero.
  std::vector<Argument> arguments;
  uint64_t workspace_bytes = 0;  // Grows where an intermediate tensor has a dynamic size.
  std::vector<Access> log;

 private:
  struct Span {
    uint64_t address, bytes;
    bool holds(const Access&) const;
  };

  // Whether the access has an owner, and whether that holds values.
  std::pair<bool, bool> claim(const Access&);
  void record(Pipe, Access);
  void grow_workspace(uint64_t bytes);
  const Argument* nearest(uint64_t address) const;
  [[noreturn]] void refuse(const Access&) const;

  const uint64_t workspace_limit_;
  std::vector<Span> mappings_, tensors_;
  Span spill_{};
  uint32_t task_ = 0;
};

// That of the launch in progress.
extern DeviceMemory* device_memory;

}  // namespace engine
