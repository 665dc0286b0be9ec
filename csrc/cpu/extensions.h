// Instructions that only matrix products use. They come and go independently of the `Isa`.
#pragma once

#include <atomic>

namespace pypto_ops::cpu {

enum class Extension : unsigned {
  int8_dots = 1,  // VNNI at the active Isa's width, or Arm's dot product.
  bf16_dots = 2,  // AVX-512 BF16.
};

// A bit for each extension in use. csrc/ops/isa.cpp sets it.
inline std::atomic<unsigned> active_extensions{0};

inline bool uses(Extension extension) {
  return active_extensions.load(std::memory_order_relaxed) & static_cast<unsigned>(extension);
}

}  // namespace pypto_ops::cpu
