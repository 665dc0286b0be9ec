#include "ops/shared/matrix_units.h"

#include <ATen/Context.h>
#include <ATen/native/CPUBlas.h>
#include <torch/library.h>

#include <atomic>

#include "cpu/shared/extensions.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace pypto_ops {
namespace matrix_units {

struct Support {
  bool bf16, fp16;
};

Support detect() {
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  const bool amx = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && edx >> 22 & 1;
  const bool amx_fp16 = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 21 & 1;
  return {amx, amx_fp16};  // Every processor with AMX has it for int8 too.
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kBf16 = 1 << 14, kAsimdHp = 1 << 10;
  return {(getauxval(AT_HWCAP2) & kBf16) != 0, (getauxval(AT_HWCAP) & kAsimdHp) != 0};
#else
  return {true, true};
#endif
}

void brgemm(const cpu::WordProduct& p) {
  namespace blas = at::native::cpublas;
  if (p.is_int8) {
    blas::brgemm(p.rows, p.columns, 4 * p.depth, 4 * p.a_pitch, p.b_pitch, p.c_pitch, p.adds,
                 static_cast<const uint8_t*>(p.a), static_cast<const int8_t*>(p.b),
                 static_cast<int32_t*>(p.c));
  } else {
    blas::brgemm(p.rows, p.columns, 2 * p.depth, 2 * p.a_pitch, p.b_pitch, p.c_pitch, p.adds,
                 static_cast<const at::BFloat16*>(p.a), static_cast<const at::BFloat16*>(p.b),
                 static_cast<float*>(p.c));
  }
  blas::brgemm_release();
}

// Only a call shows whether this torch has the kernels, and ONEDNN_MAX_CPU_ISA allows them.
bool brgemm_runs(bool is_int8) {
  const uint32_t zeros[16 * 16] = {};
  uint32_t sums[16];
  try {
    brgemm({zeros, zeros, sums, 16, 16, 16, 1, 16, 16, is_int8, false});
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

bool through_brgemm(const cpu::WordProduct& product) {
  if (!at::globalContext().userEnabledMkldnn()) return false;
  static const bool runs[] = {brgemm_runs(false), brgemm_runs(true)};
  if (runs[product.is_int8]) brgemm(product);
  return runs[product.is_int8];
}

std::atomic<Support> support;

// Lets tests take both routes on any processor. None goes back to what it really has.
void assume(std::optional<bool> present) {
  support = present ? Support{*present, *present} : detect();
  cpu::library_has_amx = support.load().bf16;
}

TORCH_LIBRARY_FRAGMENT(_pypto_ops, m) {
  cpu::library_product = through_brgemm;
  assume(std::nullopt);
  m.def("assume_matrix_units", assume);
}

}  // namespace matrix_units

bool has_matrix_units(c10::ScalarType dtype) {
  const auto [bf16, fp16] = matrix_units::support.load(std::memory_order_relaxed);
  return (dtype == c10::kBFloat16 && bf16) || (dtype == c10::kHalf && fp16);
}

}  // namespace pypto_ops
