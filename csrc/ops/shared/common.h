// What every op needs: the choice of instruction set, checks, memory and a thread grain.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include "cpu/shared/rows.h"

namespace pypto_ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

cpu::Isa active_isa();

// The inner loop `name` for this processor: PYPTO_LOOP(sinkhorn)(args).
#if defined(__x86_64__)
#define PYPTO_LOOP(name)                                          \
  (active_isa() == cpu::Isa::avx512 ? cpu::name<cpu::Isa::avx512> \
   : active_isa() == cpu::Isa::avx2 ? cpu::name<cpu::Isa::avx2>   \
                                    : cpu::name<cpu::Isa::baseline>)
#else
#define PYPTO_LOOP(name) cpu::name<cpu::Isa::baseline>
#endif

// Checks that the argument called `name` is fp32, bf16, fp16 or fp64, and tells which.
cpu::DType float_dtype(const Tensor& tensor, const char* name);

void check_dtype(const Tensor& tensor, const char* name, at::ScalarType dtype);
void check_index_dtype(const Tensor& tensor, const char* name);
void check_shape(const Tensor& tensor, const char* name, at::IntArrayRef shape);
void check_like(const Tensor& tensor, const char* name, at::ScalarType dtype,
                at::IntArrayRef shape);
void check_broadcasts_to(const Tensor& tensor, const char* name, at::IntArrayRef shape);

// Refuses an expanded tensor, whose elements share addresses.
void check_writable(const Tensor& tensor, const char* name);

// Refuses two written tensors that start at one address, as when one tensor is passed twice.
void check_apart(const Tensor& tensor, const char* name, const Tensor& other,
                 const char* other_name);

// Checks the `limit` of a SwiGLU. No limit is an infinite one.
double checked_limit(std::optional<double> limit);

// Checks a soft cap. None is 0.
double checked_softcap(std::optional<double> softcap);

// The shape that `tensor` and `shape` broadcast to.
at::DimVector broadcast_with(const Tensor& tensor, const char* name, at::IntArrayRef shape);

// `tensor`'s shape with another last size.
at::DimVector with_last_size(const Tensor& tensor, int64_t size);

// The rows of a contiguous tensor, or of a matrix whose rows are contiguous. None if it is
// undefined.
cpu::Rows rows_of(const Tensor& tensor);

// An uninitialised contiguous CPU tensor, without a trip through the dispatcher.
Tensor empty(at::IntArrayRef shape, at::ScalarType dtype);

// The same with zeros. Large blocks of them that are never written take no memory.
Tensor zeros(at::IntArrayRef shape, at::ScalarType dtype);

// `input`, or a copy of it if writing to `written` could change it.
Tensor copy_if_overlapping(const Tensor& input, const Tensor& written);

// How many items of `cost` element-operations each are worth waking a thread for.
inline int64_t grain(int64_t cost) {
  return std::max<int64_t>(1, 32768 / std::max<int64_t>(1, cost));
}

}  // namespace pypto_ops
