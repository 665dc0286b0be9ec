// What the Atlas A2's instructions demand of their operands' types. A card's compiler checks this
// in every task, whether it runs or not. The conditions on valid shapes are in `runner/`.
#pragma once

#include "pto/tiles.h"

#define PTO_REQUIRE(name, condition, fault) static_assert(condition, PTO_REFUSAL #name " " fault)

namespace pto::conditions {

using engine::Dtype;

// A set of dtypes, with one bit for each.
template <Dtype... dtypes>
constexpr unsigned kSet = (0u | ... | (1u << static_cast<int>(dtypes)));

constexpr unsigned kFp32 = kSet<Dtype::f32>, kInt32 = kSet<Dtype::i32>;
constexpr unsigned kFloats = kSet<Dtype::f32, Dtype::f16>;
constexpr unsigned kNumbers = kFloats | kSet<Dtype::i32, Dtype::i16>;
constexpr unsigned kBytes = kSet<Dtype::i8, Dtype::u8>;
constexpr unsigned kShortInts = kBytes | kSet<Dtype::i16, Dtype::u16>;
constexpr unsigned kWideInts = kSet<Dtype::i16, Dtype::u16, Dtype::i32, Dtype::u32>;
constexpr unsigned kTwoOrFourBytes = kFloats | kWideInts | kSet<Dtype::bf16>;
constexpr unsigned kUpToFourBytes = kTwoOrFourBytes | kBytes;
constexpr unsigned kCubeInputs = kFloats | kSet<Dtype::bf16, Dtype::i8>;

template <class T>
constexpr bool is_among(unsigned dtypes) {
  return dtypes >> static_cast<int>(T::kDtype) & 1;
}

template <class First, class... Rest>
constexpr bool kOneDtype = ((First::kDtype == Rest::kDtype) && ...);
template <class A, class B>
constexpr bool kOneWidth = sizeof(typename A::DType) == sizeof(typename B::DType);
template <class... Tiles>
constexpr bool kInVectorBuffer = ((Tiles::Loc == TileType::Vec && !Tiles::isBlocked) && ...);
template <class... Tiles>
constexpr bool kVectorRows = kInVectorBuffer<Tiles...> && (Tiles::isRowMajor && ...);
template <class T>
constexpr bool kWhollyValid = T::ValidRow == T::Rows && T::ValidCol == T::Cols;

// Whether TROWEXPAND is a single vector instruction, and not a loop over the scalar unit.
template <class Out, class A>
constexpr bool kExpandsToBlocks =
    is_among<A>(kTwoOrFourBytes) && kWhollyValid<Out> && kWhollyValid<A> &&
    Out::Cols * sizeof(typename Out::DType) == 32 &&
    (A::isRowMajor ? A::Rows == 1 && A::Cols == Out::Rows : A::Cols == 1 && A::Rows == Out::Rows);

template <class Out, class A>
constexpr bool kIsMove =
    kInVectorBuffer<Out, A>                   ? kOneWidth<Out, A>
    : A::Loc != TileType::Mat || A::Rows != 1 ? false
    : Out::Loc == TileType::Scaling
        ? kOneDtype<Out, A> && A::kDtype == Dtype::u64 && A::Cols % 16 == 0
        : Out::Loc == TileType::Bias && A::Cols * sizeof(typename A::DType) % 64 == 0 &&
              (is_among<A>(kFloats) ? is_among<Out>(kFp32)
                                    : !is_among<A>(kInt32) || kOneDtype<Out, A>);

// A load into the cube that transposes moves square blocks.
template <class Out, class A>
constexpr bool is_cut_into_squares() {
  constexpr bool transposes = (A::kOrder == engine::Order::nz) != (Out::Loc == TileType::Left);
  constexpr int side = sizeof(typename A::DType) == 1 ? 32 : 16;
  return !transposes || (A::Rows % side == 0 && A::Cols % side == 0);
}

// The dtypes that a sum may take on its way out of the accumulator.
template <class Sums>
constexpr unsigned results_of(bool scaled) {
  if (is_among<Sums>(kFp32)) return scaled ? kBytes : kFloats | kSet<Dtype::bf16>;
  return scaled ? kBytes | kSet<Dtype::f16, Dtype::i16> : kInt32;
}

}  // namespace pto::conditions

// What most vector instructions demand. The first tile is the result.
#define PTO_REQUIRE_VECTORS(name, dtypes, Out, ...)                                   \
  PTO_REQUIRE(name, is_among<Out>(dtypes), "on this dtype");                          \
  PTO_REQUIRE(name, (kOneDtype<Out, ##__VA_ARGS__>), "on tiles of different dtypes"); \
  PTO_REQUIRE(name, (kVectorRows<Out, ##__VA_ARGS__>),                                \
              "on tiles that are not row-major in the vector buffer")
