// int8 weights against x rounded to int8, with exact sums. Compiled with and without the extension
// for int8 dot products. Without it, both are widened to 16 bits: the instructions that multiply
// bytes would saturate.
#include "cpu/products/few_rows.h"
#include "cpu/products/many_rows.h"
#include "cpu/products/routines.h"

namespace pypto_ops::cpu {
namespace {

#if defined(PYPTO_INT8_DOTS)
constexpr bool kDots = true;
#else
constexpr bool kDots = false;
#endif

// A row's quantisation scale, which is the step between its integers. It is NaN if the row has a
// NaN, or an infinity and no `given` step.
float step_of(const float* row, int64_t size, Rows given) {
  I32 peaks{};  // As integers, sizes keep their order, and NaN comes after infinity.
  for (int64_t i = 0; i < size; i += kLanes<float>) {
    peaks = max(peaks, I32(load(row + i)) & 0x7fffffff);
  }
  const int32_t most = given.data ? 0x7f800000 : 0x7f7fffff;
  if (reduce_sum(__builtin_convertvector(peaks > most, F32)) != 0) return NAN;
  const float step = given.data ? number_at<float>(given, 0, 0) : reduce_max(F32(peaks)) / 127.5f;
  return std::max(step, std::numeric_limits<float>::min());
}

class IntegerOperands {
  using Element = std::conditional_t<kDots, int8_t, int16_t>;
  static constexpr int64_t L = kLanes<float>;

 public:
  using Word = std::conditional_t<kDots, I8x4, I16x2>;

  IntegerOperands(const Product& product, Range rows)
      : product(product),
        first_row(rows.begin),
        padded(round_up(product.depth, kPerRegister<Word>)),
        wide(1, padded),
        roundings(1, rows.size()) {}

  View<const Word> stored_words() const { return {}; }

  void read_x(Word* to, int64_t row) const {
    const float* const x = wide[0];
    read_floats(wide[0], row_of(product.x, row), product.x.dtype, product.depth);
    const float step = step_of(x, product.depth, product.x_scale);
    I32 totals{};
    for (int64_t i = 0, end = padded; i < end; i += L) {
      // A reciprocal would round ties differently, and a negative peak is always one.
      constexpr float kRounder = 0x1.8p23f;
      // The order of min's and max's arguments drops NaN.
      const F32 clamped = max(min(load(x + i) / step, splat<float>(127)), splat<float>(-128));
      const I32 integers = I32(U32(clamped + kRounder) - 0x4b400000);
      totals += integers;
      typedef Element Narrow __attribute__((vector_size(L * sizeof(Element))));
      const Narrow narrow = __builtin_convertvector(integers, Narrow);
      std::memcpy(reinterpret_cast<Element*>(to) + i, &narrow, sizeof narrow);
    }
    int32_t total = 0;
    for (int lane = 0; lane < L; ++lane) total += totals[lane];
    roundings[0][row - first_row] = {step, kDots ? uint32_t(total) * kInt8Offset : 0};
  }

  void read_weight(Word* to, int64_t feature, Range depth) const {
    pack_row(to, typed<const int8_t>(product.weight.rows)[feature] + depth.begin, depth.size());
  }

  void finish(View<int32_t> sums, Range rows, Range features) const {
    const Rows& from = product.weight.scales;
    float scales[std::max(kBlockFeatures, kRun)] = {};
    if (from.stride == bytes_of({.rows = from}, 1)) {
      read_floats(scales, row_of(from, features.begin), from.dtype, features.size());
      prefetch(row_of(from, features.end), features.size() * from.stride);
    } else {
      for (int64_t i = 0; i < features.size(); ++i) {
        scales[i] = number_at<float>(from, features.begin + i, 0);
      }
    }
    const View<float> scaled{reinterpret_cast<float*>(sums.data), sums.pitch};
    for (int64_t row = 0; row < rows.size(); ++row) {
      const auto [step, excess] = roundings[0][rows.begin + row - first_row];
      for (int64_t i = 0; i < features.size(); i += L) {
        const I32 sum = I32(U32(load(sums[row] + i)) - excess);
        store(scaled[row] + i, __builtin_convertvector(sum, F32) * step * load(scales + i));
      }
    }
    finish_product<kIsa>(product, untyped(scaled), rows, features);
  }

 private:
  struct Rounding {
    float step;
    uint32_t excess;  // What the weights' offset adds to each of the row's sums.
  };

  const Product& product;
  const int64_t first_row, padded;
  const Zeros<float> wide;
  const Scratch<Rounding> roundings;
};

}  // namespace

template <>
void product_of_integers<kIsa, kDots>(const Product& product, Range rows, Range features) {
  using W = IntegerOperands::Word;
  const IntegerOperands operands(product, rows);
  if (!has_few_rows<W>(product))
    return ManyRows(product, operands, rows.size()).run(rows, features);
  few_rows(product, rows, features, PlainSource<W, int8_t>{product.weight.rows}, operands);
}

}  // namespace pypto_ops::cpu
