// A "cell" holds one entry of the matrix. For small matrices it is a register, with a matrix in
// each lane, so that no sum crosses lanes. For large ones it is a scalar, and the compiler
// vectorises along rows. N is the matrix size where it is known at compile time, and otherwise 0.
#include "cpu/hyper_connections/sinkhorn.h"

#include <memory>

#include "cpu/shared/transpose.h"

namespace pypto_ops::cpu {
namespace {

template <class Cell>
PYPTO_INLINE Cell reciprocal(Cell x) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<Cell, F32>) {  // One Newton step is thrice as fast as a division.
    const F32 guess = _mm512_maskz_rcp14_ps(0xffff, x);
    return guess + guess * (1 - x * guess);
  }
#endif
  return 1 / x;
}

// Steps alternate: step 0 and every even one normalise the columns, odd ones the rows.
template <class Cell, int N>
struct Rounds {
  Cell eps;
  int64_t runtime_n;

  PYPTO_INLINE int64_t size() const { return N ? N : runtime_n; }

  // sums[k] = start + the sum of term(index) over row k, or over column k.
  template <bool Rows, class Term>
  PYPTO_INLINE void sum(Cell* __restrict sums, Cell start, Term term) const {
    const int64_t n = size();
    if constexpr (Rows && !Register<Cell>) {
      for (int64_t i = 0; i < n; ++i) {
        Cell total = 0;
#pragma omp simd reduction(+ : total)
        for (int64_t j = 0; j < n; ++j) total += term(i * n + j);
        sums[i] = total + start;
      }
    } else {
      for (int64_t k = 0; k < n; ++k) sums[k] = Cell{};
      each<Rows>([&](int64_t index, int64_t k) { sums[k] += term(index); });
      for (int64_t k = 0; k < n; ++k) sums[k] += start;
    }
  }

  // Calls body(index, k) on every entry, where k is its row, or its column.
  template <bool Rows, class Body>
  PYPTO_INLINE void each(Body body) const {
    const int64_t n = size();
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t j = 0; j < n; ++j) body(i * n + j, Rows ? i : j);
    }
  }

  PYPTO_INLINE void softmax(Cell* __restrict c, Cell* __restrict line) const {
    const int64_t n = size();
    if constexpr (Register<Cell>) {
      for (int64_t i = 0; i < n; ++i) line[i] = c[i * n];
      each<true>([&](int64_t index, int64_t i) { line[i] = max(line[i], c[index]); });
      each<true>([&](int64_t index, int64_t i) { c[index] = exp(c[index] - line[i]); });
    } else {
      for (Cell* row = c; row < c + n * n; row += n) {
        Cell largest = row[0];
#pragma omp simd reduction(max : largest)
        for (int64_t j = 0; j < n; ++j) largest = max(largest, row[j]);
        for (int64_t j = 0; j < n; ++j) row[j] -= largest;
      }
      for_each_vec<Cell>(
          n * n, [&](int64_t i, int64_t count) { store(c + i, exp(load(c + i, count)), count); });
    }
    sum<true>(line, Cell{}, [&](int64_t index) { return c[index]; });
    each<true>([&](int64_t index, int64_t i) { c[index] /= line[i]; });
  }

  // Step 0 divides: with a tiny eps a column's sum can be too small to have a reciprocal.
  PYPTO_INLINE void first_step(const Cell* p, Cell* c, Cell* __restrict sums) const {
    sum<false>(sums, eps, [&](int64_t index) { return p[index] + eps; });
    each<false>([&](int64_t index, int64_t j) { c[index] = (p[index] + eps) / sums[j]; });
  }

  template <bool Rows>
  PYPTO_INLINE void step(const Cell* from, Cell* to, Cell* __restrict scales) const {
    sum<Rows>(scales, eps, [&](int64_t index) { return from[index]; });
    for (int64_t k = 0; k < size(); ++k) scales[k] = reciprocal(scales[k]);
    each<Rows>([&](int64_t index, int64_t k) { to[index] = from[index] * scales[k]; });
  }

  PYPTO_INLINE void rounds(Cell* __restrict c, Cell* __restrict line, int64_t count) const {
    for (int64_t round = 0; round < count; ++round) {
      step<true>(c, c, line);
      step<false>(c, c, line);
    }
  }

  // The backward of c = b / sum(b), without its final division by that sum.
  template <bool Rows>
  PYPTO_INLINE void centre(Cell* __restrict g, const Cell* c, Cell* __restrict line) const {
    sum<Rows>(line, Cell{}, [&](int64_t index) { return g[index] * c[index]; });
    each<Rows>([&](int64_t index, int64_t k) { g[index] -= line[k]; });
  }

  template <bool Rows>
  PYPTO_INLINE void step_back(Cell* __restrict g, const Cell* c, const Cell* scales,
                              Cell* __restrict line) const {
    centre<Rows>(g, c, line);
    each<Rows>([&](int64_t index, int64_t k) { g[index] *= scales[k]; });
  }
};

