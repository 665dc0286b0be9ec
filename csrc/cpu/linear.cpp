#include "cpu/linear.h"

#include "cpu/products.h"

namespace pypto_ops::cpu {
namespace {

// On Zen 3, a distance of 1 KB fights the hardware prefetcher and loses a sixth of the bandwidth.
constexpr int64_t kPrefetchBytes = 256;
// Results are rounded and stored after this many features of each stream.
constexpr int64_t kRun = 16;

// The features are cut into kStreams long stretches that advance together. Neighbouring rows would
// share pages, where the hardware prefetcher follows only one stream.
template <class T>
void run(const LinearArgs& args, int64_t begin, int64_t end) {
  const Rows<const T> x{static_cast<const T*>(args.x), args.in_features};
  const Rows<const T> weight{static_cast<const T*>(args.weight), args.weight_pitch};
  const Rows<T> out{static_cast<T*>(args.out), args.out_features};
  const T* const bias = static_cast<const T*>(args.bias);

  const Scratch<Acc<T>> wide(args.rows, args.in_features), sums(args.rows, kRun * kStreams);
  for (int64_t row = 0; row < args.rows; ++row) widen_row(wide[row], x[row], args.in_features);

  const int64_t stretch = (end - begin + kStreams - 1) / kStreams;
  for (int64_t first = begin; first < begin + stretch; first += kRun) {
    const int64_t steps = std::min(kRun, begin + stretch - first);
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t streams = (end - first - step + stretch - 1) / stretch;
      dot_rows<T>(sums.from(0, step * kStreams), wide.view(), args.rows,
                  {weight[first + step], stretch * weight.pitch}, streams, args.in_features,
                  kPrefetchBytes / sizeof(T));
    }
    for (int64_t row = 0; row < args.rows; ++row) {
      for (int64_t s = 0, feature = first; feature < end; ++s, feature += stretch) {
        for_each_vec<T>(std::min(steps, end - feature), [&](int64_t i, int64_t n) {
          Vec<T> v{};
          for (int lane = 0; lane < n; ++lane) v[lane] = sums[row][(i + lane) * kStreams + s];
          store(out[row] + feature + i, bias ? v + load(bias + feature + i, n) : v, n);
        });
      }
    }
  }
}

}  // namespace

template <>
void linear<kIsa>(const LinearArgs& args, int64_t begin, int64_t end) {
  with_float(args.dtype, [&]<class T>(T) { run<T>(args, begin, end); });
}

}  // namespace pypto_ops::cpu
