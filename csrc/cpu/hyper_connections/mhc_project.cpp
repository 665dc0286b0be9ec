// mhc_pre's projection of every token's streams onto a few long rows, and its backward.
#include <memory>

#include "cpu/hyper_connections/mhc.h"
#include "cpu/hyper_connections/mhc_rows.h"

namespace pypto_ops::cpu {
namespace {

// Widened copies of parts of rows. The padding keeps rows out of each other's cache sets.
template <class A>
class Panel {
 public:
  Panel(int64_t rows, int64_t width)
      : stride((width / kLanes<A> + 2) * kLanes<A>),
        memory_(std::make_unique_for_overwrite<Vec<A>[]>(rows * stride / kLanes<A>)),
        rows_(std::make_unique_for_overwrite<const A*[]>(rows)) {
    point_at<A>(rows_.get(), (*this)[0], rows, stride);
  }

  A* operator[](int64_t index) { return row<A>(static_cast<void*>(memory_.get()), index, stride); }
  const A* const* rows() const { return rows_.get(); }

  // Fills a row, and returns the squares of its elements summed by lane.
  template <class T>
  PYPTO_INLINE Vec<A> fill(int64_t index, const T* from, int64_t size) {
    A* const to = (*this)[index];
    Vec<A> squares[2] = {};
    for_each_vec<T>(size, [&](int64_t k, int64_t count) {
      const Vec<A> v = load(from + k, count);
      store(to + k, v);
      squares[0] = std::exchange(squares[1], squares[0] + v * v);  // Two chains hide the latency.
    });
    return squares[0] + squares[1];
  }

  const int64_t stride;

