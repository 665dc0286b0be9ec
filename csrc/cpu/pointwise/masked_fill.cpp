#include "cpu/pointwise/masked_fill.h"

#include "cpu/shared/vec.h"

namespace pypto_ops::cpu {
namespace {

constexpr int64_t kBlock = 64;

template <class T>
T element(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

PYPTO_INLINE bool any_in_block(const uint8_t* mask) {
  uint64_t any = 0;
  for (int64_t i = 0; i < kBlock; i += 8) any |= element<uint64_t>(mask + i);
  return any;
}

template <class T>
PYPTO_INLINE void blend(T* out, const T* in, const uint8_t* mask, int64_t size, T value) {
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) {
    const T kept = in[i];
    out[i] = mask[i] ? value : kept;
  }
}

template <class T>
void fill(void* out_bytes, const void* in_bytes, const uint8_t* mask, int64_t size,
          const void* value_bytes) {
  T* out = static_cast<T*>(out_bytes);
  const T* in = static_cast<const T*>(in_bytes);
  const T value = element<T>(value_bytes);
  int64_t i = 0;
  for (; i + kBlock <= size; i += kBlock) {
    // In place, blocks with nothing to fill are not even read. Under a causal mask that is half of
    // them.
    if (out != in || any_in_block(mask + i)) blend(out + i, in + i, mask + i, kBlock, value);
  }
  blend(out + i, in + i, mask + i, size - i, value);
}

// `key` maps stored bits to something that compares as the value does.
template <class T, class Key>
void fill_gt(void* out_bytes, const void* in_bytes, int64_t size, const void* threshold_bytes,
             const void* value_bytes, Key key) {
  T* out = static_cast<T*>(out_bytes);
  const T* in = static_cast<const T*>(in_bytes);
  const T value = element<T>(value_bytes);
  const auto threshold = key(element<T>(threshold_bytes), true);
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) {
    const T kept = in[i];
    out[i] = key(kept, false) > threshold ? value : kept;
  }
}

// Orders 16-bit floats as integers. A NaN element is below all, and a NaN threshold above all.
template <int16_t Infinity>
constexpr auto kHalfKey = [](int16_t bits, bool is_threshold) -> int16_t {
  const int16_t size = bits & 0x7fff;
  const int16_t ordered = bits < 0 ? -size : size;
  return size > Infinity ? (is_threshold ? INT16_MAX : INT16_MIN) : ordered;
};

}  // namespace

template <>
void masked_fill<kIsa>(void* out, const void* in, const uint8_t* mask, int64_t size,
                       const void* value, int64_t element_size) {
  struct Pair {
    uint64_t first, second;
  };
  switch (element_size) {
    case 1:
      return fill<uint8_t>(out, in, mask, size, value);
    case 2:
      return fill<uint16_t>(out, in, mask, size, value);
    case 4:
      return fill<uint32_t>(out, in, mask, size, value);
    case 8:
      return fill<uint64_t>(out, in, mask, size, value);
    default:
      return fill<Pair>(out, in, mask, size, value);
  }
}

template <>
void masked_fill_gt<kIsa>(void* out, const void* in, int64_t size, const void* threshold,
                          const void* value, DType dtype) {
  const auto itself = [](auto x, bool) { return x; };
  switch (dtype) {
    case DType::f32:
      return fill_gt<float>(out, in, size, threshold, value, itself);
    case DType::f64:
      return fill_gt<double>(out, in, size, threshold, value, itself);
    case DType::bf16:
      return fill_gt<int16_t>(out, in, size, threshold, value, kHalfKey<0x7f80>);
    case DType::f16:
      return fill_gt<int16_t>(out, in, size, threshold, value, kHalfKey<0x7c00>);
    case DType::u8:
      return fill_gt<uint8_t>(out, in, size, threshold, value, itself);
    case DType::i8:
      return fill_gt<int8_t>(out, in, size, threshold, value, itself);
    case DType::i16:
      return fill_gt<int16_t>(out, in, size, threshold, value, itself);
    case DType::i32:
      return fill_gt<int32_t>(out, in, size, threshold, value, itself);
    case DType::i64:
      return fill_gt<int64_t>(out, in, size, threshold, value, itself);
  }
}

}  // namespace pypto_ops::cpu
