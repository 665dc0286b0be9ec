// The vector unit's arithmetic. Each row is widened, computed and rounded once.
#include <algorithm>
#include <cmath>
#include <functional>

#include "runner/chip.h"
#include "runner/fault.h"

namespace engine {
namespace {

void require_arithmetic(Dtype dtype) {
  if (dtype == Dtype::bf16 || size_of(dtype) == 1 || size_of(dtype) == 8) {
    fault("unsupported instruction: the vector unit has no arithmetic on ", name_of(dtype));
  }
}

template <class Wide, class Function>
void update(Wide* a, const Wide* b, int count, Function function) {
  for (int i = 0; i < count; ++i) a[i] = function(a[i], b[i]);
}

void combine(Binary op, float* a, const float* b, int count) {
  const auto apply = [&](auto function) { update(a, b, count, function); };
  switch (op) {
    case Binary::add:
      return apply(std::plus{});
    case Binary::sub:
      return apply(std::minus{});
    case Binary::mul:
      return apply(std::multiplies{});
    case Binary::div:
      return apply(std::divides{});
    // What a card makes of NaN here is not documented. Keeping it lets poison show.
    case Binary::max:
      return apply([](float x, float y) { return x > y || x != x ? x : y; });
    case Binary::min:
      return apply([](float x, float y) { return x < y || x != x ? x : y; });
    case Binary::fmod:
      return apply([](float x, float y) { return std::fmod(x, y); });
    case Binary::rem:
      return apply([](float x, float y) { return x - std::floor(x / y) * y; });
    case Binary::exp_sub:
      return apply([](float x, float y) { return std::exp(x - y); });
    case Binary::leaky:
      return apply([](float x, float y) { return x > 0 ? x : x * y; });
    default:
      fault("unsupported instruction: a bitwise operation on floats");
  }
}

void combine(Binary op, int64_t* a, const int64_t* b, int count) {
  using Int = int64_t;
  const auto apply = [&](auto function) { update(a, b, count, function); };
  switch (op) {
    case Binary::add:
      return apply(std::plus{});
    case Binary::sub:
      return apply(std::minus{});
    case Binary::mul:
      return apply(std::multiplies<uint64_t>{});
    case Binary::max:
      return apply([](Int x, Int y) { return std::max(x, y); });
    case Binary::min:
      return apply([](Int x, Int y) { return std::min(x, y); });
    case Binary::rem:
      return apply([](Int x, Int y) { return y ? (x % y + y) % y : -1; });
    case Binary::bit_and:
      return apply(std::bit_and{});
    case Binary::bit_or:
      return apply(std::bit_or{});
    case Binary::bit_xor:
      return apply(std::bit_xor{});
    case Binary::shl:
      return apply([](Int x, Int y) { return x << std::clamp<Int>(y, 0, 63); });
    case Binary::shr:
      return apply([](Int x, Int y) { return x >> std::clamp<Int>(y, 0, 63); });
    default:
      fault("unsupported instruction: the vector unit cannot divide integers");
  }
}

// A source is a function that fills a row of the result's width. These make them.

auto elements_of(const Tile& tile, const Tile& like) {
  return [matrix = Matrix(tile, like.valid_rows, like.valid_cols)](int row, auto* values) {
    matrix.read(row, values);
  };
}

auto constant(double value, const Tile& like) {
  // A scalar is an operand of the tile's own dtype.
  with_type(like.dtype, [&]<class T>(T) {
    if constexpr (std::is_integral_v<T>) {
      value = T(static_cast<int64_t>(std::clamp(value, -0x1p62, 0x1p62)));
    } else {
      value = float(T(float(value)));
    }
  });
  return [value, count = like.valid_cols](int, auto* values) { std::fill_n(values, count, value); };
}

// The vector unit reads a row's block again for every 256 bytes that it writes.
void require_blocks_survive(const Matrix& blocks, const Matrix& result) {
  const bool reread = result.cols * result.item_size > 256;
  for (int row = !reread; row < result.rows; ++row) {
    const char* written_end = result.at(row - !reread, result.cols);
    if (blocks.at(row, 0) >= result.data && blocks.at(row, 0) < written_end) {
      fault("overlap on chip: a broadcast writes over an operand that it has yet to read");
    }
  }
}

auto repeated_along_rows(const Tile& tile, const Tile& out) {
  const int period = tile.order == Order::rows ? 32 / size_of(tile.dtype) : 1;
  const Matrix matrix(tile, out.valid_rows, std::min(period, out.valid_cols));
  if (period > 1) require_blocks_survive(matrix, Matrix(out));
  std::vector<float> blocks(matrix.rows * matrix.cols);
  for (int row = 0; row < matrix.rows; ++row) matrix.read(row, &blocks[row * matrix.cols]);
  return [blocks, width = matrix.cols, count = out.valid_cols](int row, auto* values) {
    std::copy_n(&blocks[row * width], width, values);
    for (int col = width; col < count; ++col) values[col] = values[col - width];
  };
}

// Writes each row that `source` fills.
template <class Source>
void generate(const Tile& out, Source source) {
  if (is_empty(out)) return;
  const Matrix result(out);
  with_wide_type(out.dtype, [&]<class Wide>(Wide) {
    std::vector<Wide> values(result.cols);
    for (int row = 0; row < result.rows; ++row) {
      source(row, values.data());
      result.write(row, values.data());
    }
  });
}

template <class Wide>
Wide* spare_row(int count) {
  static std::vector<Wide> values;
  if (std::ssize(values) < count) values.resize(count);
  return values.data();
}

template <class Left, class Right>
void elementwise(Binary op, const Tile& out, Left left, Right right) {
  require_arithmetic(out.dtype);
  generate(out, [&]<class Wide>(int row, Wide* values) {
    Wide* others = spare_row<Wide>(out.valid_cols);
    left(row, values);
    right(row, others);
    combine(op, values, others, out.valid_cols);
  });
}

float evaluate(Unary op, float x) {
  switch (op) {
    case Unary::abs:
      return std::fabs(x);
    case Unary::exp:
      return std::exp(x);
    case Unary::log:
      return std::log(x);
    case Unary::sqrt:
      return std::sqrt(x);
    case Unary::rsqrt:
      return 1 / std::sqrt(x);
    case Unary::reciprocal:
      return 1 / x;
    default:
      fault("unsupported instruction: a bitwise operation on floats");
  }
}

int64_t evaluate(Unary op, int64_t x) {
  if (op == Unary::bit_not) return ~x;
  if (op == Unary::abs) return std::abs(x);
  fault("unsupported instruction: a floating function of integers");
}

// Halves `count` groups of `width` values until one is left, as the vector unit does.
template <class Wide>
void fold(Binary op, Wide* values, int count, int width) {
  for (; count > 1; count -= count / 2) {
    combine(op, values, values + (count - count / 2) * width, count / 2 * width);
  }
}

template <class Wide>
bool holds(Comparison comparison, Wide x, Wide y) {
  switch (comparison) {
    case Comparison::EQ:
      return x == y;
    case Comparison::NE:
      return x != y;
    case Comparison::LT:
      return x < y;
    case Comparison::LE:
      return x <= y;
    case Comparison::GT:
      return x > y;
    default:
      return x >= y;
  }
}

template <class Right>
void compare_rows(Comparison comparison, const Tile& mask, const Tile& a, Right right) {
  if (is_empty(a)) return;
  require_arithmetic(a.dtype);
  if (!is_float(a.dtype) && comparison != Comparison::EQ) {
    fault("unsupported instruction: the vector unit compares integers only for equality");
  }
  const Matrix left(a), bits(mask, a.valid_rows, (a.valid_cols + 7) / 8);
  with_wide_type(a.dtype, [&]<class Wide>(Wide) {
    std::vector<Wide> x(left.cols), y(left.cols);
    for (int row = 0; row < left.rows; ++row) {
      left.read(row, x.data());
      right(row, y.data());
      char* bytes = bits.at(row, 0);
      std::memset(bytes, 0, bits.cols);
      for (int col = 0; col < left.cols; ++col) {
        bytes[col / 8] |= holds(comparison, x[col], y[col]) << col % 8;
      }
    }
  });
}

}  // namespace

void binary(Binary op, const Tile& out, const Tile& a, const Tile& b) {
  elementwise(op, out, elements_of(a, out), elements_of(b, out));
}

void binary(Binary op, const Tile& out, const Tile& a, double b) {
  elementwise(op, out, elements_of(a, out), constant(b, out));
}

void binary(Binary op, const Tile& out, double a, const Tile& b) {
  elementwise(op, out, constant(a, out), elements_of(b, out));
}

void partial_binary(Binary op, const Tile& out, const Tile& a, const Tile& b) {
  require_arithmetic(out.dtype);
  const auto clipped = [&](const Tile& tile) {
    return Matrix(tile, std::min(tile.valid_rows, out.valid_rows),
                  std::min(tile.valid_cols, out.valid_cols));
  };
  const Matrix left = clipped(a), right = clipped(b), result(out);
  generate(out, [&]<class Wide>(int row, Wide* values) {
    const int left_cols = row < left.rows ? left.cols : 0;
    const int right_cols = row < right.rows ? right.cols : 0;
    Wide* others = spare_row<Wide>(out.valid_cols);
    result.read(row, values);
    if (left_cols) left.read(row, values);
    if (right_cols) right.read(row, others);
    const int both = std::min(left_cols, right_cols);
    combine(op, values, others, both);
    std::copy(others + both, others + right_cols, values + both);
  });
}

void row_binary(Binary op, const Tile& out, const Tile& a, const Tile& b) {
  if (is_empty(out)) return;
  const auto is_whole = [&](const Tile& tile) {
    return tile.order == Order::rows && tile.valid_rows == out.valid_rows &&
           tile.valid_cols == out.valid_cols;
  };
  if (is_whole(a)) {
    elementwise(op, out, elements_of(a, out), repeated_along_rows(b, out));
  } else if (is_whole(b)) {
    elementwise(op, out, repeated_along_rows(a, out), elements_of(b, out));
  } else {
    fault("unsupported instruction: neither operand of a broadcast has its result's valid shape, ",
          out.valid_rows, " x ", out.valid_cols);
  }
}

void column_binary(Binary op, const Tile& out, const Tile& a, const Tile& b) {
  const Matrix first_row(b, 1, out.valid_cols);
  elementwise(op, out, elements_of(a, out), [&](int, auto* values) { first_row.read(0, values); });
}

void unary(Unary op, const Tile& out, const Tile& a) {
  require_arithmetic(out.dtype);
  generate(out, [&, source = elements_of(a, out)](int row, auto* values) {
    source(row, values);
    for (int col = 0; col < out.valid_cols; ++col) values[col] = evaluate(op, values[col]);
  });
}

void reduce(Binary op, Axis axis, const Tile& out, const Tile& a) {
  if (is_empty(a)) return;
  require_arithmetic(a.dtype);
  const Matrix source(a);
  with_wide_type(a.dtype, [&]<class Wide>(Wide) {
    Wide* values = spare_row<Wide>(source.rows * source.cols);
    for (int row = 0; row < source.rows; ++row) source.read(row, values + row * source.cols);
    if (axis == Axis::columns) {
      fold(op, values, source.rows, source.cols);
      return Matrix(out, 1, source.cols).write(0, values);
    }
    const Matrix result(out, source.rows, 1);
    for (int row = 0; row < source.rows; ++row, values += source.cols) {
      fold(op, values, source.cols, 1);
      result.write(row, values);
    }
  });
}

void compare(Comparison comparison, const Tile& mask, const Tile& a, const Tile& b) {
  compare_rows(comparison, mask, a, elements_of(b, a));
}

void compare(Comparison comparison, const Tile& mask, const Tile& a, double b) {
  compare_rows(comparison, mask, a, constant(b, a));
}

void fill(const Tile& out, double value) {
  generate(out, constant(value, out));
}

void count_from(const Tile& out, int64_t first, int step) {
  generate(out, [&](int, auto* values) {
    for (int col = 0; col < out.valid_cols; ++col) values[col] = first + col * step;
  });
}

void triangle(const Tile& out, bool upper, int diagonal) {
  generate(out, [&](int row, auto* values) {
    for (int col = 0; col < out.valid_cols; ++col) {
      values[col] = upper ? col >= row + diagonal : col <= row + diagonal;
    }
  });
}

}  // namespace engine
