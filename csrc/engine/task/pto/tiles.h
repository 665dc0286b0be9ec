// The types of the PTO instruction set, as PyPTO's tile operations name them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "instructions.h"
#include "numbers.h"

// How the message of each static condition starts. pypto_ops/sim/_host_build.py looks for it.
#define PTO_REFUSAL "a card's compiler refuses "

namespace pto {

using TileType = engine::Buffer;
using CmpMode = engine::Comparison;
using RoundMode = engine::Rounding;
using PadValue = engine::Padding;
enum class BLayout { RowMajor, ColMajor };
enum class SLayout { NoneBox, RowMajor, ColMajor };
enum class Layout { ND, DN, NZ, MX_A_ND, MX_A_DN, MX_B_ND, MX_B_DN };
enum class CompactMode { Null, Normal };
enum class SaturationMode { ON, OFF };
enum class AtomicType { AtomicNone, AtomicAdd };
enum class ReluPreMode { NoRelu, NormalRelu };
enum class AccToVecMode { SingleModeVec0, SingleModeVec1 };
enum class MaskPattern { P0001 = 1, P0010, P0100 = 4, P0101, P1000 = 8, P1010 = 10, P1111 = 15 };

struct TileConfig {
  static constexpr int alignedSize = 32, fractalABSize = 512, fractalCSize = 1024;
};
struct MrgSortExecutedNumList {};

template <class T>
constexpr engine::Dtype dtype_of() {
  using engine::Dtype;
  if constexpr (std::is_same_v<T, float>) return Dtype::f32;
  if constexpr (std::is_same_v<T, half>) return Dtype::f16;
  if constexpr (std::is_same_v<T, bfloat16_t>) return Dtype::bf16;
  constexpr bool sign = std::is_signed_v<T>;
  if constexpr (sizeof(T) == 1) return sign ? Dtype::i8 : Dtype::u8;
  if constexpr (sizeof(T) == 2) return sign ? Dtype::i16 : Dtype::u16;
  if constexpr (sizeof(T) == 4) return sign ? Dtype::i32 : Dtype::u32;
  return sign ? Dtype::i64 : Dtype::u64;
}

// Only the cube reads its three operand buffers, so their blocked layouts cannot be observed.
constexpr engine::Order order_of(TileType buffer, BLayout outer, SLayout inner) {
  using engine::Order;
  if (inner == SLayout::NoneBox) return outer == BLayout::RowMajor ? Order::rows : Order::columns;
  if (buffer != TileType::Mat && buffer != TileType::Vec) return Order::rows;
  return inner == SLayout::RowMajor ? Order::nz : Order::zn;
}

// A valid size of -1 is given at run time.
template <TileType buffer_, class T, int R, int C, BLayout outer = BLayout::RowMajor, int VR = R,
          int VC = C, SLayout inner = SLayout::NoneBox, int fractal = TileConfig::fractalABSize,
          PadValue padding = PadValue::Null, CompactMode = CompactMode::Null>
struct Tile : engine::Tile {
  static_assert(inner != SLayout::NoneBox ||
                    (outer == BLayout::RowMajor ? C : R) * sizeof(T) % 32 == 0,
                PTO_REFUSAL "a tile whose contiguous axis is no multiple of 32 bytes");
  static_assert(R > 0 && C > 0 && VR <= R && VC <= C,
                PTO_REFUSAL "a tile that is empty, or smaller than its valid shape");

  // A blocked layout has blocks of 16 by 16 sums, or of 16 by 32 bytes.
  static constexpr bool isBlocked = inner != SLayout::NoneBox;
  static constexpr int kShortSide = buffer_ == TileType::Acc ? 16 : 32 / sizeof(T);
  static constexpr int kBlockRows = inner == SLayout::RowMajor ? 16 : kShortSide;
  static constexpr int kBlockCols = inner == SLayout::RowMajor ? kShortSide : 16;
  static_assert(!isBlocked || (C % kBlockCols == 0 &&
                               (R % kBlockRows == 0 || R == 1 || buffer_ == TileType::Vec)),
                PTO_REFUSAL "a cube tile that is not made of whole blocks");

