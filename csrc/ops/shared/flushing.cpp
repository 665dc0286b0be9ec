#include "ops/shared/flushing.h"

#include <ATen/Dispatch.h>
#include <ATen/ops/aminmax.h>

#include <cmath>

namespace pypto_ops {
namespace flushing {

// A flush loses less than 2^-126. Results of this size are rounded by 2^-114 in fp32, which leaves
// room for thousands of such losses in one sum.
constexpr double kLeastScale = 0x1p-90;
// Once an element this large is found, the factor is not searched for a larger one.
constexpr double kOrdinary = 0x1p-8;
constexpr int kSamples = 32;

thread_local bool allowed = false;

// Capped at 1. A large factor cannot make up for a tiny one: it magnifies what a flush takes from
// it.
double size_of(double value, bool is_gate) {
  const double size = std::min(std::abs(value), 1.0);
  return is_gate && value < 0 ? size * std::exp(value) : size;
}

// The element that lies `place` / 2^64 of the way through the tensor.
double element_at(const Tensor& tensor, uint64_t place) {
  int64_t offset = 0;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    const auto scaled = static_cast<unsigned __int128>(place) * tensor.sizes()[axis];
    offset += int64_t(scaled >> 64) * tensor.strides()[axis];
    place = uint64_t(scaled);
  }
  return AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kBFloat16, at::kHalf, tensor.scalar_type(), "size",
      [&] { return double(static_cast<const scalar_t*>(tensor.const_data_ptr())[offset]); });
}

// A lower bound on the size of the factor's largest element. It seldom reads more than two.
double sampled_size(const Factor& factor) {
  const Tensor* const tensor = factor.tensor;
  if (!tensor || !tensor->defined() || !tensor->is_floating_point() || tensor->numel() == 0) {
    return size_of(factor.number, false);
  }
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;  // Its multiples spread evenly.
  const cpu::SubnormalsAsZero zero;
  double size = 0;
  for (int sample = 0; sample < kSamples && size < kOrdinary; ++sample) {
    size = std::max(size, size_of(element_at(*tensor, sample * kGoldenRatio), factor.is_gate));
  }
  return size;
}

// Finds the few large elements that samples miss, as in the gradient of a sharp softmax.
double searched_size(const Factor& factor) {
  const double sampled = sampled_size(factor);
  if (!factor.tensor || sampled >= kOrdinary) return sampled;
  const auto [least, most] = at::aminmax(factor.tensor->detach());
  return std::max({sampled, size_of(element_at(least, 0), factor.is_gate),
                   size_of(element_at(most, 0), factor.is_gate)});
}

bool is_harmless(std::initializer_list<Factor> factors) {
  const auto suffice = [&](auto size) {
    double scale = 1;
    for (const Factor& factor : factors) scale *= size(factor);
    return scale >= kLeastScale;
  };
  // The numbers alone may rule it out, as an `eps` of 0 does, and then no tensor is read.
  return suffice([](const Factor& factor) { return size_of(factor.number, false); }) &&
         (suffice(sampled_size) || suffice(searched_size));
}

}  // namespace flushing

MayFlush::MayFlush(std::initializer_list<Factor> factors)
    : before_(std::exchange(flushing::allowed, flushing::is_harmless(factors))) {}

MayFlush::~MayFlush() {
  flushing::allowed = before_;
}

bool MayFlush::would_allow(std::initializer_list<Factor> factors) {
  return flushing::is_harmless(factors);
}

bool MayFlush::is_allowed() {
  return flushing::allowed;
}

}  // namespace pypto_ops
