#include "ops/product_lists.h"

#include <atomic>
#include <cmath>

#include "ops/flushing.h"

namespace pypto_ops {
namespace product_lists {

// Each thread takes the next part when it is free, so more parts than threads even out the load.
constexpr int64_t kPartsPerThread = 4;

struct Part {
  const cpu::Product* product;
  cpu::Range rows, features;
};

// Moving a matrix through memory costs about as much as this many more rows, or as much more depth.
constexpr int64_t kMoving = 16;

double cost_of(const cpu::Product& product) {
  return double(product.features) *
         (product.rows * (product.depth + kMoving) + kMoving * product.depth);
}

// Cuts the longer side of the result into about `count` parts.
void cut(const cpu::Product& product, int64_t count, std::vector<Part>& parts) {
  const bool by_rows = product.rows > product.features;
  const int64_t size = by_rows ? product.rows : product.features;
  const int64_t unit = by_rows ? cpu::kRowStep : cpu::kFeatureStep;
  const int64_t step = at::divup(size, count * unit) * unit;
  for (int64_t begin = 0; begin < size; begin += step) {
    const cpu::Range range{begin, std::min(size, begin + step)};
    const cpu::Range all{0, by_rows ? product.features : product.rows};
    parts.push_back({&product, by_rows ? range : all, by_rows ? all : range});
  }
}

}  // namespace product_lists

void run_all_in_parallel(c10::ArrayRef<cpu::Product> products) {
  using namespace product_lists;
  double total = 1;
  for (const cpu::Product& product : products) total += cost_of(product);
  const int64_t threads =
      std::clamp<double>(total / (kMoving * grain(1)), 1, at::get_num_threads());
  std::vector<Part> parts;
  for (const cpu::Product& product : products) {
    cut(product, 1 + cost_of(product) / total * (threads - 1) * kPartsPerThread, parts);
  }
  std::atomic<size_t> next = 0;
  parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    for (size_t i = next++; i < parts.size(); i = next++) {
      PYPTO_LOOP(run_product)(*parts[i].product, parts[i].rows, parts[i].features);
    }
  });
}

}  // namespace pypto_ops
