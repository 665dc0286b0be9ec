// Casts, with their rounding and saturation.
#include <algorithm>
#include <cmath>
#include <limits>

#include "runner/chip.h"
#include "runner/fault.h"

namespace engine {
namespace {

bool is_among(Dtype dtype, std::initializer_list<Dtype> dtypes) {
  return std::ranges::count(dtypes, dtype);
}

bool can_convert(Dtype from, Dtype to) {
  using enum Dtype;
  switch (from) {
    case f32:
      return is_among(to, {f16, bf16, i16, i32, i64});
    case f16:
      return is_among(to, {f32, i8, u8, i16, i32});
    case bf16:
      return is_among(to, {f32, i32});
    case i8:
    case u8:
      return to == f16;
    case i16:
      return is_among(to, {f32, f16});
    case i32:
      return is_among(to, {f32, f16, i16, i64});
    case i64:
      return is_among(to, {f32, i32});
    default:
      return false;
  }
}

// The other casts to integers saturate whatever they are asked.
bool can_wrap(Dtype from, Dtype to) {
  return size_of(to) <= 2 || from == Dtype::i64;
}

float round_to_whole(float x, Rounding rounding) {
  switch (rounding) {
    case Rounding::CAST_RINT:
      return std::nearbyint(x);
    case Rounding::CAST_ROUND:
      return std::round(x);
    case Rounding::CAST_FLOOR:
      return std::floor(x);
    case Rounding::CAST_CEIL:
      return std::ceil(x);
    default:
      return std::trunc(x);
  }
}

// `x` as the floating type `T`, by a rounding other than to the nearest even.
template <class T>
float round_to_float(double x, Rounding rounding) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
  const float nearest = T(float(x));
  if (nearest == x || x != x) return nearest;
  const Bits inner = same_bits<Bits>(T(nearest)) - (std::fabs(nearest) > std::fabs(x));
  const float towards_zero = same_bits<T>(inner), away = same_bits<T>(Bits(inner + 1));
  switch (rounding) {
    case Rounding::CAST_ROUND:
      return x - towards_zero == away - x ? away : nearest;
    case Rounding::CAST_FLOOR:
      return std::min(towards_zero, away);
    case Rounding::CAST_CEIL:
      return std::max(towards_zero, away);
    case Rounding::CAST_ODD:
      return inner % 2 ? towards_zero : away;
    default:
      return towards_zero;
  }
}

template <class From>
void convert_row(const From* from, float* to, int count, Dtype dtype, Rounding rounding, bool) {
  if (rounding == Rounding::CAST_NONE || rounding == Rounding::CAST_RINT) {
    std::copy_n(from, count, to);
    return;
  }
  const auto round = dtype == Dtype::f32   ? round_to_float<float>
                     : dtype == Dtype::f16 ? round_to_float<half>
                                           : round_to_float<bfloat16_t>;
  for (int i = 0; i < count; ++i) to[i] = round(from[i], rounding);
}

template <class From>
void convert_row(const From* from, int64_t* to, int count, Dtype dtype, Rounding rounding,
                 bool saturate) {
  using Limits = std::numeric_limits<int64_t>;
  const int64_t high = dtype == Dtype::u8 ? 255 : Limits::max() >> (64 - 8 * size_of(dtype));
  const int64_t low = dtype == Dtype::u8 ? 0 : -high - 1;
  for (int i = 0; i < count; ++i) {
    if constexpr (std::is_integral_v<From>) {
      to[i] = from[i];
    } else {
      const float x = round_to_whole(from[i], rounding);
      to[i] = x != x ? 0 : x >= 0x1p63f ? Limits::max() : int64_t(std::max(x, -0x1p63f));
    }
    if (saturate) to[i] = std::clamp(to[i], low, high);
  }
}

void round_in_fp32(const Tile& out, const Tile& a, Rounding rounding) {
  const Matrix result(out, Use::write), source(a, out.valid_rows, out.valid_cols);
  std::vector<float> values(result.cols);
  for (int row = 0; row < result.rows; ++row) {
    source.read(row, values.data());
    for (float& value : values) value = round_to_whole(value, rounding);
    result.write(row, values.data());
  }
}

}  // namespace

void convert(const Tile& out, const Tile& a, Rounding rounding, bool saturate) {
  if (is_empty(out)) return;
  if (a.dtype == out.dtype) {
    const bool rounds = a.dtype == Dtype::f32 && rounding != Rounding::CAST_NONE;
    return rounds ? round_in_fp32(out, a, rounding) : copy(out, a);
  }
  if (!can_convert(a.dtype, out.dtype)) {
    fault("unsupported instruction: the vector unit cannot cast ", name_of(a.dtype), " to ",
          name_of(out.dtype));
  }
  saturate |= !can_wrap(a.dtype, out.dtype);
  const Matrix result(out, Use::write), source(a, out.valid_rows, out.valid_cols);
  with_wide_type(a.dtype, [&]<class From>(From) {
    with_wide_type(out.dtype, [&]<class To>(To) {
      std::vector<From> from(result.cols);
      std::vector<To> to(result.cols);
      for (int row = 0; row < result.rows; ++row) {
        source.read(row, from.data());
        convert_row(from.data(), to.data(), result.cols, out.dtype, rounding, saturate);
        result.write(row, to.data());
      }
    });
  });
}

}  // namespace engine
