// The kernels above the device that define_op gives every op. They are in C++ so that a call that
// needs no gradient never enters Python.
#include <ATen/autocast_mode.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <list>

#include "ops/shared/common.h"

namespace pypto_ops::dispatch {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::OperatorHandle;
using torch::jit::Stack;

c10::ArrayRef<c10::IValue> arguments(const OperatorHandle& op, const Stack& stack) {
  return torch::jit::last(stack, op.schema().arguments().size());
}

// The elements of a list of tensors, or else the argument itself.
c10::ArrayRef<c10::IValue> elements(const c10::IValue& argument) {
  return argument.isTensorList() ? argument.toListRef() : c10::ArrayRef(argument);
}

bool is_differentiated(const c10::IValue& argument) {
  const bool records = at::GradMode::is_enabled();
  return std::ranges::any_of(elements(argument), [&](const c10::IValue& element) {
    if (!element.isTensor()) return false;
    const Tensor& tensor = element.toTensor();
    return tensor.defined() &&
           ((records && tensor.requires_grad()) || tensor._fw_grad(0).defined());
  });
}

// Calls the Python kernel at the Autograd alias key only if there is something to differentiate.
void autograd_gate(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  const auto args = arguments(op, *stack);
  if (std::any_of(args.begin(), args.end(), is_differentiated)) {
    return op.callBoxedForDispatchKey(DispatchKey::Autograd, *stack);
  }
  at::AutoDispatchBelowAutograd guard;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

void bump_versions(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  const auto args = arguments(op, *stack);
  c10::SmallVector<Tensor, 2> written;
  for (size_t i = 0; i < args.size(); ++i) {
    const c10::Argument& formal = op.schema().arguments()[i];
    if (!formal.alias_info() || args[i].isNone()) continue;
    for (const c10::IValue& element : elements(args[i])) {
      written.push_back(element.toTensor());
      TORCH_CHECK(
          !written.back().is_inference() || c10::InferenceMode::is_enabled(), formal.name(),
          " is an inference tensor, which cannot be updated in place outside InferenceMode");
    }
  }
  {
    at::AutoDispatchBelowADInplaceOrView guard;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }
  for (const Tensor& tensor : written) tensor.unsafeGetTensorImpl()->bump_version();
}

// A public `-> Tensor(a!)` op: calls the inner `-> ()` op and returns the first argument.
struct CallInner : c10::OperatorKernel {
  explicit CallInner(OperatorHandle inner) : inner(std::move(inner)) {}

  void operator()(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
    c10::IValue self = arguments(op, *stack)[0];
    inner.callBoxed(stack);
    stack->push_back(std::move(self));
  }

  OperatorHandle inner;
};

// Lowers some arguments' precision as autocast does F.linear's. `torch.library.register_autocast`
// would fix the dtype, and cast a weight anew at every call.
struct LowerPrecision : c10::OperatorKernel {
  LowerPrecision(c10::DeviceType device, std::vector<int64_t> positions)
      : device(device), positions(std::move(positions)) {}

  void operator()(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard guard(
        at::autocast::get_autocast_dispatch_key_from_device_type(device));
    const at::ScalarType dtype = at::autocast::get_autocast_dtype(device);
    const auto args = stack->end() - op.schema().arguments().size();
    for (const int64_t i : positions) {
      if (args[i].isTensor()) {
        if (c10::isFloat8Type(args[i].toTensor().scalar_type())) continue;  // A quantised weight.
        args[i] = at::autocast::cached_cast(dtype, args[i].toTensor(), device);
      } else if (args[i].isTensorList()) {
        args[i] =
            at::autocast::cached_cast(dtype, at::TensorList(args[i].toTensorVector()), device);
      }
    }
    op.callBoxed(stack);
  }

  c10::DeviceType device;
  std::vector<int64_t> positions;
};

OperatorHandle find(const std::string& qualified_name) {
  const c10::OperatorName name = torch::jit::parseName(qualified_name);
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.name.c_str(),
                                                        name.overload_name.c_str());
}

void add_kernel(const std::string& name, DispatchKey key, torch::CppFunction kernel) {
  static auto* const libraries = new std::list<torch::Library>;  // Registered until exit.
  libraries
      ->emplace_back(torch::Library::IMPL, name.substr(0, name.find(':')), key, __FILE__, __LINE__)
      .impl(name.c_str(), std::move(kernel));
}

void add_autograd_gate(std::string name) {
  for (const DispatchKey key : {DispatchKey::AutogradCPU, DispatchKey::AutogradPrivateUse1}) {
    add_kernel(name, key, torch::CppFunction::makeFromBoxedFunction<autograd_gate>());
  }
}

void add_version_bump(std::string name) {
  add_kernel(name, DispatchKey::ADInplaceOrView,
             torch::CppFunction::makeFromBoxedFunction<bump_versions>());
}

void add_inplace_wrapper(std::string name, std::string inner) {
  add_kernel(name, DispatchKey::CompositeImplicitAutograd,
             torch::CppFunction::makeFromBoxedFunctor(std::make_unique<CallInner>(find(inner))));
}

void add_autocast(std::string name, std::vector<int64_t> positions) {
  for (const c10::DeviceType device : {c10::kCPU, c10::kPrivateUse1, c10::kCUDA}) {
    add_kernel(name, at::autocast::get_autocast_dispatch_key_from_device_type(device),
               torch::CppFunction::makeFromBoxedFunctor(
                   std::make_unique<LowerPrecision>(device, positions)));
  }
}

TORCH_LIBRARY_FRAGMENT(_pypto_ops, m) {
  m.def("add_autograd_gate", add_autograd_gate);
  m.def("add_autocast", add_autocast);
  m.def("add_version_bump", add_version_bump);
  m.def("add_inplace_wrapper", add_inplace_wrapper);
}

}  // namespace pypto_ops::dispatch
