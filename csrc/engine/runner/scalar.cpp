// Scalar code reaches memory through plain pointers. Tasks are compiled with -fsanitize=thread,
// which makes a call before each load and store, and these functions take the place of its library.
#include "runner/chip.h"
#include "runner/memory.h"
#include "runner/pipes.h"

namespace engine {
namespace {

[[gnu::noinline]] void check_access(Use use, uint64_t address, uint64_t bytes) {
  if (is_near_chip(address)) {
    touch_chip(Pipe::S, Buffer::Vec, {use, address, bytes, 1, 0});
  } else if (device_memory && device_memory->is_near(address)) {
    device_memory->touch_as_scalar({use, address, bytes, 1, 0});
  }
}

// Nearly all accesses are to the task's own variables, on the stack.
void scalar_access(Use use, const void* pointer, uint64_t bytes) {
  const auto address = reinterpret_cast<uint64_t>(pointer);
  const auto stack = reinterpret_cast<uint64_t>(__builtin_frame_address(0));
  if (address - stack >= 8 << 20) check_access(use, address, bytes);
}

}  // namespace

#define ENGINE_HOOK(name, use, bytes)              \
  void __tsan_##name##bytes(const void* pointer) { \
    scalar_access(Use::use, pointer, bytes);       \
  }
#define ENGINE_HOOKS(bytes)                \
  ENGINE_HOOK(read, read, bytes)           \
  ENGINE_HOOK(write, write, bytes)         \
  ENGINE_HOOK(unaligned_read, read, bytes) \
  ENGINE_HOOK(unaligned_write, write, bytes)

extern "C" {
ENGINE_HOOKS(1)
ENGINE_HOOKS(2)
ENGINE_HOOKS(4)
ENGINE_HOOKS(8)
ENGINE_HOOKS(16)

void __tsan_read_range(const void* pointer, uint64_t bytes) {
  scalar_access(Use::read, pointer, bytes);
}
void __tsan_write_range(const void* pointer, uint64_t bytes) {
  scalar_access(Use::write, pointer, bytes);
}
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
}

}  // namespace engine
