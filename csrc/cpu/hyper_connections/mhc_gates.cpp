// What mhc_pre does with each token's projection: the gates, Sinkhorn and the collapse.
#include <memory>

#include "cpu/hyper_connections/mhc.h"
#include "cpu/hyper_connections/mhc_rows.h"
#include "cpu/hyper_connections/sinkhorn.h"

namespace pypto_ops::cpu {
namespace {

// One token's projection, with the norm applied.
template <class A>
struct Token {
  Token(const MhcPreArgs& args, int64_t index)
      : args(args),
        n(args.streams.n),
        products(row<A>(args.products, index, args.rows + 1)),
        inverse_rms(1 / std::sqrt(products[args.rows] / (n * args.streams.hidden) +
                                  static_cast<A>(args.norm_eps))) {}

  // 0 for a row of pre, 1 for post, 2 for comb.
  int part(int64_t m) const { return (m >= n) + (m >= 2 * n); }
  A scale(int64_t m) const { return static_cast<const A*>(args.scale)[part(m)]; }
  A projected(int64_t m) const { return products[m] * inverse_rms; }
  A logit(int64_t m) const { return projected(m) * scale(m) + static_cast<const A*>(args.bias)[m]; }

  // The sigmoids of pre, then of post.
  void sigmoids(A* out) const {
    for (int64_t m = 0; m < 2 * n; ++m) out[m] = logit(m);
    for_each_vec<A>(2 * n, [&](int64_t m, int64_t count) {
      store(out + m, sigmoid(load(out + m, count)), count);
    });
  }

  void comb_logits(A* out) const {
    for (int64_t m = 0; m < n * n; ++m) out[m] = logit(2 * n + m);
  }

  const MhcPreArgs& args;
  const int64_t n;
  const A* const products;
  const A inverse_rms;
};

template <class A>
SinkhornArgs in_place(const MhcPreArgs& args, A* matrices, const A* grad, Range tokens) {
  return {.x = matrices,
          .grad = grad,
          .out = matrices,
          .count = tokens.end - tokens.begin,
          .n = args.streams.n,
          .num_iters = args.num_iters,
          .eps = args.eps,
          .dtype = std::is_same_v<A, double> ? DType::f64 : DType::f32};
}

template <class T>
void gates(const MhcPreArgs& args, const MhcPreResults& results, Range tokens) {
  using A = Acc<T>;
  const int64_t n = args.streams.n, hidden = args.streams.hidden;
  const T* streams[kMhcMostStreams];
  A gates[2 * kMhcMostStreams];
  // Backwards, because the tokens that were projected last are still in the cache.
  for (int64_t t = tokens.end - 1; t >= tokens.begin; --t) {
    const Token<A> token(args, t);
    token.sigmoids(gates);
    token.comb_logits(row<A>(results.comb, t, n * n));
    for (int64_t i = 0; i < n; ++i) {
      gates[i] += static_cast<A>(args.eps);
      row<A>(results.post, t, n)[i] = 2 * gates[n + i];
    }
    point_at(streams, row<T>(args.streams.data, t, n * hidden), n, hidden);
    mix_few_rows<4, 1, T>({streams, n, gates, 1, 0, row<T>(results.collapsed, t, hidden), 1, 0},
                          hidden);
  }
  sinkhorn<kIsa>(in_place<A>(args, row<A>(results.comb, tokens.begin, n * n), nullptr, tokens));
}

template <class T>
void gates_backward(const MhcPreArgs& args, const MhcPreGrads& grads, Range tokens) {
  using A = Acc<T>;
  const int64_t n = args.streams.n, hidden = args.streams.hidden, rows = args.rows;
  const auto comb = std::make_unique_for_overwrite<A[]>((tokens.end - tokens.begin) * n * n);
  for (int64_t t = tokens.begin; t < tokens.end; ++t) {
    Token<A>(args, t).comb_logits(&comb[(t - tokens.begin) * n * n]);
  }
  sinkhorn_backward<kIsa>(
      in_place<A>(args, comb.get(), row<A>(grads.comb, tokens.begin, n * n), tokens));

  const T* streams[kMhcMostStreams];
  A gates[2 * kMhcMostStreams];
  for (int64_t t = tokens.end - 1; t >= tokens.begin; --t) {
    const Token<A> token(args, t);
    A* const logits = row<A>(grads.logits, t, rows);
    token.sigmoids(gates);
    point_at(streams, row<T>(args.streams.data, t, n * hidden), n, hidden);
    dot_rows(row<T>(grads.collapsed, t, hidden), streams, n, hidden, logits);
    for (int64_t i = 0; i < n; ++i) {
      logits[n + i] = 2 * row<A>(grads.post, t, n)[i];
      row<A>(grads.pre, t, n)[i] = gates[i] + static_cast<A>(args.eps);
    }
    for (int64_t m = 0; m < 2 * n; ++m) logits[m] *= gates[m] * (1 - gates[m]);
    std::copy_n(&comb[(t - tokens.begin) * n * n], n * n, logits + 2 * n);

    A* const products = row<A>(grads.products, t, rows + 1);
    A radial = 0;
    for (int64_t m = 0; m < rows; ++m) {
      products[m] = logits[m] * token.scale(m) * token.inverse_rms;
      radial += products[m] * token.projected(m);
    }
    products[rows] = -radial * token.inverse_rms / (2 * n * hidden);
  }
}

template <class A>
void affine_backward(const MhcPreArgs& args, const MhcPreGrads& grads) {
  const auto bias = std::make_unique<double[]>(args.rows);
  double scale[3] = {};
  for (int64_t t = 0; t < args.streams.tokens; ++t) {
    const Token<A> token(args, t);
    const A* const logits = row<A>(grads.logits, t, args.rows);
    for (int64_t m = 0; m < args.rows; ++m) {
      bias[m] += logits[m];
      scale[token.part(m)] += logits[m] * token.projected(m);
    }
  }
  std::copy_n(bias.get(), args.rows, static_cast<A*>(grads.bias));
  std::copy_n(scale, 3, static_cast<A*>(grads.scale));
}

}  // namespace

template <>
void mhc_gates<kIsa>(const MhcPreArgs& args, const MhcPreResults& results, Range tokens) {
  with_float(args.streams.dtype, [&]<class T>(T) { gates<T>(args, results, tokens); });
}

template <>
void mhc_gates_backward<kIsa>(const MhcPreArgs& args, const MhcPreGrads& grads, Range tokens) {
  with_float(args.streams.dtype, [&]<class T>(T) { gates_backward<T>(args, grads, tokens); });
}

template <>
void mhc_affine_backward<kIsa>(const MhcPreArgs& args, const MhcPreGrads& grads) {
  with_float(args.streams.dtype, [&]<class T>(T) { affine_backward<Acc<T>>(args, grads); });
}

}  // namespace pypto_ops::cpu
