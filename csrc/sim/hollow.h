// The hollow device, on which a model of any size runs to show which kernels it launches.
//
// Its memory starts as zeros and is taken from the host only where it is written. An ATen op with
// a large operand writes nothing, and gives results of the right layout. Small tensors keep their
// values, so positions, lengths and indices are right.

#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>

namespace pypto_ops::sim::hollow {

inline std::atomic<bool> is_on = false;

inline c10::DataPtr allocate(size_t bytes, c10::Device device) {
  if (bytes < (64 << 10)) {
    void* data = bytes ? std::calloc(bytes, 1) : nullptr;
    return {data, data, &std::free, device};
  }
  struct Mapping {
    void* data;
    size_t bytes;
  };
  // Without a reservation, Linux grants more than it has, and a fork of the process still works.
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK(data != MAP_FAILED, "the host refuses ", bytes, " bytes of address space");
  const auto unmap = [](void* context) {
    const std::unique_ptr<Mapping> mapping(static_cast<Mapping*>(context));
    munmap(mapping->data, mapping->bytes);
  };
  return {data, new Mapping{data, bytes}, unmap, device};
}

// The limit for floats is high enough for the keys by which an MoE sorts its tokens.
inline bool is_large(const at::Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  const bool is_index = dtype == at::kInt || dtype == at::kLong || dtype == at::kBool;
  return tensor.numel() > (is_index ? 1 << 22 : 1 << 17);
}

// The value, with `change` applied to each tensor that it is or lists.
template <class Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? change(value.toTensor()) : value;
  }
  if (!value.isList()) {
    return value;
  }
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) {
    list.set(i, map_tensors(list.get(i), change));
  }
  return list;
}

inline at::Tensor like(const at::Tensor& tensor, c10::Device device) {
  return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(device));
}

// Answers a call without computing it, unless its operands are small or its results' shapes
// depend on values. A random op is never computed, since zeros are no distribution to draw from.
inline bool answer(const c10::OperatorHandle& op, torch::jit::Stack* stack, c10::Device device) {
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  bool is_skipped = op.hasTag(at::Tag::nondeterministic_seeded);
  for (const c10::IValue& argument : arguments) {
    map_tensors(argument, [&](const at::Tensor& tensor) {
      is_skipped |= is_large(tensor);
      return tensor;
    });
  }
  if (!is_skipped || op.hasTag(at::Tag::data_dependent_output)) {
    return false;
  }

  // An op that writes to its arguments returns them, and resizes only those that are empty.
  torch::jit::Stack results(schema.returns().size());
  bool are_known = true;
  for (size_t i = 0; i < results.size(); ++i) {
    const c10::AliasInfo* alias = schema.returns()[i].alias_info();
    for (size_t j = 0; alias && j < arguments.size(); ++j) {
      const c10::AliasInfo* other = schema.arguments()[j].alias_info();
      if (other && *other == *alias) results[i] = arguments[j];
    }
    are_known &= results[i].isTensor() && results[i].toTensor().numel() > 0;
  }
  if (!are_known) {
    torch::jit::Stack metas;
    for (const c10::IValue& argument : arguments) {
      metas.push_back(map_tensors(argument, [](const at::Tensor& tensor) {
        return tensor.is_cpu() && tensor.dim() == 0 ? tensor : like(tensor, at::kMeta);
      }));
    }
    try {
      op.callBoxed(metas);
    } catch (const std::exception&) {
      return false;  // The CPU's kernel finds the shapes, or raises the error that a user knows.
    }
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].isTensor()) {
        results[i].toTensor().resize_(metas[i].toTensor().sizes());
      } else {
        results[i] = map_tensors(metas[i], [&](const at::Tensor& t) { return like(t, device); });
      }
    }
  }
  torch::jit::drop(*stack, arguments.size());
  stack->insert(stack->end(), results.begin(), results.end());
  return true;
}

}  // namespace pypto_ops::sim::hollow
