// The vector unit's arithmetic. Each row is widened, computed and rounded once.
#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>

#include "runner/chip.h"
#include "runner/pipes.h"

namespace engine {
namespace {

// What the vector unit works on in one turn of an instruction.
constexpr int kRepeatBytes = 256;
// A broadcast of a column-major operand keeps its blocks here, which PyPTO does not set aside.
constexpr uint64_t kBroadcastScratch = 184 << 10;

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
    case Binary::div:
      return apply([](Int x, Int y) { return y ? x / y : -1; });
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
      fault("unsupported instruction: a floating function of integers");
  }
}

bool is_whole(const Tile& tile, const Tile& out) {
  return tile.order == Order::rows && tile.valid_rows == out.valid_rows &&
         tile.valid_cols == out.valid_cols;
}

// A source is a function that fills a row of the result's width. These make them.

auto elements_of(const Tile& tile, const Tile& like) {
  if (!is_empty(like)) require_valid_within(tile, like.valid_rows, like.valid_cols);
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
  const bool reread = result.cols * result.item_size > kRepeatBytes;
  for (int row = !reread; row < result.rows; ++row) {
    const char* written_end = result.at(row - !reread, result.cols);
    if (blocks.at(row, 0) >= result.data && blocks.at(row, 0) < written_end) {
      fault("overlap on chip: a broadcast writes over an operand that it has yet to read");
    }
  }
}

auto repeated_along_rows(const Tile& tile, const Tile& out) {
  const int period = tile.order == Order::rows ? 32 / size_of(tile.dtype) : 1;
  require_valid_shape(tile, out.valid_rows, period);
  const Matrix matrix(tile, out.valid_rows, std::min(period, out.valid_cols));
  if (period > 1) require_blocks_survive(matrix, Matrix(out, Use::write));
  std::vector<float> blocks(matrix.rows * matrix.cols);
  for (int row = 0; row < matrix.rows; ++row) matrix.read(row, &blocks[row * matrix.cols]);
  if (period == 1) {
    const uint64_t bytes = std::min((matrix.rows + 7) / 8 * 8, 256) * kBlockBytes;
    std::memset(vector_bytes(chip_origin + kBroadcastScratch, bytes, Use::write), 0xff, bytes);
  }
  return [blocks, width = matrix.cols, count = out.valid_cols](int row, auto* values) {
    std::copy_n(&blocks[row * width], width, values);
    for (int col = width; col < count; ++col) values[col] = values[col - width];
  };
}

// Writes each row that `source` fills.
template <class Source>
void generate(const Tile& out, Source source) {
  if (is_empty(out)) return;
  const Matrix result(out, Use::write);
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
    default:
      fault("unsupported instruction: a bitwise operation on floats");
  }
}

int64_t evaluate(Unary op, int64_t x) {
  if (op == Unary::bit_not) return ~x;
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
  require(mask.valid_rows == a.valid_rows, "has ", a.valid_rows, " valid rows, and its mask ",
          mask.valid_rows);
  if (!is_float(a.dtype) && comparison != Comparison::EQ) {
    fault("unsupported instruction: the vector unit compares integers only for equality");
  }
  const Matrix left(a), bits(mask, a.valid_rows, (a.valid_cols + 7) / 8, Use::write);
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
  std::optional<OnScalarUnit> detour;
  if (op == Binary::shl || op == Binary::shr) detour.emplace();
  elementwise(op, out, elements_of(a, out), elements_of(b, out));
}

void binary(Binary op, const Tile& out, const Tile& a, double b) {
  if (!is_empty(out)) require_valid_shape(a, out.valid_rows, out.valid_cols);
  std::optional<OnScalarUnit> detour;
  if (op == Binary::div && !is_float(out.dtype)) {
    detour.emplace();
  } else if (op == Binary::div && out.address == a.address) {
    op = Binary::mul, b = 1 / float(b);  // As a card divides in place.
  }
  elementwise(op, out, elements_of(a, out), constant(b, out));
}

void binary(Binary op, const Tile& out, double a, const Tile& b) {
  if (!is_empty(out)) require_valid_shape(b, out.valid_rows, out.valid_cols);
  std::optional<OnScalarUnit> detour;
  if (!is_float(out.dtype)) detour.emplace();
  elementwise(op, out, constant(a, out), elements_of(b, out));
}

void partial_binary(Binary op, const Tile& out, const Tile& a, const Tile& b) {
  if (is_empty(out)) return;
  require_valid_shape(out, std::max(a.valid_rows, b.valid_rows),
                      std::max(a.valid_cols, b.valid_cols));
  require(is_whole(a, out) || is_whole(b, out), "needs an operand with its result's valid shape");
  const Matrix left(a), right(b);
  generate(out, [&]<class Wide>(int row, Wide* values) {
    const int left_cols = row < left.rows ? left.cols : 0;
    const int right_cols = row < right.rows ? right.cols : 0;
    Wide* others = spare_row<Wide>(out.valid_cols);
    if (left_cols) left.read(row, values);
    if (right_cols) right.read(row, others);
    const int both = std::min(left_cols, right_cols);
    combine(op, values, others, both);
    std::copy(others + both, others + right_cols, values + both);
  });
}

void row_binary(Binary op, const Tile& out, const Tile& a, const Tile& b) {
  if (is_empty(out)) return;
  require(is_whole(a, out) || is_whole(b, out), "needs an operand with its result's valid shape, ",
          out.valid_rows, " x ", out.valid_cols);
  if (is_whole(a, out)) {
    elementwise(op, out, elements_of(a, out), repeated_along_rows(b, out));
  } else {
    elementwise(op, out, repeated_along_rows(a, out), elements_of(b, out));
  }
}

void column_binary(Binary op, const Tile& out, const Tile& a, const Tile& b) {
  if (is_empty(out)) return;
  const bool repeats_b = is_whole(a, out);
  const Matrix first(repeats_b ? b : a, 1, out.valid_cols);
  const auto repeated = [&](int, auto* values) { first.read(0, values); };
  if (repeats_b) {
    elementwise(op, out, elements_of(a, out), repeated);
  } else {
    elementwise(op, out, repeated, elements_of(b, out));
  }
}

void unary(Unary op, const Tile& out, const Tile& a) {
  generate(out, [&, source = elements_of(a, out)](int row, auto* values) {
    source(row, values);
    for (int col = 0; col < out.valid_cols; ++col) values[col] = evaluate(op, values[col]);
  });
}

void reduce(Binary op, Axis axis, const Tile& out, const Tile& a, const Tile* scratch) {
  if (is_empty(a)) return;
  const int repeat = kRepeatBytes / size_of(a.dtype);
  if (axis == Axis::columns) {
    require_valid_shape(out, out.valid_rows, a.valid_cols);
    if (scratch) Matrix{*scratch, a.valid_rows / 2, a.valid_cols, Use::write};
  } else {
    require_valid_shape(out, a.valid_rows, out.valid_cols);
    // A longer row is first halved into the working space.
    const int halved = std::max(a.valid_cols / repeat / 2, 1) * repeat;
    if (a.valid_cols > repeat) Matrix{*scratch, a.valid_rows, halved, Use::write};
  }
  const Matrix source(a);
  with_wide_type(a.dtype, [&]<class Wide>(Wide) {
    Wide* values = spare_row<Wide>(source.rows * source.cols);
    for (int row = 0; row < source.rows; ++row) source.read(row, values + row * source.cols);
    if (axis == Axis::columns) {
      fold(op, values, source.rows, source.cols);
      return Matrix(out, 1, source.cols, Use::write).write(0, values);
    }
    const Matrix result(out, source.rows, 1, Use::write);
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
