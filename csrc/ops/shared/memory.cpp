// Shapes and memory for results, a tensor's rows, and copies of inputs that a write would change.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <memory_resource>

#include "cpu/shared/thread_memory.h"
#include "ops/shared/common.h"

namespace pypto_ops {
namespace {

std::pair<uintptr_t, uintptr_t> byte_range(const Tensor& tensor) {
  const auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  return {begin, begin + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                          tensor.element_size())};
}

Tensor on_huge_pages(Tensor tensor) {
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

// Larger blocks go straight to malloc and back, so a thread keeps little.
thread_local std::pmr::unsynchronized_pool_resource pool({.max_blocks_per_chunk = 4,
                                                          .largest_required_pool_block = 64 << 10},
                                                         std::pmr::new_delete_resource());

}  // namespace

void* cpu::take_memory(size_t bytes) {
  return pool.allocate(bytes);
}

void cpu::give_back_memory(void* memory, size_t bytes) {
  pool.deallocate(memory, bytes);
}

at::DimVector with_last_size(const Tensor& tensor, int64_t size) {
  at::DimVector shape(tensor.sizes());
  shape.back() = size;
  return shape;
}

cpu::Rows rows_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  const int64_t pitch = tensor.dim() < 2    ? 0
                        : tensor.dim() == 2 ? tensor.stride(0)
                                            : tensor.size(-1);
  // Asking for a mutable pointer would copy an input whose storage is copy-on-write.
  return {.data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())),
          .stride = pitch * tensor.element_size(),
          .dtype = tensor.is_floating_point() && tensor.element_size() > 1
                       ? float_dtype(tensor, "an operand")
                       : cpu::DType::u8};
}

Tensor empty(at::IntArrayRef shape, at::ScalarType dtype) {
  return on_huge_pages(at::detail::empty_cpu(shape, dtype));
}

Tensor zeros(at::IntArrayRef shape, at::ScalarType dtype) {
  void* const data = std::calloc(c10::multiply_integers(shape) + 1, c10::elementSize(dtype));
  TORCH_CHECK_WITH(OutOfMemoryError, data, "there is no memory for a tensor of shape ", shape);
  return on_huge_pages(at::for_blob(data, shape)
                           .deleter(std::free)
                           .options(dtype)
                           .resizeable_storage()
                           .allocator(c10::GetCPUAllocator())
                           .make_tensor());
}

Tensor copy_if_overlapping(const Tensor& input, const Tensor& written) {
  const auto [input_begin, input_end] = byte_range(input);
  const auto [written_begin, written_end] = byte_range(written);
  return input_begin < written_end && written_begin < input_end ? input.clone() : input;
}

}  // namespace pypto_ops
