// Gives the inner loops oneDNN's `brgemm`, which is how they reach AMX: we have no AMX code. Our
// own tiles replace it if torch lacks it, or if torch.backends.mkldnn.enabled is False.
//
// torch._int_mm would not do for int8. It cannot run inside a parallel region, and it would need
// further passes to quantise x and to scale the sums.
#include <ATen/Context.h>
#include <ATen/native/CPUBlas.h>

#include "cpu/shared/extensions.h"

namespace pypto_ops {
namespace onednn {

void brgemm(const cpu::WordProduct& p) {
  namespace blas = at::native::cpublas;
  if (p.is_int8) {
    blas::brgemm(p.rows, p.columns, 4 * p.depth, 4 * p.a_pitch, p.b_pitch, p.c_pitch, p.adds,
                 static_cast<const uint8_t*>(p.a), static_cast<const int8_t*>(p.b),
                 static_cast<int32_t*>(p.c));
  } else {
    blas::brgemm(p.rows, p.columns, 2 * p.depth, 2 * p.a_pitch, p.b_pitch, p.c_pitch, p.adds,
                 static_cast<const at::BFloat16*>(p.a), static_cast<const at::BFloat16*>(p.b),
                 static_cast<float*>(p.c));
  }
  blas::brgemm_release();
}

// Only a call shows whether this torch has the kernels, and ONEDNN_MAX_CPU_ISA allows them.
bool brgemm_runs(bool is_int8) {
  const uint32_t zeros[16 * 16] = {};
  uint32_t sums[16];
  try {
    brgemm({zeros, zeros, sums, 16, 16, 16, 1, 16, 16, is_int8, false});
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace onednn

bool cpu::multiply_on_onednn(const WordProduct& product) {
  if (!at::globalContext().userEnabledMkldnn()) return false;
  static const bool runs[] = {onednn::brgemm_runs(false), onednn::brgemm_runs(true)};
  if (runs[product.is_int8]) onednn::brgemm(product);
  return runs[product.is_int8];
}

}  // namespace pypto_ops
