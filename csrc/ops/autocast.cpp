// Under autocast, linear and attention lower their tensors' precision as F.linear and SDPA do.
// `torch.library.register_autocast` would fix the dtype, and cast a weight anew at every call.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

namespace pypto_ops::autocast {

template <c10::DeviceType Device>
void lower_precision(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(
      at::autocast::get_autocast_dispatch_key_from_device_type(Device));
  const at::ScalarType dtype = at::autocast::get_autocast_dtype(Device);
  for (auto arg = stack->end() - op.schema().arguments().size(); arg != stack->end(); ++arg) {
    if (arg->isTensor()) *arg = at::autocast::cached_cast(dtype, arg->toTensor(), Device);
  }
  op.callBoxed(stack);
}

template <c10::DeviceType Device>
void add_kernels(torch::Library& library) {
  for (const char* name : {"linear", "attention"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<lower_precision<Device>>());
  }
}

TORCH_LIBRARY_IMPL(pypto, AutocastCPU, m) {
  add_kernels<c10::kCPU>(m);
}
TORCH_LIBRARY_IMPL(pypto, AutocastPrivateUse1, m) {
  add_kernels<c10::kPrivateUse1>(m);
}
TORCH_LIBRARY_IMPL(pypto, AutocastCUDA, m) {
  add_kernels<c10::kCUDA>(m);
}

}  // namespace pypto_ops::autocast
