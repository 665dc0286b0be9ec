// Instructions that only matrix products use. A processor may have an `Isa` without them.
// `torch.ops._pypto_ops.extensions()` lists those in use.
#pragma once

#include <atomic>
#include <cstdint>

namespace pypto_ops::cpu {

enum class Extension : unsigned {
  int8_dots = 1,     // VNNI at the active Isa's width, or Arm's dot product.
  bf16_dots = 2,     // AVX-512 BF16. It takes subnormal numbers for zero, as it does under ATen.
  byte_lookups = 4,  // AVX-512 VBMI.
};

// A bit for each extension in use. csrc/ops/shared/processor.cpp sets it.
inline std::atomic<unsigned> active_extensions{0};

inline bool uses(Extension extension) {
  return active_extensions.load(std::memory_order_relaxed) & static_cast<unsigned>(extension);
}

// c = a b, or c += a b. a and b hold 32-bit words of two bf16 or four bytes, unsigned in a, which
// are neighbours along the depth. c is fp32 or int32. All sizes count words.
struct WordProduct {
  const void *a, *b;
  void* c;
  int64_t a_pitch, b_pitch, c_pitch, rows, depth, columns;
  bool is_int8, adds;
};

// Runs such a product on oneDNN's kernels, and returns whether it could.
bool multiply_on_onednn(const WordProduct& product);

// Whether those kernels use AMX.
inline std::atomic<bool> onednn_has_amx{false};

}  // namespace pypto_ops::cpu
