// On many x86 processors, a multiplication that takes or gives a subnormal number stalls for over a
// hundred cycles. Sharp softmaxes, closed gates and decaying states all make such numbers.
#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace pypto_ops::cpu {

// Which subnormal numbers are replaced by zero. The values are MXCSR's FTZ and DAZ bits.
enum class Flush : unsigned { nothing = 0, results = 0x8000, results_and_operands = 0x8040 };

// Sets this thread's flush mode for a scope. A thread that starts meanwhile would inherit the mode
// for good, so nothing in the scope may start parallel work.
class FlushScope {
#if defined(__x86_64__)
 public:
  static constexpr bool kIsSupported = true;

  explicit FlushScope(Flush mode) { _mm_setcsr((before_ | unsigned(mode)) & ~kUnderflow); }
  // The flag for a subnormal operand stays raised. Tests read it to find code that would stall.
  ~FlushScope() { _mm_setcsr(before_ | (_mm_getcsr() & kSubnormalOperand)); }
  FlushScope(const FlushScope&) = delete;

  // Whether a result has been flushed. No flag records that an operand has.
  bool has_underflowed() const { return _mm_getcsr() & kUnderflow; }

 private:
  static constexpr unsigned kSubnormalOperand = 0x02, kUnderflow = 0x10;  // MXCSR's sticky flags
  const unsigned before_ = _mm_getcsr();
#else
 public:
  static constexpr bool kIsSupported = false;

  explicit FlushScope(Flush) {}
  ~FlushScope() {}
  bool has_underflowed() const { return false; }
#endif
};

}  // namespace pypto_ops::cpu
