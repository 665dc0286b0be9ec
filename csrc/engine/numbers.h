// The two 16-bit floats, under the names that device code uses.
#pragma once

#include <cstdint>

namespace engine {

template <class To, class From>
To same_bits(From value) {
  return __builtin_bit_cast(To, value);
}

}  // namespace engine

struct bfloat16_t {
  uint16_t bits;

  bfloat16_t() = default;
  bfloat16_t(float value) {
    const auto wide = engine::same_bits<uint32_t>(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return engine::same_bits<float>(uint32_t{bits} << 16); }
};

struct half {
  uint16_t bits;

  half() = default;
  half(float value) {
    const auto wide = engine::same_bits<uint32_t>(value);
    const uint32_t size = wide & 0x7fffffff;
    if (size > 0x7f800000) {
      bits = 0x7fff;
    } else if (size >= 0x47800000) {
      bits = 0x7c00;
    } else if (size < 0x38800000) {  // Subnormal: adding a half rounds to a multiple of 2^-24.
      bits = engine::same_bits<uint32_t>(engine::same_bits<float>(size) + 0.5f) - 0x3f000000;
    } else {
      bits = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    }
    bits |= wide >> 16 & 0x8000;
  }
  operator float() const {
    const uint32_t size = bits & 0x7fff;
    const float value = size >= 0x7c00 ? engine::same_bits<float>(size << 13 | 0x7f800000)
                        : size < 0x400 ? size * 0x1p-24f
                                       : engine::same_bits<float>((size << 13) + 0x38000000);
    return bits & 0x8000 ? -value : value;
  }
};