// Where the next element of a group lies among its cells.
struct Cursor {
  int64_t area, cell = 0, lane = 0;

  PYPTO_INLINE void advance() {
    if (++cell == area) cell = 0, ++lane;
  }
};

// Moves groups of matrices between the tensors and cells.
template <class Cell, int N>
struct Groups {
  static constexpr int64_t kSize = Register<Cell> ? kLanes<float> : 1;
  const SinkhornArgs& args;
  int64_t area = args.n * args.n;

  // Calls body(data, offset, count) on each register's worth of the group that starts at `first`.
  template <class Body>
  PYPTO_INLINE void walk(int64_t first, Body body) const {
    const int64_t size = std::min(kSize, args.count - first) * area;
    with_float(args.dtype, [&]<class T>(T type) {
      if constexpr (std::is_same_v<Cell, double> == std::is_same_v<T, double>) {
        for_each_vec<T>(size, [&](int64_t i, int64_t count) { body(type, i, count); });
      }
    });
  }

  void read(const void* from, int64_t first, Cell* cells) const {
    if (args.count - first < kSize) std::fill_n(cells, area, Cell{});
    Cursor cursor{area};
    walk(first, [&]<class T>(T, int64_t i, int64_t count) {
      const Vec<T> v = load(static_cast<const T*>(from) + first * area + i, count);
      if constexpr (N) {
        cells[i / kSize] = v;
      } else if constexpr (Register<Cell>) {
        for (int64_t k = 0; k < count; ++k, cursor.advance())
          cells[cursor.cell][cursor.lane] = v[k];
      } else {
        store(cells + i, v, count);
      }
    });
    if constexpr (N) transpose<N * N, true>(cells);
  }

  void write(int64_t first, Cell* cells) const {
    if constexpr (N) transpose<N * N, false>(cells);
    Cursor cursor{area};
    walk(first, [&]<class T>(T, int64_t i, int64_t count) {
      Vec<T> v{};
      if constexpr (N) {
        v = cells[i / kSize];
      } else if constexpr (Register<Cell>) {
        for (int64_t k = 0; k < count; ++k, cursor.advance())
          v[k] = cells[cursor.cell][cursor.lane];
      } else {
        v = load(cells + i, count);
      }
      store(static_cast<T*>(args.out) + first * area + i, v, count);
    });
  }
};

template <class Cell, int N>
Rounds<Cell, N> rounds_of(const SinkhornArgs& args) {
  if constexpr (Register<Cell>) {
    return {splat<float>(args.eps), args.n};
  } else {
    return {Cell(args.eps), args.n};
  }
}

