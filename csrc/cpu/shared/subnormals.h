// On many x86 processors, a product that takes or gives a subnormal number stalls for over a
// hundred cycles. Sharp softmaxes, closed gates and decaying states all make such numbers.
#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace pypto_ops::cpu {

// While it lives, this thread takes subnormal numbers for zero, if `wanted`. A thread that starts
// meanwhile would inherit that for good, so nothing in its scope may start parallel work.
class SubnormalsAsZero {
#if defined(__x86_64__)
 public:
  explicit SubnormalsAsZero(bool wanted = true) : wanted_(wanted) {
    if (wanted_) _mm_setcsr(before_ | kResults | kOperands);
  }
  // This restores the exception flags too, so those that a test sees tell of unguarded work.
  ~SubnormalsAsZero() {
    if (wanted_) _mm_setcsr(before_);
  }
  SubnormalsAsZero(const SubnormalsAsZero&) = delete;

 private:
  static constexpr unsigned kResults = 0x8000, kOperands = 0x40;  // MXCSR's FTZ and DAZ
  const unsigned before_ = _mm_getcsr();
  const bool wanted_;
#else
 public:
  explicit SubnormalsAsZero(bool = true) {}
  ~SubnormalsAsZero() {}
#endif
};

}  // namespace pypto_ops::cpu
