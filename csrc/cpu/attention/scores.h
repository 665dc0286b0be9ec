// What attention and top_keys both need, to score rows of queries against a block of keys.
#pragma once

#include "cpu/attention/attention.h"
#include "cpu/products/packing.h"
#include "cpu/products/tiles.h"
#include "cpu/shared/extensions.h"

namespace pypto_ops::cpu {
namespace {

// Rows whose scores exist at one time. They stay in the first-level cache.
constexpr int64_t kScoredRows = 24;

// Calls body(T{}, W{}) with the storage type, and the words that its products are made of.
template <class Body>
void with_words(DType dtype, [[maybe_unused]] bool packs, Body&& body) {
  if constexpr (kIsa == Isa::avx512) {
    if (dtype == DType::bf16 && packs && uses(Extension::bf16_dots)) return body(BF16{}, BF16x2{});
  }
  with_float(dtype, [&]<class T>(T) { body(T{}, Acc<T>{}); });
}

}  // namespace
}  // namespace pypto_ops::cpu
