#include "ops/half_products.h"

#include <torch/library.h>

#include <atomic>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace pypto_ops {
namespace half_products {

struct Support {
  bool bf16, fp16;
};

Support detect() {
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  const bool avx512_fp16 = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && edx >> 23 & 1;
  const bool avx512_bf16 = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 5 & 1;
  return {avx512_bf16, avx512_fp16};  // Every processor with AMX has both.
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kBf16 = 1 << 14, kAsimdHp = 1 << 10;
  return {(getauxval(AT_HWCAP2) & kBf16) != 0, (getauxval(AT_HWCAP) & kAsimdHp) != 0};
#else
  return {true, true};
#endif
}

std::atomic<Support> support{detect()};

// Lets tests take both routes on any processor. None goes back to what it really has.
void assume(std::optional<bool> present) {
  support = present ? Support{*present, *present} : detect();
}

TORCH_LIBRARY_FRAGMENT(_pypto_ops, m) {
  m.def("assume_half_products", assume);
}

}  // namespace half_products

bool has_half_products(c10::ScalarType dtype) {
  const auto [bf16, fp16] = half_products::support.load(std::memory_order_relaxed);
  return (dtype == c10::kBFloat16 && bf16) || (dtype == c10::kHalf && fp16);
}

}  // namespace pypto_ops
