// Instructions that only matrix products use. They come and go independently of the `Isa`.
#pragma once

#include <atomic>
#include <cstdint>

namespace pypto_ops::cpu {

enum class Extension : unsigned {
  int8_dots = 1,  // VNNI at the active Isa's width, or Arm's dot product.
  bf16_dots = 2,  // AVX-512 BF16.
};

// A bit for each extension in use. csrc/ops/shared/isa.cpp sets it.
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

// Runs such a product on oneDNN's kernels, and tells whether it could. They use AMX if there is
// one. csrc/ops/shared/matrix_units.cpp sets both.
inline std::atomic<bool (*)(const WordProduct&)> library_product{nullptr};
inline std::atomic<bool> library_has_amx{false};

}  // namespace pypto_ops::cpu
