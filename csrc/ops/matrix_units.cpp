#include "ops/matrix_units.h"

#include <torch/library.h>

#include <atomic>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace pypto_ops {
namespace matrix_units {

struct alignas(4) Support {
  bool bf16, fp16, int8;
};

Support detect() {
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  const unsigned amx = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) ? edx : 0;
  const bool amx_fp16 = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 21 & 1;
  return {bool(amx >> 22 & 1), amx_fp16, bool(amx >> 25 & 1)};
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kBf16 = 1 << 14, kAsimdHp = 1 << 10;
  return {(getauxval(AT_HWCAP2) & kBf16) != 0, (getauxval(AT_HWCAP) & kAsimdHp) != 0, false};
#else
  return {true, true, false};
#endif
}

std::atomic<Support> support{detect()};

// Lets tests take both routes on any processor. None goes back to what it really has.
void assume(std::optional<bool> present) {
  support = present ? Support{*present, *present, *present} : detect();
}

TORCH_LIBRARY_FRAGMENT(_pypto_ops, m) {
  m.def("assume_matrix_units", assume);
}

}  // namespace matrix_units

bool has_matrix_units(c10::ScalarType dtype) {
  const auto [bf16, fp16, int8] = matrix_units::support.load(std::memory_order_relaxed);
  return (dtype == c10::kBFloat16 && bf16) || (dtype == c10::kHalf && fp16) ||
         (dtype == c10::kChar && int8);
}

}  // namespace pypto_ops
