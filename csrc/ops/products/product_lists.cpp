#include "ops/products/product_lists.h"

#include <atomic>
#include <cmath>

#include "ops/shared/flushing.h"

namespace pypto_ops {

// Moving a matrix through memory costs about as much as this many more rows, or as much more depth.
constexpr int64_t kMoving = 16;

double cost_of(Products products) {
  double cost = 0;
  for (const cpu::Product& each : products) {
    cost += double(each.features) * (each.rows * (each.depth + kMoving) + kMoving * each.depth);
  }
  return cost;
}

int threads_for(double cost) {
  return std::clamp<double>(cost / (kMoving * grain(1)), 1, at::get_num_threads());
}

void visit_share(Products products, int64_t index, int64_t count, PartBody body) {
  const double each = cost_of(products) / count;
  double before = 0;
  for (const cpu::Product& product : products) {
    const double cost = cost_of(product);
    // The longer side of the result is cut.
    const bool by_rows = product.rows > product.features;
    const int64_t size = by_rows ? product.rows : product.features;
    const int64_t unit = by_rows ? cpu::kRowStep : cpu::kFeatureStep;
    const auto edge = [&](int64_t share) -> int64_t {
      const double passed = share * each - before;
      if (share == count || (share > 0 && passed >= cost)) return size;
      return passed <= 0 ? 0 : std::min(size, std::lround(passed / cost * size / unit) * unit);
    };
    const cpu::Range part{edge(index), edge(index + 1)};
    const cpu::Range all{0, by_rows ? product.features : product.rows};
    if (part.size() > 0) body(product, by_rows ? part : all, by_rows ? all : part);
    before += cost;
  }
}

void run_all_in_parallel(Products products) {
  const int64_t threads = threads_for(cost_of(products));
  const int64_t shares = threads == 1 ? 1 : threads * kMostSharesPerThread;
  std::atomic<int64_t> next = 0;
  parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    for (int64_t i = next++; i < shares; i = next++) {
      visit_share(products, i, shares, PYPTO_LOOP(run_product));
    }
  });
}

}  // namespace pypto_ops
