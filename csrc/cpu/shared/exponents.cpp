#include "cpu/shared/exponents.h"

#include "cpu/shared/vec.h"

namespace pypto_ops::cpu {
namespace {

template <class Bits, int MantissaBits>
Exponents scan(Row row, int64_t size) {
  constexpr Bits kAll = std::numeric_limits<Bits>::max(), kMagnitude = kAll >> 1;
  constexpr int kBias = kMagnitude >> (MantissaBits + 1);
  const Bits* const all = reinterpret_cast<const Bits*>(row.data);
  Bits least = kAll, most = 0;
  const auto take = [&](Bits bits) __attribute__((always_inline)) {
    const Bits magnitude = bits & kMagnitude;
    least = min<Bits>(least, magnitude - 1);  // Zero wraps round to the largest value.
    most = max(most, magnitude);
  };
  if (const int64_t step = row.stride / int64_t{sizeof(Bits)}; step == 1) {
    for (int64_t i = 0; i < size; ++i) take(all[i]);
  } else {
    for (int64_t i = 0; i < size; ++i) take(all[i * step]);
  }
  return {int(least >> MantissaBits) - kBias, int(most >> MantissaBits) - kBias};
}

}  // namespace

template <>
Exponents exponents_of<kIsa>(Row row, int64_t size) {
  if (row.dtype == DType::bf16) return scan<uint16_t, 7>(row, size);
  return row.dtype == DType::f32 ? scan<uint32_t, 23>(row, size) : scan<uint64_t, 52>(row, size);
}

}  // namespace pypto_ops::cpu