template <class Cell, int N>
void forward(const SinkhornArgs& args) {
  const auto math = rounds_of<Cell, N>(args);
  const Groups<Cell, N> groups{args};
  const auto memory = std::make_unique_for_overwrite<Cell[]>(groups.area + args.n);
  Cell *const c = memory.get(), *const line = c + groups.area;
  for (int64_t first = 0; first < args.count; first += groups.kSize) {
    groups.read(args.x, first, c);
    math.softmax(c, line);
    math.first_step(c, c, line);
    if constexpr (N) {  // Locals can stay in registers through all the rounds.
      Cell local[N * N], local_line[N];
      std::copy_n(c, N * N, local);
      math.rounds(local, local_line, args.num_iters - 1);
      std::copy_n(local, N * N, c);
    } else {
      math.rounds(c, line, args.num_iters - 1);
    }
    groups.write(first, c);
  }
}

// Recomputes the rounds onto a tape, and walks it backwards. Where the whole tape would leave the
// cache, it is cut into segments, each replayed from a checkpoint.
template <class Cell, int N>
void backward(const SinkhornArgs& args) {
  constexpr int64_t kTapeBytes = 256 << 10;
  const auto math = rounds_of<Cell, N>(args);
  const Groups<Cell, N> groups{args};
  const int64_t n = math.size(), area = n * n, entry = area + n, rounds = args.num_iters - 1;
  const int64_t length = std::min<int64_t>(
      std::max<int64_t>(rounds, 1),
      std::max<int64_t>(kTapeBytes / (2 * entry * sizeof(Cell)), std::sqrt(rounds) + 1));
  const int64_t segments = std::max<int64_t>((rounds + length - 1) / length, 1);
  const auto memory = std::make_unique_for_overwrite<Cell[]>((2 + segments + 2 * length) * entry);
  Cell *const g = memory.get(), *const line = g + area;
  Cell *const p = g + entry, *const first_sums = p + area;
  Cell *const checkpoints = p + entry, *const tape = checkpoints + segments * entry;

  for (int64_t first = 0; first < args.count; first += groups.kSize) {
    groups.read(args.x, first, p);
    groups.read(args.grad, first, g);
    math.softmax(p, line);
    math.first_step(p, checkpoints, first_sums);
    for (Cell* next = checkpoints + entry; next < tape; next += entry) {
      std::copy_n(next - entry, area, next);
      math.rounds(next, line, length);
    }
    for (int64_t segment = segments - 1; segment >= 0; --segment) {
      Cell* const end = tape + 2 * std::min(length, rounds - segment * length) * entry;
      const Cell* from = checkpoints + segment * entry;
      for (Cell* c = tape; c < end; from = c + entry, c += 2 * entry) {
        math.template step<true>(from, c, c + area);
        math.template step<false>(c, c + entry, c + entry + area);
      }
      for (const Cell* c = end; c > tape; c -= 2 * entry) {
        math.template step_back<false>(g, c - entry, c - n, line);
        math.template step_back<true>(g, c - 2 * entry, c - entry - n, line);
      }
    }
    math.template centre<false>(g, checkpoints, line);
    math.template each<false>([&](int64_t index, int64_t j) { g[index] /= first_sums[j]; });
    math.template centre<true>(g, p, line);
    for (int64_t index = 0; index < area; ++index) g[index] *= p[index];
    groups.write(first, g);
  }
}

template <class Body>
void with_layout(const SinkhornArgs& args, Body body) {
  if (args.dtype == DType::f64) return body.template operator()<double, 0>();
  if (args.n > kSinkhornLargestGrouped) return body.template operator()<float, 0>();
  if (args.n == 2) return body.template operator()<F32, 2>();
  if (args.n == 4) return body.template operator()<F32, 4>();
  if (args.n == 8) return body.template operator()<F32, 8>();
  body.template operator()<F32, 0>();
}

}  // namespace

template <>
void sinkhorn<kIsa>(const SinkhornArgs& args) {
  with_layout(args, [&]<class Cell, int N>() { forward<Cell, N>(args); });
}

template <>
void sinkhorn_backward<kIsa>(const SinkhornArgs& args) {
  with_layout(args, [&]<class Cell, int N>() { backward<Cell, N>(args); });
}

}  // namespace pypto_ops::cpu
