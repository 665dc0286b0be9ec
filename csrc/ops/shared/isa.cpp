// Which instruction set the inner loops run with, and which extensions the matrix products add.
#include <ATen/Version.h>

#include <array>
#include <atomic>

#include "cpu/shared/extensions.h"
#include "ops/shared/common.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace pypto_ops {
namespace {

const std::array<std::string, 3> kIsaNames{"baseline", "avx2", "avx512"};

// ATen has already asked the processor, and obeyed ATEN_CPU_CAPABILITY.
cpu::Isa best_isa() {
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return cpu::Isa::avx512;
  return capability == "AVX2" ? cpu::Isa::avx2 : cpu::Isa::baseline;
}

// The extensions that this processor has for the registers of `isa`.
unsigned extensions_of(cpu::Isa isa) {
  bool int8 = false, bf16 = false;
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  const bool avx512_vnni = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ecx & bit_AVX512VNNI;
  const unsigned later = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) ? eax : 0;
  constexpr unsigned kAvxVnni = 1 << 4, kAvx512Bf16 = 1 << 5;
  int8 = isa == cpu::Isa::avx512 ? avx512_vnni : isa == cpu::Isa::avx2 && later & kAvxVnni;
  bf16 = isa == cpu::Isa::avx512 && later & kAvx512Bf16;
#elif defined(__aarch64__) && defined(__linux__)
  int8 = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  return int8 * unsigned(cpu::Extension::int8_dots) | bf16 * unsigned(cpu::Extension::bf16_dots);
}

std::atomic<cpu::Isa> chosen_isa;

void choose(cpu::Isa isa, bool with_extensions) {
  chosen_isa = isa;
  cpu::active_extensions = with_extensions ? extensions_of(isa) : 0;
}

std::vector<std::string> extension_names() {
  std::vector<std::string> names;
  if (cpu::uses(cpu::Extension::int8_dots)) names.push_back("int8_dots");
  if (cpu::uses(cpu::Extension::bf16_dots)) names.push_back("bf16_dots");
  return names;
}

std::string isa_name() {
  return kIsaNames[static_cast<int>(active_isa())];
}

void set_isa(std::string name, bool with_extensions) {
  const auto index = std::find(kIsaNames.begin(), kIsaNames.end(), name) - kIsaNames.begin();
  TORCH_CHECK(index <= static_cast<int>(best_isa()), "this processor cannot run ", name);
  choose(static_cast<cpu::Isa>(index), with_extensions);
}

}  // namespace

cpu::Isa active_isa() {
  return chosen_isa.load(std::memory_order_relaxed);
}

TORCH_LIBRARY_FRAGMENT(_pypto_ops, m) {
  choose(best_isa(), true);
  m.def("isa", isa_name);
  m.def("extensions", extension_names);
  m.def("set_isa(str name, bool with_extensions=True) -> ()", set_isa);
}

}  // namespace pypto_ops
