// Reads the processor's features, and chooses from them the inner loops' instruction set, the
// extensions that matrix products add, and the routes for matrix units.
#include "ops/shared/processor.h"

#include <ATen/Version.h>

#include <array>
#include <atomic>

#include "cpu/shared/extensions.h"
#include "ops/shared/common.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace pypto_ops {
namespace processor {

using cpu::Extension;
using cpu::Isa;

const std::array<std::string, 3> kIsaNames{"baseline", "avx2", "avx512"};
constexpr std::pair<Extension, const char*> kExtensionNames[]{
    {Extension::int8_dots, "int8_dots"},
    {Extension::bf16_dots, "bf16_dots"},
    {Extension::byte_lookups, "byte_lookups"}};

struct MatrixUnits {
  bool bf16 = false, fp16 = false;
};

struct Features {
  bool int8_dots = false, bf16_dots = false, byte_lookups = false;
  MatrixUnits matrix_units;
};

// What this processor has for the registers of `isa`.
Features features_of([[maybe_unused]] Isa isa) {
#if defined(__x86_64__)
  __builtin_cpu_init();
  constexpr unsigned kAmxFp16 = 1 << 21;  // g++ has a name for it only from version 13.
  unsigned eax, ebx, ecx, edx;
  const bool is_avx512 = isa == Isa::avx512;
  return {.int8_dots = (is_avx512 && __builtin_cpu_supports("avx512vnni")) ||
                       (isa == Isa::avx2 && __builtin_cpu_supports("avxvnni")),
          .bf16_dots = is_avx512 && __builtin_cpu_supports("avx512bf16"),
          .byte_lookups = is_avx512 && __builtin_cpu_supports("avx512vbmi"),
          .matrix_units = {
              .bf16 = __builtin_cpu_supports("amx-bf16") && __builtin_cpu_supports("amx-int8"),
              .fp16 = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & kAmxFp16}};
#elif defined(__aarch64__)
  constexpr unsigned long kBf16 = 1 << 14;  // HWCAP2_BF16, which older C libraries lack.
  return {.int8_dots = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0,
          .matrix_units = {.bf16 = (getauxval(AT_HWCAP2) & kBf16) != 0,
                           .fp16 = (getauxval(AT_HWCAP) & HWCAP_ASIMDHP) != 0}};
#else
  return {.matrix_units = {.bf16 = true, .fp16 = true}};
#endif
}

// ATen has already asked the processor, and obeyed ATEN_CPU_CAPABILITY.
Isa best_isa() {
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return Isa::avx512;
  return capability == "AVX2" ? Isa::avx2 : Isa::baseline;
}

std::atomic<Isa> chosen_isa;
std::atomic<MatrixUnits> matrix_units;

void choose(Isa isa, bool with_extensions) {
  const Features has = with_extensions ? features_of(isa) : Features{};
  chosen_isa = isa;
  cpu::active_extensions = has.int8_dots * unsigned(Extension::int8_dots) |
                           has.bf16_dots * unsigned(Extension::bf16_dots) |
                           has.byte_lookups * unsigned(Extension::byte_lookups);
}

std::string isa_name() {
  return kIsaNames[static_cast<int>(active_isa())];
}

std::vector<std::string> extension_names() {
  std::vector<std::string> names;
  for (const auto& [extension, name] : kExtensionNames) {
    if (cpu::uses(extension)) names.push_back(name);
  }
  return names;
}

void set_isa(std::string name, bool with_extensions) {
  const auto index = std::find(kIsaNames.begin(), kIsaNames.end(), name) - kIsaNames.begin();
  TORCH_CHECK(index <= static_cast<int>(best_isa()), "this processor cannot run ", name);
  choose(static_cast<Isa>(index), with_extensions);
}

// Lets tests take both routes on any processor. None goes back to what it really has.
void assume_matrix_units(std::optional<bool> present) {
  matrix_units = present ? MatrixUnits{*present, *present} : features_of(best_isa()).matrix_units;
  cpu::onednn_has_amx = matrix_units.load().bf16;
}

TORCH_LIBRARY_FRAGMENT(_pypto_ops, m) {
  choose(best_isa(), true);
  assume_matrix_units(std::nullopt);
  m.def("isa", isa_name);
  m.def("extensions", extension_names);
  m.def("set_isa(str name, bool with_extensions=True) -> ()", set_isa);
  m.def("assume_matrix_units", assume_matrix_units);
}

}  // namespace processor

cpu::Isa active_isa() {
  return processor::chosen_isa.load(std::memory_order_relaxed);
}

bool has_matrix_units(c10::ScalarType dtype) {
  const auto [bf16, fp16] = processor::matrix_units.load(std::memory_order_relaxed);
  return (dtype == c10::kBFloat16 && bf16) || (dtype == c10::kHalf && fp16);
}

}  // namespace pypto_ops
