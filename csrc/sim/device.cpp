// The simulated `npu` device: PyTorch's PrivateUse1 backend, in host memory.
//
// Loading this library claims the backend for the life of the process, so it is built apart from
// the ops and loaded only by pypto_ops.sim.enable().

#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "runtime.h"

namespace pypto_ops::sim {
namespace {

constexpr c10::DispatchKeySet kNpuKeys(c10::DispatchKey::PrivateUse1);

Allocator allocator;
REGISTER_ALLOCATOR(kNpu, &allocator)
C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceGuard);
[[maybe_unused]] const bool hooks_registered =
    (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, kNpuKeys, c10::dtype_or_default(dtype),
                                   format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, kNpuKeys,
                                           c10::dtype_or_default(dtype));
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef size,
                         std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(self.device());
  return at::native::resize_(self, size, format);
}

at::Tensor& set_storage(at::Tensor& self, at::Storage source, int64_t offset, c10::IntArrayRef size,
                        c10::IntArrayRef stride) {
  const c10::DeviceGuard guard(self.device());
  return at::native::set_storage_cpu_(self, std::move(source), offset, size, stride);
}

at::Tensor& set_empty(at::Tensor& self) {
  return self.set_(self.new_empty({0}));
}

// A CPU tensor over the same memory. It does not keep `tensor` alive.
at::Tensor host_view(const at::Tensor& tensor) {
  if (tensor.is_cpu()) {
    return tensor;
  }
  const at::Storage& storage = tensor.storage();
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      at::Storage({}, storage.nbytes(), at::DataPtr(storage.mutable_data(), at::kCPU)),
      c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

bool is_left_hollow(const at::Tensor& target) {
  return hollow::is_on && !target.is_cpu() && hollow::is_large(target);
}

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool) {
  if (!is_left_hollow(target)) {
    host_view(target).copy_(host_view(source));
  }
  return target;
}

// How the fallback writes back an argument that the CPU kernel mutated.
at::Tensor copy_from_and_resize(const at::Tensor& source, const at::Tensor& target) {
  if (target.sizes() != source.sizes()) {
    resize(target, source.sizes(), std::nullopt);
  }
  return copy_from(source, target, false);
}

// The one in-place op of ATen that takes a tensor whose elements share memory, which a copy loses.
template <class Value>
at::Tensor& masked_fill(at::Tensor& self, const at::Tensor& mask, const Value& value) {
  if (is_left_hollow(self)) {
    return self;
  }
  if constexpr (std::is_same_v<Value, at::Tensor>) {
    host_view(self).masked_fill_(host_view(mask), host_view(value));
  } else {
    host_view(self).masked_fill_(host_view(mask), value);
  }
  return self;
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // Otherwise an op that lacks an NPU kernel would pass its tests on its CPU kernel.
  TORCH_CHECK_NOT_IMPLEMENTED(op.operator_name().getNamespace() == "aten", op.operator_name(),
                              " has no kernel for the npu device");
  if (hollow::is_on && hollow::answer(op, stack, npu())) {
    return;
  }
  for (auto argument = stack->end() - op.schema().arguments().size(); argument != stack->end();
       ++argument) {
    if (argument->isGenerator()) {
      const at::Generator generator = argument->toGenerator();
      TORCH_CHECK(generator.device().type() == kNpu,
                  "Expected a 'npu' device type for generator but found '",
                  generator.device().type(), "'");
      *argument = generator.get<Generator>()->host();
    }
  }
  at::native::cpu_fallback(op, stack);
}

// Lets `module.to("npu")` keep its Parameter objects, and so its tied weights, as torch_npu does.
bool has_compatible_shallow_copy_type(const at::Tensor& self, const at::Tensor& from) {
  const auto plain = [](const at::Tensor& tensor) {
    return tensor.layout() == at::kStrided && (tensor.is_cpu() || tensor.is_privateuseone());
  };
  return plain(self) && plain(from);
}

TORCH_LIBRARY(_pypto_sim, m) {
  m.def("set_hollow(bool is_on) -> bool", [](bool is_on) { return hollow::is_on.exchange(is_on); });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  m.impl("_has_compatible_shallow_copy_type", has_compatible_shallow_copy_type);

  // These must act on the tensor itself; the fallback would hand them a copy.
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("masked_fill_.Scalar", masked_fill<at::Scalar>);
  m.impl("masked_fill_.Tensor", masked_fill<at::Tensor>);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("set_", set_empty);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage",
         static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", set_storage);

  // ATen's device-independent kernels for these only raise, so the fallback is never reached.
  for (const char* name : {"convolution", "convolution_backward"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

// `host_view` carries these lazy flags. Resolving them first would take a copy, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(aten, Negative, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

// The ops that do cast are listed in pypto_ops/sim/_autocast.py.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace
}  // namespace pypto_ops::sim
