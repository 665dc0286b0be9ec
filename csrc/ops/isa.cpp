// Which instruction set the inner loops run with.
#include <ATen/Version.h>

#include <array>
#include <atomic>

#include "ops/common.h"

namespace pypto_ops {
namespace {

const std::array<std::string, 3> kIsaNames{"baseline", "avx2", "avx512"};

// ATen has already asked the processor, and obeyed ATEN_CPU_CAPABILITY.
cpu::Isa best_isa() {
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return cpu::Isa::avx512;
  return capability == "AVX2" ? cpu::Isa::avx2 : cpu::Isa::baseline;
}

std::atomic<cpu::Isa> chosen_isa{best_isa()};

std::string isa_name() {
  return kIsaNames[static_cast<int>(active_isa())];
}

void set_isa(std::string name) {
  const auto index = std::find(kIsaNames.begin(), kIsaNames.end(), name) - kIsaNames.begin();
  TORCH_CHECK(index <= static_cast<int>(best_isa()), "this processor cannot run ", name);
  chosen_isa = static_cast<cpu::Isa>(index);
}

}  // namespace

cpu::Isa active_isa() {
  return chosen_isa.load(std::memory_order_relaxed);
}

TORCH_LIBRARY_FRAGMENT(_pypto_ops, m) {
  m.def("isa", isa_name);
  m.def("set_isa", set_isa);
}

}  // namespace pypto_ops
