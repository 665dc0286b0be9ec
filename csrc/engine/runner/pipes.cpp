#include "runner/pipes.h"

#include <algorithm>
#include <array>
#include <optional>

#include "runner/chip.h"

namespace engine {
namespace {

constexpr int kPipes = static_cast<int>(Pipe::ALL), kFlags = 8, kScalar = static_cast<int>(Pipe::S);
constexpr const char* kPipeNames[] = {"S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX"};

// A pipe's time moves on whenever it sets a flag. A clock has, for each pipe, the latest time whose
// accesses are known to have ended.
using Time = uint32_t;
using Clock = std::array<Time, kPipes>;

// When one pipe last read, or last wrote, each 32-byte block of a buffer.
struct History {
  Time latest = 0;
  std::vector<Time> blocks;
};

struct Transfer {
  Access access;
  Time time;
};

struct Pipes {
  Clock now{};
  Clock ended[kPipes]{};  // As each pipe knows it.
  std::optional<Clock> flags[kPipes][kPipes][kFlags];
  int flags_set = 0;
  History on_chip[kBuffers][kPipes][2];
  std::vector<Transfer> in_device_memory[kPipes][2];
} pipes;

const char* issued_name = "";
Pipe issued_pipe = Pipe::S;
bool inside_instruction = false;

[[noreturn]] void flag_fault(int from, int to, int number, const char* what) {
  fault("flag fault: flag ", number, " from pipe ", kPipeNames[from], " to pipe ", kPipeNames[to],
        " is ", what, inside_instruction ? ", the second time inside " : "",
        inside_instruction ? issued_name : "");
}

[[noreturn]] void hazard(int pipe, bool writes, const std::string& place, int other, bool wrote) {
  fault("missing synchronisation: ", pipe == kScalar ? "scalar code" : issued_name,
        writes ? " writes " : " reads ", place, " on pipe ", kPipeNames[pipe],
        ", with no flag after pipe ", kPipeNames[other], wrote ? " wrote" : " read", " it");
}

void learn(Clock& clock, const Clock& news) {
  for (int pipe = 0; pipe < kPipes; ++pipe) clock[pipe] = std::max(clock[pipe], news[pipe]);
}

// Calls `visit` with the first and last block of each run.
template <class Visit>
void for_each_run(const Access& access, Visit visit) {
  if (access.pitch < access.bytes + kBlockBytes) {
    return visit(access.address / kBlockBytes, (access.end() - 1) / kBlockBytes);
  }
  for (uint64_t i = 0, start = access.address; i < access.count; ++i, start += access.pitch) {
    visit(start / kBlockBytes, (start + access.bytes - 1) / kBlockBytes);
  }
}

bool share_a_byte(const Access& a, const Access& b) {
  if (a.end() <= b.address || b.end() <= a.address) return false;
  for (uint64_t i = 0, j = 0; i < a.count && j < b.count;) {
    const uint64_t x = a.address + i * a.pitch, y = b.address + j * b.pitch;
    if (x < y + b.bytes && y < x + a.bytes) return true;
    ++(x < y ? i : j);
  }
  return false;
}

// Calls `check` for each other pipe, and each kind of its accesses that this one conflicts with.
template <class Check>
void for_each_rival(int pipe, bool writes, Check check) {
  for (int other = 0; other < kPipes; ++other) {
    if (other == pipe) continue;
    check(other, true, pipes.ended[pipe][other]);
    // The scalar unit has its value before it issues the next instruction.
    if (writes && other != kScalar) check(other, false, pipes.ended[pipe][other]);
  }
}

}  // namespace

void begin_pipes() {
  if (std::ranges::max(pipes.now) > Time{1} << 31) pipes = {};
  barrier(Pipe::ALL);
  for (auto& lists : pipes.in_device_memory) {
    for (auto& list : lists) list.clear();
  }
}

void end_pipes() {
  for (int i = 0; pipes.flags_set && i < kPipes * kPipes * kFlags; ++i) {
    const int from = i / kFlags / kPipes, to = i / kFlags % kPipes;
    if (pipes.flags[from][to][i % kFlags]) flag_fault(from, to, i % kFlags, "left set by its task");
  }
}

void issue(const char* name, Pipe pipe) {
  issued_name = name;
  issued_pipe = pipe;
}

const char* instruction_name() {
  return issued_name;
}

Pipe current_pipe() {
  return issued_pipe;
}

void set_flag(Pipe from_pipe, Pipe to_pipe, int number) {
  const int from = static_cast<int>(from_pipe), to = static_cast<int>(to_pipe);
  std::optional<Clock>& flag = pipes.flags[from][to][number];
  if (flag) flag_fault(from, to, number, "set twice");
  flag = pipes.ended[from];
  (*flag)[from] = pipes.now[from]++;
  ++pipes.flags_set;
}

void wait_flag(Pipe from_pipe, Pipe to_pipe, int number) {
  const int from = static_cast<int>(from_pipe), to = static_cast<int>(to_pipe);
  std::optional<Clock>& flag = pipes.flags[from][to][number];
  if (!flag) flag_fault(from, to, number, "awaited but not set");
  // The scalar unit issues every instruction, so when it waits, all that follow do.
  for (int pipe = 0; pipe < kPipes; ++pipe) {
    if (pipe == to || to == kScalar) learn(pipes.ended[pipe], *flag);
  }
  flag.reset();
  --pipes.flags_set;
}

void barrier(Pipe pipe) {
  if (pipe != Pipe::ALL) return;  // It orders only that pipe's own instructions.
  std::ranges::fill(pipes.ended, pipes.now);
  for (Time& time : pipes.now) ++time;
}

OnScalarUnit::OnScalarUnit() {
  inside_instruction = true;
  set_flag(Pipe::V, Pipe::S, 0);
  wait_flag(Pipe::V, Pipe::S, 0);
  issued_pipe = Pipe::S;
}

OnScalarUnit::~OnScalarUnit() {
  set_flag(Pipe::S, Pipe::V, 0);
  wait_flag(Pipe::S, Pipe::V, 0);
  issued_pipe = Pipe::V;
  inside_instruction = false;
}

void order_on_chip(Pipe on, Buffer buffer, const Access& access) {
  const int pipe = static_cast<int>(on);
  const bool writes = access.use != Use::read;
  auto& histories = pipes.on_chip[static_cast<int>(buffer)];
  for_each_rival(pipe, writes, [&](int other, bool wrote, Time ended) {
    const History& history = histories[other][wrote];
    if (history.latest <= ended) return;
    for_each_run(access, [&](uint64_t first, uint64_t last) {
      Time latest = 0;
      for (uint64_t i = first; i <= last; ++i) latest = std::max(latest, history.blocks[i]);
      if (latest <= ended) return;
      hazard(pipe, writes, text("offset ", first * kBlockBytes, " of the ", name_of(buffer)), other,
             wrote);
    });
  });
  History& own = histories[pipe][writes];
  own.latest = pipes.now[pipe];
  own.blocks.resize(size_of(buffer) / kBlockBytes);
  for_each_run(access, [&](uint64_t first, uint64_t last) {
    std::fill_n(&own.blocks[first], last - first + 1, own.latest);
  });
}

void order_in_device_memory(Pipe on, const Access& access) {
  const int pipe = static_cast<int>(on);
  const bool writes = access.use != Use::read;
  for_each_rival(pipe, writes, [&](int other, bool wrote, Time ended) {
    const auto& list = pipes.in_device_memory[other][wrote];
    for (auto earlier = list.rbegin(); earlier != list.rend() && earlier->time > ended; ++earlier) {
      if (!share_a_byte(access, earlier->access)) continue;
      hazard(pipe, writes, device_memory->describe(access.address), other, wrote);
    }
  });
  pipes.in_device_memory[pipe][writes].push_back({access, pipes.now[pipe]});
}

}  // namespace engine
