// The types that csrc/ops and the inner loops share. Nothing in csrc/cpu includes torch.
#pragma once

#include <cstdint>

namespace pypto_ops::cpu {

// An inner loop is declared `template <Isa> void loop(...)`. Its source is compiled once per
// instruction set, and each time defines `loop<kIsa>`.
enum class Isa { baseline, avx2, avx512 };

enum class DType { f32, bf16, f16, f64, u8, i8, i16, i32, i64 };

}  // namespace pypto_ops::cpu
