// Matrix products, in fp32 or int32.
#include "runner/cube.h"

#include <algorithm>

#include "runner/pipes.h"

namespace engine {
namespace {

// The cube sums this many products before it adds them to the accumulator.
constexpr int kDepthStep = 16;
constexpr int kLongestSide = 4095;

template <class Wide, class Sum>
std::vector<Sum> widened(const Matrix& matrix) {
  std::vector<Wide> row(matrix.cols);
  std::vector<Sum> values(matrix.rows * matrix.cols);
  for (int i = 0; i < matrix.rows; ++i) {
    matrix.read(i, row.data());
    std::ranges::copy(row, values.begin() + i * matrix.cols);
  }
  return values;
}

template <class Wide, class Sum>
void multiply(const Tile& out, const Tile& a, const Tile& b, const Tile* start) {
  // The row count arrives rounded up to 16.
  const int rows = std::min({a.valid_rows, a.rows, out.rows});
  const int depth = a.valid_cols, cols = b.valid_cols;
  const bool has_bias = start && start->buffer == Buffer::Bias;
  const Matrix result(out, rows, cols, Use::write), first(a, rows, depth), second(b, depth, cols);
  const Matrix initial(start ? *start : out, has_bias ? 1 : rows, cols);
  if (!device_memory->has_values) {
    for (int row = 0; row < rows; ++row) std::memset(result.at(row, 0), 0, cols * result.item_size);
    return;
  }
  const auto left = widened<Wide, Sum>(first), right = widened<Wide, Sum>(second);
  std::vector<Wide> totals(cols);
  std::vector<Sum> step(cols);
  for (int row = 0; row < rows; ++row) {
    if (start) {
      initial.read(has_bias ? 0 : row, totals.data());
    } else {
      std::ranges::fill(totals, 0);
    }
    const Sum* factors = &left[row * depth];
    // Most rows of a decoding step are unwritten padding, and need no arithmetic.
    if (factors[0] != factors[0]) std::ranges::fill(totals, factors[0]);
    for (int from = 0; from < depth && factors[0] == factors[0]; from += kDepthStep) {
      std::ranges::fill(step, 0);
      for (int k = from; k < std::min(from + kDepthStep, depth); ++k) {
        const Sum factor = factors[k], *terms = &right[k * cols];
        for (int col = 0; col < cols; ++col) step[col] += factor * terms[col];
      }
      for (int col = 0; col < cols; ++col) totals[col] += step[col];
    }
    result.write(row, totals.data());
  }
}

// The device reads the sign, the exponent and ten more bits of a scale.
float scale_from(uint64_t bits) {
  return same_bits<float>(uint32_t(bits & 0xffffe000));
}

void move_product(const Matrix& to, int to_row, int to_col, const Matrix& product, int row, int col,
                  const Epilogue& epilogue) {
  const int count = product.cols - col;
  std::vector<char> line(count * to.item_size);
  for (; row < product.rows; ++row, ++to_row) {
    finish_row(product, row, col, count, epilogue, to.tile.dtype, line.data());
    for (int i = 0; i < count; ++i) {
      std::memcpy(to.at(to_row, to_col + i), &line[i * to.item_size], to.item_size);
    }
  }
}

}  // namespace

void matmul(const Tile& out, const Tile& a, const Tile& b, const Tile* start) {
  if (is_empty(a) || b.valid_cols == 0) return;
  require(std::max({a.valid_rows, a.valid_cols, b.valid_cols}) <= kLongestSide,
          "takes at most 4095 rows, columns or terms");
  (is_float(a.dtype) ? multiply<float, float> : multiply<int64_t, int32_t>)(out, a, b, start);
}

void finish_row(const Matrix& product, int row, int col, int count, const Epilogue& epilogue,
                Dtype dtype, char* to) {
  const auto scale = [&](int i) {
    if (!epilogue.scales) return epilogue.scale ? scale_from(epilogue.scale) : 1.0f;
    return scale_from(*reinterpret_cast<uint64_t*>(Matrix(*epilogue.scales, 1, i + 1).at(0, i)));
  };
  const auto finish = [&](const auto* sums) {
    with_type(dtype, [&]<class T>(T) {
      for (int i = 0; i < count; ++i) {
        const auto sum = epilogue.relu && sums[i] < 0 ? 0 : sums[i];
        const T value = std::is_integral_v<T> ? T(sum) : T(sum * scale(i));
        std::memcpy(to + i * sizeof(T), &value, sizeof(T));
      }
    });
  };
  const char* sums = product.at(row, col);
  is_float(product.tile.dtype) ? finish(reinterpret_cast<const float*>(sums))
                               : finish(reinterpret_cast<const int32_t*>(sums));
}

void insert_product(const Tile& out, const Tile& product, int row, int col,
                    const Epilogue& epilogue) {
  require_inside(product, out, row, col);
  const Matrix source(product);
  move_product(Matrix(out, row + source.rows, col + source.cols, Use::write), row, col, source, 0,
               0, epilogue);
}

void extract_product(const Tile& out, const Tile& product, int row, int col,
                     const Epilogue& epilogue) {
  require_inside(out, product, row, col);
  const Matrix result(out, Use::write), source(product, row + result.rows, col + result.cols);
  move_product(result, 0, 0, source, row, col, epilogue);
}

}  // namespace engine
