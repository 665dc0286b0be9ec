// The PTO instructions that PyPTO's tile operations issue. PyPTO includes this file by its name.
// An operand called `scratch` is working space for the device.
#pragma once

#include "pto/conditions.h"

// Tasks are instrumented to show their scalar accesses. These functions make none.
#define PTO_INSTRUCTION __attribute__((no_sanitize("thread"))) void
#define PTO_ISSUE(name, pipe) engine::issue(#name, engine::Pipe::pipe)

namespace pto {

using namespace conditions;
using engine::Binary;

template <class T = engine::Tile>
PTO_INSTRUCTION TASSIGN(engine::Tile& tile, uint64_t address) {
  tile.address = address;
}
inline PTO_INSTRUCTION TASSIGN(engine::Window& window, const void* address) {
  window.address = reinterpret_cast<uint64_t>(address);
}

// Arithmetic

// `checks` are further statements, which come before the instruction's work.
#define PTO_OF_TILES(name, function, op, dtypes, checks)         \
  template <class Out, class A, class B>                         \
  PTO_INSTRUCTION name(const Out& out, const A& a, const B& b) { \
    PTO_REQUIRE_VECTORS(name, dtypes, Out, A, B);                \
    PTO_ISSUE(name, V);                                          \
    checks;                                                      \
    engine::function(Binary::op, out, a, b);                     \
  }
#define PTO_OF_SCALAR(name, op, dtypes, checks)                \
  template <class Out, class A>                                \
  PTO_INSTRUCTION name(const Out& out, const A& a, double b) { \
    PTO_REQUIRE_VECTORS(name, dtypes, Out, A);                 \
    PTO_ISSUE(name, V);                                        \
    checks;                                                    \
    engine::binary(Binary::op, out, a, b);                     \
  }
#define PTO_BROADCAST(name, function, op)                                                     \
  template <class Out, class A, class B>                                                      \
  PTO_INSTRUCTION name(const Out& out, const A& a, const B& b) {                              \
    PTO_REQUIRE_VECTORS(name, kFloats, Out);                                                  \
    PTO_REQUIRE(name, (kOneDtype<Out, A, B>), "on tiles of different dtypes");                \
    PTO_REQUIRE(name, (kInVectorBuffer<A, B>), "on tiles that are not in the vector buffer"); \
    PTO_ISSUE(name, V);                                                                       \
    engine::function(Binary::op, out, a, b);                                                  \
  }
#define PTO_ARITHMETIC(name, op, dtypes)      \
  PTO_OF_TILES(T##name, binary, op, dtypes, ) \
  PTO_OF_SCALAR(T##name##S, op, kNumbers, )   \
  PTO_BROADCAST(TROWEXPAND##name, row_binary, op)
PTO_ARITHMETIC(ADD, add, kNumbers)
PTO_ARITHMETIC(SUB, sub, kNumbers)
PTO_ARITHMETIC(MUL, mul, kNumbers)
PTO_ARITHMETIC(DIV, div, kFloats)
PTO_ARITHMETIC(MAX, max, kNumbers)
PTO_ARITHMETIC(MIN, min, kNumbers)
PTO_OF_TILES(TPARTADD, partial_binary, add, kNumbers, )
PTO_OF_TILES(TPARTMUL, partial_binary, mul, kNumbers, )
PTO_OF_TILES(TPARTMAX, partial_binary, max, kNumbers, )
PTO_OF_TILES(TPARTMIN, partial_binary, min, kNumbers, )
PTO_BROADCAST(TROWEXPANDEXPDIF, row_binary, exp_sub)
PTO_BROADCAST(TCOLEXPANDEXPDIF, column_binary, exp_sub)

// These take several steps, and keep what is half done in their result.
#define PTO_APART_FROM_A engine::require_apart(out, a)
#define PTO_APART_FROM_BOTH PTO_APART_FROM_A, engine::require_apart(out, b)
PTO_OF_TILES(TFMOD, binary, fmod, kFp32, PTO_APART_FROM_BOTH)
PTO_OF_SCALAR(TFMODS, fmod, kFp32, PTO_APART_FROM_A)
PTO_OF_TILES(TREM, binary, rem, kFp32 | kInt32, PTO_APART_FROM_BOTH)
PTO_OF_SCALAR(TREMS, rem, kFp32 | kInt32, PTO_APART_FROM_A)
PTO_OF_SCALAR(TANDS, bit_and, kShortInts, PTO_APART_FROM_A)
PTO_OF_SCALAR(TORS, bit_or, kShortInts, PTO_APART_FROM_A)

PTO_OF_TILES(TAND, binary, bit_and, (kShortInts | kSet<Dtype::f16, Dtype::bf16>), )
PTO_OF_TILES(TOR, binary, bit_or, kShortInts, )
PTO_OF_TILES(TSHL, binary, shl, kBytes | kWideInts, )
PTO_OF_TILES(TSHR, binary, shr, kBytes | kWideInts, )
PTO_OF_SCALAR(TSHLS, shl, kWideInts, )
PTO_OF_SCALAR(TSHRS, shr, kWideInts, )
PTO_OF_SCALAR(TLRELU, leaky, kFloats, )

template <class Out, class B>
PTO_INSTRUCTION TDIVS(const Out& out, double a, const B& b) {
  PTO_REQUIRE_VECTORS(TDIVS, kNumbers, Out, B);
  PTO_ISSUE(TDIVS, V);
  engine::require_apart(out, b);
  engine::binary(Binary::div, out, a, b);
}
template <class Out, class A>
PTO_INSTRUCTION TRECIP(const Out& out, const A& a) {
  TDIVS(out, 1, a);
}

#define PTO_XOR(name, B, checks)                                                  \
  template <class Out, class A, class Scratch>                                    \
  PTO_INSTRUCTION name(const Out& out, const A& a, B b, const Scratch& scratch) { \
    PTO_REQUIRE_VECTORS(name, kShortInts, Out, A, Scratch);                       \
    PTO_ISSUE(name, V);                                                           \
    checks;                                                                       \
    engine::require_apart(scratch, a);                                            \
    engine::require_apart(scratch, out);                                          \
    engine::use_scratch(scratch);                                                 \
    engine::binary(Binary::bit_xor, out, a, b);                                   \
  }
PTO_XOR(TXOR, const engine::Tile&, engine::require_apart(scratch, b))
PTO_XOR(TXORS, double, PTO_APART_FROM_A)

template <class Out, class A, class B, class Scratch>
PTO_INSTRUCTION TPRELU(const Out& out, const A& a, const B& slopes, const Scratch& scratch) {
  PTO_REQUIRE_VECTORS(TPRELU, kFloats, Out, A, B);
  PTO_REQUIRE_VECTORS(TPRELU, kSet<Dtype::u8>, Scratch);
  PTO_ISSUE(TPRELU, V);
  engine::require_apart(out, a);
  engine::use_scratch(scratch);
  engine::binary(Binary::leaky, out, a, slopes);
}

#define PTO_UNARY(name, op, dtypes)                  \
  template <class Out, class A>                      \
  PTO_INSTRUCTION name(const Out& out, const A& a) { \
    PTO_REQUIRE_VECTORS(name, dtypes, Out, A);       \
    PTO_ISSUE(name, V);                              \
    engine::unary(engine::Unary::op, out, a);        \
  }
PTO_UNARY(TABS, abs, kFloats)
PTO_UNARY(TEXP, exp, kFloats)
PTO_UNARY(TLOG, log, kFloats)
PTO_UNARY(TSQRT, sqrt, kFloats)
PTO_UNARY(TRSQRT, rsqrt, kFloats)
PTO_UNARY(TNOT, bit_not, kShortInts)

#define PTO_REDUCTION(name, op)                                                                   \
  template <class Out, class A>                                                                   \
  PTO_INSTRUCTION TROW##name(const Out& out, const A& a, const engine::Tile& scratch) {           \
    PTO_REQUIRE_VECTORS(TROW##name, kNumbers, A);                                                 \
    PTO_REQUIRE(TROW##name, (kOneDtype<Out, A>), "on tiles of different dtypes");                 \
    PTO_REQUIRE(TROW##name, kInVectorBuffer<Out> && (Out::isRowMajor || Out::Cols == 1),          \
                "into a column-major tile of several columns");                                   \
    PTO_ISSUE(TROW##name, V);                                                                     \
    engine::reduce(Binary::op, engine::Axis::rows, out, a, &scratch);                             \
  }                                                                                               \
  template <class Out, class A>                                                                   \
  PTO_INSTRUCTION TCOL##name(const Out& out, const A& a, const engine::Tile* scratch = nullptr) { \
    PTO_REQUIRE_VECTORS(TCOL##name, kNumbers, Out, A);                                            \
    PTO_ISSUE(TCOL##name, V);                                                                     \
    engine::reduce(Binary::op, engine::Axis::columns, out, a, scratch);                           \
  }
PTO_REDUCTION(SUM, add)
PTO_REDUCTION(PROD, mul)
PTO_REDUCTION(MAX, max)
PTO_REDUCTION(MIN, min)

template <class Out, class A, class Scratch>
PTO_INSTRUCTION TCOLSUM(const Out& out, const A& a, const Scratch& scratch, bool pairwise) {
  PTO_REQUIRE(TCOLSUM, kVectorRows<Scratch>, "with working space that is not row-major");
  TCOLSUM(out, a, pairwise ? &scratch : nullptr);
}

// Both operands have one type, and so one pitch.
template <class Mask, class A, class B>
PTO_INSTRUCTION TCMP(const Mask& mask, const A& a, const B& b, CmpMode mode) {
  PTO_REQUIRE(TCMP, (std::is_same_v<A, B>), "on tiles of different types");
  PTO_REQUIRE(TCMP, (kInVectorBuffer<Mask, A>), "on tiles that are not in the vector buffer");
  PTO_REQUIRE(TCMP, is_among<A>(kFloats | kInt32), "on this dtype");
  PTO_ISSUE(TCMP, V);
  engine::compare(mode, mask, a, b);
}
template <class Mask, class A>
PTO_INSTRUCTION TCMPS(const Mask& mask, const A& a, double b, CmpMode mode) {
  PTO_REQUIRE(TCMPS, kVectorRows<Mask> && kInVectorBuffer<A>,
              "on tiles that are not row-major in the vector buffer");
  PTO_REQUIRE(TCMPS, is_among<A>(kNumbers | kSet<Dtype::u16>), "on this dtype");
  PTO_ISSUE(TCMPS, V);
  engine::compare(mode, mask, a, b);
}
inline PTO_INSTRUCTION TCVT(const engine::Tile& out, const engine::Tile& a, RoundMode mode,
                            SaturationMode saturation = SaturationMode::ON) {
  PTO_ISSUE(TCVT, V);
  engine::convert(out, a, mode, saturation == SaturationMode::ON);
}
template <class Out>
PTO_INSTRUCTION TEXPANDS(const Out& out, double value) {
  PTO_REQUIRE_VECTORS(TEXPANDS, kUpToFourBytes, Out);
  PTO_ISSUE(TEXPANDS, V);
  engine::fill(out, value);
}
template <class Out, class T, int descending>
PTO_INSTRUCTION TCI(const Out& out, T first) {
  PTO_REQUIRE(TCI, (is_among<Out>(kTwoOrFourBytes) && std::is_same_v<typename Out::DType, T>),
              "on this dtype");
  PTO_REQUIRE(TCI, Out::Cols != 1, "on a column");
  PTO_ISSUE(TCI, S);
  engine::count_from(out, first, descending ? -1 : 1);
}
template <class Out, int upper>
PTO_INSTRUCTION TTRI(const Out& out, int diagonal) {
  PTO_REQUIRE_VECTORS(TTRI, kFloats | kWideInts, Out);
  PTO_ISSUE(TTRI, V);
  engine::triangle(out, upper, diagonal);
}

// Rearranging

template <class Out, class A, auto... options>
PTO_INSTRUCTION TMOV(const Out& out, const A& a) {
  PTO_REQUIRE(TMOV, Out::Rows == A::Rows && Out::Cols == A::Cols,
              "between tiles of different static shapes");
  PTO_REQUIRE(TMOV, (kIsMove<Out, A>), "between these buffers, dtypes or widths");
  engine::issue("TMOV", Out::Loc == TileType::Vec    ? engine::Pipe::V
                        : Out::Loc == TileType::Bias ? engine::Pipe::MTE1
                                                     : engine::Pipe::FIX);
  engine::copy(out, a);
}
template <class Out, class A>
PTO_INSTRUCTION TTRANS(const Out& out, const A& a, const engine::Tile& scratch) {
  PTO_REQUIRE_VECTORS(TTRANS, kUpToFourBytes, A);
  PTO_REQUIRE(TTRANS, (kOneWidth<Out, A>), "between dtypes of different widths");
  PTO_ISSUE(TTRANS, V);
  engine::transpose(out, a, scratch);
}
template <class Out, class A>
PTO_INSTRUCTION TROWEXPAND(const Out& out, const A& a) {
  PTO_REQUIRE_VECTORS(TROWEXPAND, kUpToFourBytes, Out);
  PTO_REQUIRE(TROWEXPAND, (kOneDtype<Out, A> && kInVectorBuffer<A>),
              "from another dtype or buffer");
  PTO_ISSUE(TROWEXPAND, V);
  kExpandsToBlocks<Out, A> ? engine::expand_to_blocks(out, a) : engine::expand_rows(out, a);
}
template <class Out, class A>
PTO_INSTRUCTION TCOLEXPAND(const Out& out, const A& a) {
  PTO_REQUIRE_VECTORS(TCOLEXPAND, kUpToFourBytes, Out, A);
  PTO_ISSUE(TCOLEXPAND, V);
  engine::expand_columns(out, a);
}
template <class Out, class A, class B>
PTO_INSTRUCTION TSEL(const Out& out, const engine::Tile& mask, const A& a, const B& b,
                     const engine::Tile& scratch) {
  PTO_REQUIRE_VECTORS(TSEL, kTwoOrFourBytes, Out, A, B);
  PTO_ISSUE(TSEL, V);
  engine::use_scratch(scratch);
  engine::select(out, mask, a, b);
}
template <class T>
PTO_INSTRUCTION TFILLPAD(const T& out, const T& a) {
  PTO_REQUIRE(TFILLPAD, T::kOrder == engine::Order::nz && is_among<T>(kUpToFourBytes),
              "on this layout or dtype");
  PTO_ISSUE(TFILLPAD, MTE2);
  engine::pad(out, a, PadValue::Zero);
}
template <class Out, class A>
PTO_INSTRUCTION TFILLPAD_EXPAND(const Out& out, const A& a) {
  PTO_REQUIRE(TFILLPAD_EXPAND, Out::Rows >= A::Rows && Out::Cols >= A::Cols, "into a smaller tile");
  PTO_REQUIRE(TFILLPAD_EXPAND, Out::PadVal != PadValue::Null, "without a value to pad with");
  PTO_REQUIRE(TFILLPAD_EXPAND, (is_among<A>(kUpToFourBytes) && kOneWidth<Out, A>), "on this dtype");
  PTO_ISSUE(TFILLPAD_EXPAND, V);
  engine::pad(out, a, Out::PadVal);
}
template <class Out, class A, class Indices, class Scratch>
PTO_INSTRUCTION TGATHER(const Out& out, const A& a, const Indices& indices,
                        const Scratch& scratch) {
  PTO_REQUIRE(TGATHER, (is_among<Out>(kTwoOrFourBytes) && kOneDtype<Out, A>), "on this dtype");
  PTO_REQUIRE(TGATHER, (sizeof(typename Indices::DType) == 4 && kOneDtype<Indices, Scratch>),
              "with indices that do not have 32 bits");
  PTO_ISSUE(TGATHER, V);
  if (sizeof(typename Out::DType) == 2) engine::use_scratch(scratch);
  engine::gather(out, a, indices);
}
template <class Out, class A, MaskPattern pattern>
PTO_INSTRUCTION TGATHER(const Out& out, const A& a) {
  PTO_REQUIRE_VECTORS(TGATHER, kTwoOrFourBytes, A);
  PTO_REQUIRE(TGATHER, (kVectorRows<Out> && kOneWidth<Out, A>), "into another width or layout");
  PTO_ISSUE(TGATHER, V);
  engine::gather(out, a, static_cast<unsigned>(pattern));
}

// Sorting

template <class Out, class A, class Indices>
PTO_INSTRUCTION TSORT32(const Out& out, const A& values, const Indices& indices,
                        const engine::Tile& scratch) {
  PTO_REQUIRE_VECTORS(TSORT32, kFloats, Out, A);
  PTO_REQUIRE_VECTORS(TSORT32, kSet<Dtype::u32>, Indices);
  PTO_ISSUE(TSORT32, V);
  engine::sort_blocks_of_32(out, values, indices);
}

#define PTO_REQUIRE_LISTS(Out, ...)                         \
  PTO_REQUIRE_VECTORS(TMRGSORT, kFloats, Out, __VA_ARGS__); \
  PTO_REQUIRE(TMRGSORT, (kSingleRows<Out, __VA_ARGS__>), "on tiles of several rows")
template <class... Tiles>
constexpr bool kSingleRows = ((Tiles::Rows == 1) && ...);

template <class Out, class A>
PTO_INSTRUCTION TMRGSORT(const Out& out, const A& lists, int list_cols) {
  PTO_REQUIRE_LISTS(Out, A);
  PTO_ISSUE(TMRGSORT, V);
  engine::merge_in_fours(out, lists, list_cols);
}
template <class Out, class Scratch, class First, class... Rest>
PTO_INSTRUCTION merge(const Out& out, const Scratch& scratch, const First& a, const Rest&... rest) {
  PTO_REQUIRE_LISTS(Out, Scratch, First, Rest...);
  PTO_REQUIRE(TMRGSORT, (Scratch::Cols + First::Cols) * sizeof(typename Out::DType) <= 192 << 10,
              "on lists that fit no vector buffer");
  PTO_ISSUE(TMRGSORT, V);
  const engine::Tile* lists[] = {&a, &rest...};
  engine::use_scratch(scratch);
  engine::merge(out, lists, 1 + sizeof...(rest));
}
template <class Out, class Scratch, class A, class B, bool stop_early>
PTO_INSTRUCTION TMRGSORT(const Out& out, MrgSortExecutedNumList&, const Scratch& scratch,
                         const A& a, const B& b) {
  merge(out, scratch, a, b);
}
template <class Out, class Scratch, class A, class B, class C, bool stop_early>
PTO_INSTRUCTION TMRGSORT(const Out& out, MrgSortExecutedNumList&, const Scratch& scratch,
                         const A& a, const B& b, const C& c) {
  merge(out, scratch, a, b, c);
}
template <class Out, class Scratch, class A, class B, class C, class D, bool stop_early>
PTO_INSTRUCTION TMRGSORT(const Out& out, MrgSortExecutedNumList&, const Scratch& scratch,
                         const A& a, const B& b, const C& c, const D& d) {
  merge(out, scratch, a, b, c, d);
}

// The cube

template <class Out, class A, class B>
PTO_INSTRUCTION TMATMUL(const Out& out, const A& a, const B& b,
                        const engine::Tile* start = nullptr) {
  PTO_REQUIRE(TMATMUL,
              (is_among<A>(kCubeInputs) && kOneDtype<A, B> &&
               is_among<Out>(is_among<A>(kBytes) ? kInt32 : kFp32)),
              "on these dtypes");
  PTO_REQUIRE(TMATMUL,
              Out::Loc == TileType::Acc && A::Loc == TileType::Left && B::Loc == TileType::Right,
              "on tiles outside the cube's buffers");
  PTO_ISSUE(TMATMUL, M);
  engine::matmul(out, a, b, start);
}
template <class Out, class A, class B>
PTO_INSTRUCTION TMATMUL_ACC(const Out& out, const Out& start, const A& a, const B& b) {
  TMATMUL(out, a, b, &start);
}
template <class Out, class A, class B, class Bias>
PTO_INSTRUCTION TMATMUL_BIAS(const Out& out, const A& a, const B& b, const Bias& bias) {
  PTO_REQUIRE(TMATMUL_BIAS,
              (kOneDtype<Out, Bias> && Bias::Loc == TileType::Bias && Bias::Rows == 1),
              "with a bias that is not one row of the sums' dtype");
  TMATMUL(out, a, b, &bias);
}
template <class Out, class A>
PTO_INSTRUCTION TEXTRACT(const Out& out, const A& a, int row, int col) {
  PTO_REQUIRE(TEXTRACT, (is_among<A>(kCubeInputs) && kOneDtype<Out, A>), "on these dtypes");
  PTO_REQUIRE(TEXTRACT,
              A::Loc == TileType::Mat && A::isBlocked &&
                  (Out::Loc == TileType::Left || Out::Loc == TileType::Right),
              "between these buffers");
  PTO_REQUIRE(TEXTRACT, (is_cut_into_squares<Out, A>()),
              "of a transposed tile that is not made of square blocks");
  PTO_ISSUE(TEXTRACT, MTE1);
  engine::extract(out, a, row, col);
}

// Each way out of the accumulator has no scale, one scale, or a tile of them.
#define PTO_TO_L1(name, scaled)                                                                   \
  PTO_REQUIRE(                                                                                    \
      name,                                                                                       \
      A::Loc == TileType::Acc && Out::Loc == TileType::Mat && Out::kOrder == engine::Order::nz,   \
      "between these buffers or layouts");                                                        \
  PTO_REQUIRE(name, is_among<Out>(results_of<A>(scaled) & ~(kFp32 | kInt32)), "on these dtypes"); \
  PTO_ISSUE(name, FIX)
#define PTO_FROM_ACCUMULATOR(name, function)                                                      \
  template <class Out, class A, ReluPreMode relu>                                                 \
  PTO_INSTRUCTION name(const Out& out, const A& a, int row, int col) {                            \
    PTO_TO_L1(name, false);                                                                       \
    engine::function(out, a, row, col, {relu != ReluPreMode::NoRelu});                            \
  }                                                                                               \
  template <class Out, class A, ReluPreMode relu>                                                 \
  PTO_INSTRUCTION name(const Out& out, const A& a, uint64_t scale, int row, int col) {            \
    PTO_TO_L1(name, true);                                                                        \
    engine::function(out, a, row, col, {relu != ReluPreMode::NoRelu, scale});                     \
  }                                                                                               \
  template <class Out, class A, class Scales, ReluPreMode relu>                                   \
  PTO_INSTRUCTION name##_FP(const Out& out, const A& a, const Scales& scales, int row, int col) { \
    PTO_TO_L1(name##_FP, true);                                                                   \
    engine::function(out, a, row, col, {relu != ReluPreMode::NoRelu, 0, &scales});                \
  }
PTO_FROM_ACCUMULATOR(TEXTRACT, extract_product)
PTO_FROM_ACCUMULATOR(TINSERT, insert_product)

// Transfers

template <class Out, class From>
PTO_INSTRUCTION TLOAD(const Out& out, const From& from) {
  PTO_REQUIRE(TLOAD, (kOneWidth<Out, From>), "between dtypes of different widths");
  PTO_REQUIRE(TLOAD,
              Out::Loc == TileType::Mat ? Out::isRowMajor != Out::isBlocked : kVectorRows<Out>,
              "into this buffer or layout");
  PTO_REQUIRE(TLOAD, Out::Rows <= (Out::isBlocked ? 16384 : 4095), "into a tile of so many rows");
  PTO_ISSUE(TLOAD, MTE2);
  engine::load(out, from);
}

template <AtomicType atomic, ReluPreMode relu, bool scaled, class To, class A>
PTO_INSTRUCTION store(const To& to, const A& a, uint64_t scale, const engine::Tile* scales) {
  if constexpr (A::Loc == TileType::Acc) {
    PTO_REQUIRE(TSTORE,
                is_among<To>(scaled ? results_of<A>(true) & ~kSet<Dtype::i16>
                                    : kFloats | kInt32 | kSet<Dtype::bf16>),
                "of a product to this dtype");
    PTO_REQUIRE(TSTORE, A::Rows <= 8192 && A::Cols <= 4095, "of so large a product");
    PTO_ISSUE(TSTORE, FIX);
  } else {
    PTO_REQUIRE(TSTORE, (kOneWidth<To, A>), "between dtypes of different widths");
    PTO_REQUIRE(TSTORE, kInVectorBuffer<A> && (A::isRowMajor || A::Rows == 1 || A::Cols == 1),
                "from this buffer or layout");
    PTO_ISSUE(TSTORE, MTE3);
  }
  constexpr bool adds = atomic == AtomicType::AtomicAdd;
  PTO_REQUIRE(TSTORE, (!adds || is_among<To>(kNumbers | kSet<Dtype::bf16, Dtype::i8>)),
              "that adds to this dtype");
  engine::store(to, a, adds, {relu != ReluPreMode::NoRelu, scale, scales});
}
template <class A, class To, AtomicType atomic = AtomicType::AtomicNone,
          ReluPreMode relu = ReluPreMode::NoRelu>
PTO_INSTRUCTION TSTORE(const To& to, const A& a) {
  store<atomic, relu, false>(to, a, 0, nullptr);
}
template <class A, class To, AtomicType atomic, ReluPreMode relu>
PTO_INSTRUCTION TSTORE(const To& to, const A& a, uint64_t scale) {
  store<atomic, relu, true>(to, a, scale, nullptr);
}
template <class A, class To, class Scales, AtomicType atomic, ReluPreMode relu>
PTO_INSTRUCTION TSTORE_FP(const To& to, const A& a, const Scales& scales) {
  store<atomic, relu, true>(to, a, 0, &scales);
}

// PyPTO names this one, but scatters with scalar code on the chips that are simulated.
template <class... Operands>
void TSCATTER(Operands&&...) = delete;

}  // namespace pto