 private:
  std::unique_ptr<Vec<A>[]> memory_;
  std::unique_ptr<const A*[]> rows_;
};

// Parts of rows are too short for the processor to see the pattern by itself.
template <class T>
PYPTO_INLINE void prefetch(const T* from, int64_t size) {
  for (int64_t k = 0; k < size; k += 64 / sizeof(T)) __builtin_prefetch(from + k, 0, 2);
}

// Calls body(T{}, W{}) with the storage types of the streams and the weight.
template <class Body>
void with_types(const MhcPreArgs& args, Body body) {
  with_float(args.streams.dtype, [&]<class T>(T) {
    if (args.weight_dtype == args.streams.dtype) return body(T{}, T{});
    body(T{}, Acc<T>{});
  });
}

// A chunk of the weight is read once for a block of tokens, and stays in the L2 cache; a group of
// tokens stays in L1. Each sum runs in the same order whatever the ranges, so a token's result
// does not depend on its batch or on the number of threads.
template <class T, class W>
void project(const MhcPreArgs& args, Range tokens, Range rows) {
  using A = Acc<T>;
  constexpr int64_t kChunk = 512, kBlock = 8 * kMhcTokenGroup;
  constexpr int kGroup = kRegisters == 32 ? kMhcTokenGroup : kMhcTokenGroup / 2;
  const int64_t width = args.streams.n * args.streams.hidden, num_rows = rows.end - rows.begin;
  const int64_t row_groups = (num_rows + kMhcRowGroup - 1) / kMhcRowGroup;
  const int64_t stride = row_groups * kMhcRowGroup + 1;
  const auto sums = std::make_unique_for_overwrite<Vec<A>[]>(
      std::min(kBlock, tokens.end - tokens.begin) * stride);
  Panel<A> panel(kGroup, kChunk);

  for (int64_t first = tokens.begin; first < tokens.end; first += kBlock) {
    const int64_t block = std::min(kBlock, tokens.end - first);
    std::fill_n(sums.get(), block * stride, Vec<A>{});
    for (int64_t k = 0; k < width; k += kChunk) {
      const int64_t size = std::min(kChunk, width - k), next = std::min(kChunk, width - k - size);
      for (int64_t t = 0; t < block; t += kGroup) {
        const int64_t group = std::min<int64_t>(kGroup, block - t);
        const T* const x = row<T>(args.streams.data, first + t, width) + k;
        for (int64_t i = 0; i < group; ++i) {
          sums[(t + i + 1) * stride - 1] += panel.fill(i, x + i * width, size);
        }
        for (int64_t g = 0; g < row_groups; ++g) {
          const W* weight[kMhcRowGroup];
          for (int64_t c = 0; c < kMhcRowGroup; ++c) {  // A ragged group repeats its last row.
            const int64_t index = std::min(rows.begin + g * kMhcRowGroup + c, rows.end - 1);
            weight[c] = row<W>(args.weight, index, width) + k;
          }
          Vec<A>* const tile = &sums[t * stride + g * kMhcRowGroup];
          if (group == kGroup) {
            if (g < group) prefetch(x + g * width + size, next);
            add_dots<kGroup, kMhcRowGroup>(panel.rows(), weight, size, tile, stride);
            continue;
          }
          for (int64_t i = 0; i < group; ++i) {
            add_dots<1, kMhcRowGroup>(panel.rows() + i, weight, size, tile + i * stride, stride);
          }
        }
      }
    }
    for (int64_t t = 0; t < block; ++t) {
      A* const products = row<A>(args.products, first + t, args.rows + 1);
      for (int64_t m = 0; m < num_rows; ++m) {
        products[rows.begin + m] = reduce_sum(sums[t * stride + m]);
      }
      if (rows.begin == 0) products[args.rows] = reduce_sum(sums[(t + 1) * stride - 1]);
    }
  }
}

template <class T, class W>
void project_backward(const MhcPreArgs& args, const MhcPreGrads& grads, int64_t stream,
                      Range channels) {
  using A = Acc<T>;
  constexpr int64_t kBlock = 32, kGroup = 4;
  const auto [data, tokens, n, hidden, dtype] = args.streams;
  const int64_t rows = args.rows, width = n * hidden, size = channels.end - channels.begin;
  const int64_t column = stream * hidden + channels.begin;
  Panel<A> weight(rows, size), grad_weight(rows, size), x(kBlock, size),
      through_weight(kGroup, size);
  for (int64_t m = 0; m < rows; ++m) weight.fill(m, row<W>(args.weight, m, width) + column, size);
  std::fill_n(grad_weight[0], rows * x.stride, A{});

  for (int64_t first = 0; first < tokens; first += kBlock) {
    const int64_t block = std::min(kBlock, tokens - first);
    for (int64_t t = 0; t < block; ++t) x.fill(t, row<T>(data, first + t, width) + column, size);
    const A* const factors = row<A>(grads.products, first, rows + 1);
    mix_rows<A>({x.rows(), block, factors, rows + 1, 1, grad_weight[0], rows, x.stride, true},
                size);
    for (int64_t t = 0; t < block; ++t) {
      const int64_t next = first + kBlock + t;
      if (next < tokens) prefetch(row<T>(data, next, width) + column, size);
      if (t % kGroup == 0) {
        const int64_t group = std::min(kGroup, block - t);
        for (int64_t i = first + t; i < first + t + group; ++i) {
          prefetch(row<T>(grads.collapsed, i, hidden) + channels.begin, size);
          prefetch(row<T>(grads.streams, i, width) + column, size);
        }
        const A* const from = factors + t * (rows + 1);
        mix_rows<A>({weight.rows(), rows, from, 1, rows + 1, through_weight[0], group, x.stride},
                    size);
      }
      const A radial = 2 * factors[t * (rows + 1) + rows];
      const A pre = row<A>(grads.pre, first + t, n)[stream];
      const A *const own = x[t], *const projected = through_weight[t % kGroup];
      const T* const collapsed = row<T>(grads.collapsed, first + t, hidden) + channels.begin;
      T* const out = row<T>(grads.streams, first + t, width) + column;
      for_each_vec<T>(size, [&](int64_t k, int64_t count) {
        const Vec<A> normed = load(projected + k, count) + radial * load(own + k, count);
        store(out + k, normed + pre * load(collapsed + k, count), count);
      });
    }
  }
  for (int64_t m = 0; m < rows; ++m) {
    std::copy_n(grad_weight[m], size, row<A>(grads.weight, m, width) + column);
  }
}

}  // namespace

template <>
void mhc_project<kIsa>(const MhcPreArgs& args, Range tokens, Range rows) {
  with_types(args, [&]<class T, class W>(T, W) { project<T, W>(args, tokens, rows); });
}

template <>
void mhc_project_backward<kIsa>(const MhcPreArgs& args, const MhcPreGrads& grads, int64_t stream,
                                Range channels) {
  with_types(
      args, [&]<class T, class W>(T, W) { project_backward<T, W>(args, grads, stream, channels); });
}

}  // namespace pypto_ops::cpu