  using DType = T;
  static constexpr TileType Loc = buffer_;
  static constexpr bool isRowMajor = outer == BLayout::RowMajor;
  static constexpr PadValue PadVal = padding;
  static constexpr int Rows = R, Cols = C, ValidRow = VR, ValidCol = VC;
  static constexpr int RowStride = outer == BLayout::RowMajor ? C : 1;
  static constexpr int ColStride = outer == BLayout::RowMajor ? 1 : R;
  static constexpr engine::Dtype kDtype = dtype_of<T>();
  static constexpr engine::Order kOrder = order_of(buffer_, outer, inner);

  Tile(int rows = VR, int cols = VC)
      : engine::Tile{0, buffer_, kDtype, kOrder, R, C, VR < 0 ? rows : VR, VC < 0 ? cols : VC} {}

  T* data() const { return reinterpret_cast<T*>(address); }
  T GetValue(uint32_t index) const { return data()[index]; }
  void SetValue(uint32_t index, T value) const { data()[index] = value; }
  int GetValidRow() const { return valid_rows; }
  int GetValidCol() const { return valid_cols; }
  void SetKAligned(bool) {}
  void ResetMadMode() {}
};

#define RowMaskInternal valid_rows
#define ColMaskInternal valid_cols

template <TileType buffer, class T, int R, int C, int VR, int VC>
using CubeTile = Tile<buffer, T, R, C, BLayout::ColMajor, VR, VC,
                      buffer == TileType::Right ? SLayout::ColMajor : SLayout::RowMajor>;

#define PTO_CUBE_TILE(name, buffer)                        \
  template <class T, int R, int C, int VR = R, int VC = C> \
  using name = CubeTile<TileType::buffer, T, R, C, VR, VC>;
PTO_CUBE_TILE(TileLeft, Left)
PTO_CUBE_TILE(TileLeftCompact, Left)
PTO_CUBE_TILE(TileLeftScaleCompact, Left)
PTO_CUBE_TILE(TileRight, Right)
PTO_CUBE_TILE(TileRightCompact, Right)
PTO_CUBE_TILE(TileRightScaleCompact, Right)
PTO_CUBE_TILE(TileAcc, Acc)

// Five sizes, of which those that are -1 in the type are given to the constructor.
#define PTO_FIVE_AXES(name)                                                                 \
  template <int64_t A = -1, int64_t B = -1, int64_t C = -1, int64_t D = -1, int64_t E = -1> \
  struct name {                                                                             \
    int64_t axes[5] = {A, B, C, D, E};                                                      \
    name(int64_t a = 0, int64_t b = 0, int64_t c = 0, int64_t d = 0, int64_t e = 0) {       \
      const int64_t given[] = {a, b, c, d, e};                                              \
      for (int axis = 0, next = 0; axis < 5; ++axis)                                        \
        if (axes[axis] < 0) axes[axis] = given[next++];                                     \
    }                                                                                       \
  };
PTO_FIVE_AXES(Shape)
PTO_FIVE_AXES(Stride)

template <class T, class ShapeT, class StrideT, Layout layout = Layout::ND>
struct GlobalTensor : engine::Window {
  static_assert(layout == Layout::ND, "the code engine lacks every format but ND");
  using DType = T;
  static constexpr engine::Dtype kDtype = dtype_of<T>();

  GlobalTensor(T* data, const ShapeT& sizes, const StrideT& steps)
      : engine::Window{reinterpret_cast<uint64_t>(data), kDtype} {
    for (int axis = 0; axis < 5; ++axis) {
      shape[axis] = sizes.axes[axis];
      stride[axis] = steps.axes[axis];
    }
  }
};

}  // namespace pto
