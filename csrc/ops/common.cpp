#include "ops/common.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/Version.h>
#include <sys/mman.h>

#include <array>
#include <atomic>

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

std::pair<uintptr_t, uintptr_t> byte_range(const Tensor& tensor) {
  const auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  return {begin, begin + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                          tensor.element_size())};
}

}  // namespace

cpu::Isa active_isa() {
  return chosen_isa.load(std::memory_order_relaxed);
}

cpu::DType float_dtype(const Tensor& tensor, const char* name) {
  const at::ScalarType type = tensor.scalar_type();
  if (type == at::kFloat) return cpu::DType::f32;
  if (type == at::kBFloat16) return cpu::DType::bf16;
  if (type == at::kHalf) return cpu::DType::f16;
  TORCH_CHECK(type == at::kDouble, name, " must be float32, bfloat16, float16 or float64, got ",
              type);
  return cpu::DType::f64;
}

void check_dtype(const Tensor& tensor, const char* name, at::ScalarType dtype) {
  TORCH_CHECK(tensor.scalar_type() == dtype, name, " must have dtype ", dtype, ", got ",
              tensor.scalar_type());
}

void check_shape(const Tensor& tensor, const char* name, at::IntArrayRef shape) {
  TORCH_CHECK(tensor.sizes() == shape, name, " must have shape ", shape, ", got ", tensor.sizes());
}

void check_broadcasts_to(const Tensor& tensor, const char* name, at::IntArrayRef shape) {
  TORCH_CHECK(at::is_expandable_to(tensor.sizes(), shape), name, " of shape ", tensor.sizes(),
              " does not broadcast to ", shape);
}

void check_writable(const Tensor& tensor, const char* name) {
  TORCH_CHECK(at::has_internal_overlap(tensor) != at::MemOverlap::Yes, name,
              " has elements that share a memory location; clone it before writing to it");
}

at::DimVector broadcast_with(const Tensor& tensor, const char* name, at::IntArrayRef shape) {
  TORCH_CHECK(at::are_expandable(tensor.sizes(), shape), name, " of shape ", tensor.sizes(),
              " does not broadcast with ", shape);
  return at::infer_size_dimvector(tensor.sizes(), shape);
}

Tensor empty(at::IntArrayRef shape, at::ScalarType dtype) {
  Tensor tensor = at::detail::empty_cpu(shape, dtype);
  // malloc maps a block this large afresh each time, and faulting it in by small pages takes longer
  // than a kernel takes to fill it. The advice is only a hint, so a refusal is harmless.
  constexpr uintptr_t kFreshlyMapped = 32 << 20, kHugePage = 2 << 20;
  if (tensor.nbytes() >= kFreshlyMapped) {
    const auto data = reinterpret_cast<uintptr_t>(tensor.mutable_data_ptr());
    const uintptr_t begin = (data + kHugePage - 1) & -kHugePage;
    madvise(reinterpret_cast<void*>(begin), (data + tensor.nbytes() - begin) & -kHugePage,
            MADV_HUGEPAGE);
  }
  return tensor;
}

Tensor copy_if_overlapping(const Tensor& input, const Tensor& written) {
  const auto [input_begin, input_end] = byte_range(input);
  const auto [written_begin, written_end] = byte_range(written);
  return input_begin < written_end && written_begin < input_end ? input.clone() : input;
}

TORCH_LIBRARY_FRAGMENT(_pypto_ops, m) {
  m.def("isa", isa_name);
  m.def("set_isa", set_isa);
}

}  // namespace pypto_ops
