// Included before a kernel's generated tasks, in place of PyPTO's TileOpImpl.h.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "intrinsics.h"

// As PyPTO compiles for the Atlas A2 and A3.
#define SUPPORT_TILE_TENSOR
#define __DAV_V220

// PyPTO's headers rely on this order.
// clang-format off
#include "tilefwk/aikernel_define.h"
#include "tileop_common.h"
#include "aicore_runtime.h"
#include "arch32/dynamic/mte_dyn.h"
#include "utils/layout.h"
#include "vector/unary.h"
#include "vector/binary.h"
#include "vector/binary_scalar.h"
#include "vector/bitwise_shift.h"
#include "vector/cast.h"
#include "vector/compare.h"
#include "vector/copysign.h"
#include "vector/cumsum.h"
#include "vector/expand.h"
#include "vector/expand_exp_dif.h"
#include "vector/extract.h"
#include "vector/fillpad.h"
#include "vector/gather.h"
#include "vector/hypot.h"
#include "vector/index_outcast.h"
#include "vector/indexadd.h"
#include "vector/logicaland.h"
#include "vector/logicalnot.h"
#include "vector/mte.h"
#include "vector/onehot.h"
#include "vector/pad.h"
#include "vector/pair_binary.h"
#include "vector/prelu.h"
#include "vector/range.h"
#include "vector/reduce.h"
#include "vector/scatter.h"
#include "vector/sign.h"
#include "vector/signbit.h"
#include "vector/sort.h"
#include "vector/trans.h"
#include "vector/triul.h"
#include "vector/vector_dup.h"
#include "vector/where.h"
#include "cube/cube_pto.h"
// clang-format on

// A task names each tensor in device memory with its whole shape, which bounds its accesses.
template <class T, class Layout>
struct DeclaredTensor : TileTensor<T, Layout, Hardware::GM> {
  DeclaredTensor(T* data, Layout layout) : TileTensor<T, Layout, Hardware::GM>(data, layout) {
    engine::declare_tensor(data,
                           sizeof(T) * size<0>() * size<1>() * size<2>() * size<3>() * size<4>());
  }

  template <size_t axis>
  uint64_t size() const {
    return this->GetLayout().template GetShapeDim<axis, MAX_DIMS>();
  }
};

template <class T, class Layout, Hardware place>
using TaskTensor = std::conditional_t<place == Hardware::GM, DeclaredTensor<T, Layout>,
                                      TileTensor<T, Layout, place>>;
#define TileTensor TaskTensor
