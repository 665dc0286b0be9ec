#include "ops/shared/flushing.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <bit>

#include "cpu/shared/exponents.h"

namespace pypto_ops {
namespace flushing {

using cpu::Exponents;

// A flush loses less than 2^-126. A result of 2^-90 is rounded by 2^-114 in fp32, which leaves room
// for thousands of such losses in one sum.
constexpr int kLeastResult = -90;
// A tensor with an element below 2^-100 probably has subnormal ones too.
constexpr int kTiny = -100;
// A sample is some runs of consecutive elements: one for each kElementsPerRun, up to kMostRuns.
constexpr int64_t kRun = 64, kElementsPerRun = 1 << 14, kMostRuns = 16;

thread_local Attempt* attempt_in_progress = nullptr;

Attempt* current() {
  return attempt_in_progress;
}

// fp16's range is too narrow to hold one of fp32's subnormal numbers, or to magnify one into view.
bool has_wide_range(const Tensor* tensor) {
  if (!tensor || !tensor->defined() || tensor->numel() == 0) return false;
  const at::ScalarType type = tensor->scalar_type();
  return type == at::kFloat || type == at::kBFloat16 || type == at::kDouble;
}

// Of elements `begin` to `end`, counted in the order of memory if the tensor has no gaps.
Exponents read(const Tensor& tensor, int64_t begin, int64_t end) {
  const auto loop = PYPTO_LOOP(exponents_of);
  const int64_t element = tensor.element_size();
  const cpu::DType dtype = float_dtype(tensor, "an operand");
  char* const data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  if (tensor.is_non_overlapping_and_dense()) {
    return loop({data + begin * element, element, dtype}, end - begin);
  }
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  Exponents found;
  for (int64_t count; begin < end; begin += count) {
    int64_t offset = 0;
    for (int64_t axis = tensor.dim() - 1, rest = begin; rest > 0; rest /= sizes[axis--]) {
      offset += rest % sizes[axis] * strides[axis];
    }
    count = std::min(end - begin, sizes.back() - begin % sizes.back());
    found = found | loop({data + offset * element, strides.back() * element, dtype}, count);
  }
  return found;
}

Exponents sample(const Tensor& tensor, int64_t most_runs) {
  const int64_t size = tensor.numel();
  Exponents found = read(tensor, 0, std::min(size, kRun));
  for (int64_t i = 1; i < std::min(size / kElementsPerRun, most_runs); ++i) {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;  // Its multiples spread evenly.
    const int64_t begin = static_cast<unsigned __int128>(i * kGoldenRatio) * (size - kRun) >> 64;
    found = found | read(tensor, begin, begin + kRun);
  }
  return found;
}

int largest_exponent(const Tensor& tensor) {
  const auto part = [&](int64_t begin, int64_t end, Exponents) { return read(tensor, begin, end); };
  return at::parallel_reduce(0, tensor.numel(), 8 * grain(1), Exponents{}, part, std::bit_or())
      .most;
}

// A magnification is an upper bound on a factor's binary logarithm, and is at least 0.

int magnification(double number) {
  return std::max(0, int(std::bit_cast<uint64_t>(number) >> 52 & 0x7ff) - 1022) - (number == 1);
}

int magnification(const Factor& factor) {
  if (factor.is_term || !has_wide_range(factor.tensor)) return magnification(factor.number);
  int most = -1;
  for (const Tensor& part : factor.parts ? factor.parts() : std::vector{*factor.tensor}) {
    most = std::max(most, largest_exponent(part));
  }
  return most + 1;
}

bool was_harmless(std::initializer_list<Factor> factors, TensorRefs results) {
  RECORD_FUNCTION("pypto_ops::check_flushing", c10::ArrayRef<const c10::IValue>());
  int needed = kLeastResult;
  for (const Factor& factor : factors) needed += magnification(factor);
  // A result's huge element must not excuse an error in its ordinary ones.
  return needed <= 0 && std::ranges::all_of(results, [&](const Tensor& result) {
           return !has_wide_range(&result) || sample(result, kMostRuns).most >= needed ||
                  largest_exponent(result) >= needed;
         });
}

cpu::Flush first_mode(std::initializer_list<Factor> factors) {
  if (!cpu::FlushScope::kIsSupported) return cpu::Flush::nothing;
  int needed = kLeastResult;
  bool has_tiny = false;
  int64_t runs = kMostRuns;
  for (const Factor& factor : factors) {
    needed += magnification(factor.number);
    if (!has_wide_range(factor.tensor)) continue;
    has_tiny |= sample(*factor.tensor, std::exchange(runs, 1)).least < kTiny;
  }
  if (needed > 0) return cpu::Flush::nothing;  // As for an `eps` of 0.
  return has_tiny ? cpu::Flush::results_and_operands : cpu::Flush::results;
}

}  // namespace flushing

void run_flushing(std::initializer_list<Factor> factors, TensorRefs results,
                  c10::function_ref<void()> body) {
  using namespace flushing;
  Attempt attempt{first_mode(factors)};
  const auto restore = c10::make_scope_exit([outer = current()] { attempt_in_progress = outer; });
  if (attempt.mode != cpu::Flush::nothing) {
    attempt_in_progress = &attempt;
    body();
    const bool is_exact = attempt.mode == cpu::Flush::results && !attempt.has_underflowed;
    if (is_exact || was_harmless(factors, results)) return;
  }
  attempt_in_progress = nullptr;
  body();
}

}  // namespace pypto_ops
