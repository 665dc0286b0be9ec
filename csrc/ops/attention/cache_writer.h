#pragma once

#include <cstring>

#include "cpu/attention/attention.h"
#include "cpu/products/products.h"
#include "ops/shared/common.h"

namespace pypto_ops {

// Writes tokens' heads into a cache of four axes, whatever its strides.
class CacheWriter {
 public:
  CacheWriter() = default;
  // `places` has the offset of each token's first head, in elements. A negative one is skipped.
  CacheWriter(const Tensor& cache, int head_axis, std::vector<int64_t> places)
      : data_(static_cast<char*>(cache.mutable_data_ptr())),
        element_(cache.element_size()),
        head_step_(cache.stride(head_axis)),
        step_(cache.stride(3)),
        size_(cache.size(3)),
        places_(std::move(places)) {}

  void write(cpu::Heads from, cpu::Range heads) const {
    const int64_t run = step_ == 1 ? size_ : 1;
    for (size_t token = 0; token < places_.size(); ++token) {
      for (int64_t head = heads.begin; head < heads.end && places_[token] >= 0; ++head) {
        char* const target = data_ + (places_[token] + head * head_step_) * element_;
        const char* const source = static_cast<const char*>(from.data) +
                                   (token * from.token_step + head * from.head_step) * element_;
        for (int64_t i = 0; i < size_; i += run) {
          std::memcpy(target + i * step_ * element_, source + i * element_, run * element_);
        }
      }
    }
  }

 private:
  char* data_ = nullptr;
  int64_t element_ = 0, head_step_ = 0, step_ = 0, size_ = 0;
  std::vector<int64_t> places_;
};

}  // namespace pypto_ops
