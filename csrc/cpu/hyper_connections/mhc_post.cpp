#include "cpu/hyper_connections/mhc.h"
#include "cpu/hyper_connections/mhc_rows.h"

namespace pypto_ops::cpu {

// The block's output is taken for one more stream, and post for one more row of comb.
template <>
void mhc_post<kIsa>(const MhcPostArgs& args, void* result, Range tokens) {
  with_float(args.streams.dtype, [&]<class T>(T) {
    const int64_t n = args.streams.n, hidden = args.streams.hidden;
    const T* inputs[kMhcMostStreams + 1];
    Acc<T> weights[(kMhcMostStreams + 1) * kMhcMostStreams];
    for (int64_t t = tokens.begin; t < tokens.end; ++t) {
      point_at(inputs, row<T>(args.streams.data, t, n * hidden), n, hidden);
      inputs[n] = row<T>(args.x, t, hidden);
      std::copy_n(row<Acc<T>>(args.comb, t, n * n), n * n, weights);
      std::copy_n(row<Acc<T>>(args.post, t, n), n, weights + n * n);
      mix_few_rows<5, 4, T>(
          {inputs, n + 1, weights, n, 1, row<T>(result, t, n * hidden), n, hidden}, hidden);
    }
  });
}

template <>
void mhc_post_backward<kIsa>(const MhcPostArgs& args, const MhcPostGrads& grads, Range tokens) {
  with_float(args.streams.dtype, [&]<class T>(T) {
    using A = Acc<T>;
    const int64_t n = args.streams.n, hidden = args.streams.hidden;
    const T* grad[kMhcMostStreams];
    for (int64_t t = tokens.begin; t < tokens.end; ++t) {
      point_at(grad, row<T>(grads.result, t, n * hidden), n, hidden);
      T* const grad_streams = row<T>(grads.streams, t, n * hidden);
      mix_few_rows<4, 4, T>({grad, n, row<A>(args.comb, t, n * n), 1, n, grad_streams, n, hidden},
                            hidden);
      mix_few_rows<4, 1, T>(
          {grad, n, row<A>(args.post, t, n), 1, 0, row<T>(grads.x, t, hidden), 1, 0}, hidden);
      dot_rows(row<T>(args.x, t, hidden), grad, n, hidden, row<A>(grads.post, t, n));
      for (int64_t i = t * n; i < (t + 1) * n; ++i) {
        dot_rows(row<T>(args.streams.data, i, hidden), grad, n, hidden, row<A>(grads.comb, i, n));
      }
    }
  });
}

}  // namespace pypto_ops::cpu
