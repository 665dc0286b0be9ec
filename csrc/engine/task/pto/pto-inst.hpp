// The PTO instructions that PyPTO's tile operations issue. PyPTO includes this file by its name.
// An operand called `scratch` is working space for the device, and is not needed here.
#pragma once

#include "pto/tiles.h"

namespace pto {

using In = const engine::Tile&;
using Out = const engine::Tile&;

template <class T = engine::Tile>
void TASSIGN(engine::Tile& tile, uint64_t address) {
  tile.address = address;
}
inline void TASSIGN(engine::Window& window, const void* address) {
  window.address = reinterpret_cast<uint64_t>(address);
}

// Arithmetic

#define PTO_BINARY(name, op)                       \
  inline void name(Out out, In a, In b) {          \
    engine::binary(engine::Binary::op, out, a, b); \
  }                                                \
  inline void name##S(Out out, In a, double b) {   \
    engine::binary(engine::Binary::op, out, a, b); \
  }
#define PTO_ARITHMETIC(name, op)                           \
  PTO_BINARY(T##name, op)                                  \
  inline void TPART##name(Out out, In a, In b) {           \
    engine::partial_binary(engine::Binary::op, out, a, b); \
  }                                                        \
  inline void TROWEXPAND##name(Out out, In a, In b) {      \
    engine::row_binary(engine::Binary::op, out, a, b);     \
  }
PTO_ARITHMETIC(ADD, add)
PTO_ARITHMETIC(SUB, sub)
PTO_ARITHMETIC(MUL, mul)
PTO_ARITHMETIC(DIV, div)
PTO_ARITHMETIC(MAX, max)
PTO_ARITHMETIC(MIN, min)
PTO_BINARY(TFMOD, fmod)
PTO_BINARY(TREM, rem)
PTO_BINARY(TAND, bit_and)
PTO_BINARY(TOR, bit_or)
PTO_BINARY(TSHL, shl)
PTO_BINARY(TSHR, shr)

inline void TDIVS(Out out, double a, In b) {
  engine::binary(engine::Binary::div, out, a, b);
}
inline void TXOR(Out out, In a, In b, In scratch) {
  engine::binary(engine::Binary::bit_xor, out, a, b);
}
inline void TXORS(Out out, In a, double b, In scratch) {
  engine::binary(engine::Binary::bit_xor, out, a, b);
}
inline void TLRELU(Out out, In a, double slope) {
  engine::binary(engine::Binary::leaky, out, a, slope);
}
inline void TPRELU(Out out, In a, In slopes, In scratch) {
  engine::binary(engine::Binary::leaky, out, a, slopes);
}
inline void TROWEXPANDEXPDIF(Out out, In a, In b) {
  engine::row_binary(engine::Binary::exp_sub, out, a, b);
}
inline void TCOLEXPANDEXPDIF(Out out, In a, In b) {
  engine::column_binary(engine::Binary::exp_sub, out, a, b);
}

#define PTO_UNARY(name, op)                   \
  inline void name(Out out, In a) {           \
    engine::unary(engine::Unary::op, out, a); \
  }
PTO_UNARY(TABS, abs)
PTO_UNARY(TEXP, exp)
PTO_UNARY(TLOG, log)
PTO_UNARY(TSQRT, sqrt)
PTO_UNARY(TRSQRT, rsqrt)
PTO_UNARY(TRECIP, reciprocal)
PTO_UNARY(TNOT, bit_not)

#define PTO_REDUCTION(name, op)                                        \
  inline void TROW##name(Out out, In a, In scratch) {                  \
    engine::reduce(engine::Binary::op, engine::Axis::rows, out, a);    \
  }                                                                    \
  inline void TCOL##name(Out out, In a) {                              \
    engine::reduce(engine::Binary::op, engine::Axis::columns, out, a); \
  }
PTO_REDUCTION(SUM, add)
PTO_REDUCTION(PROD, mul)
PTO_REDUCTION(MAX, max)
PTO_REDUCTION(MIN, min)

inline void TCOLSUM(Out out, In a, In scratch, bool pairwise) {
  TCOLSUM(out, a);
}
inline void TCMP(Out mask, In a, In b, CmpMode mode) {
  engine::compare(mode, mask, a, b);
}
inline void TCMPS(Out mask, In a, double b, CmpMode mode) {
  engine::compare(mode, mask, a, b);
}
inline void TCVT(Out out, In a, RoundMode mode, SaturationMode saturation = SaturationMode::ON) {
  engine::convert(out, a, mode, saturation == SaturationMode::ON);
}
inline void TEXPANDS(Out out, double value) {
  engine::fill(out, value);
}
template <class, class T, int descending>
void TCI(Out out, T first) {
  engine::count_from(out, first, descending ? -1 : 1);
}
template <class, int upper>
void TTRI(Out out, int diagonal) {
  engine::triangle(out, upper, diagonal);
}

// Rearranging

template <class... Options>
void TMOV(Out out, In a) {
  engine::extract(out, a, 0, 0);
}
inline void TTRANS(Out out, In a, In scratch) {
  engine::transpose(out, a);
}
inline void TROWEXPAND(Out out, In a) {
  engine::expand(engine::Axis::rows, out, a);
}
inline void TCOLEXPAND(Out out, In a) {
  engine::expand(engine::Axis::columns, out, a);
}
inline void TSEL(Out out, In mask, In a, In b, In scratch) {
  engine::select(out, mask, a, b);
}
inline void TFILLPAD(Out out, In a) {
  engine::pad(out, a, PadValue::Zero);
}
template <class T>
void TFILLPAD_EXPAND(const T& out, In a) {
  engine::pad(out, a, T::PadVal);
}
inline void TGATHER(Out out, In a, In indices, In scratch) {
  engine::gather(out, a, indices);
}
template <class, class, MaskPattern pattern>
void TGATHER(Out out, In a) {
  engine::gather(out, a, static_cast<unsigned>(pattern));
}

// Sorting

inline void TSORT32(Out out, In values, In indices, In scratch) {
  engine::sort_blocks_of_32(out, values, indices);
}
inline void TMRGSORT(Out out, In lists, int list_cols) {
  engine::merge_in_fours(out, lists, list_cols);
}
template <class, class, class, class, bool stop_early>
void TMRGSORT(Out out, MrgSortExecutedNumList&, In scratch, In a, In b) {
  const engine::Tile* lists[] = {&a, &b};
  engine::merge(out, lists, 2);
}
template <class, class, class, class, class, bool stop_early>
void TMRGSORT(Out out, MrgSortExecutedNumList&, In scratch, In a, In b, In c) {
  const engine::Tile* lists[] = {&a, &b, &c};
  engine::merge(out, lists, 3);
}
template <class, class, class, class, class, class, bool stop_early>
void TMRGSORT(Out out, MrgSortExecutedNumList&, In scratch, In a, In b, In c, In d) {
  const engine::Tile* lists[] = {&a, &b, &c, &d};
  engine::merge(out, lists, 4);
}

// The cube

inline void TMATMUL(Out out, In a, In b) {
  engine::matmul(out, a, b, nullptr);
}
inline void TMATMUL_ACC(Out out, In start, In a, In b) {
  engine::matmul(out, a, b, &start);
}
inline void TMATMUL_BIAS(Out out, In a, In b, In bias) {
  engine::matmul(out, a, b, &bias);
}
inline void TEXTRACT(Out out, In a, int row, int col) {
  engine::extract(out, a, row, col);
}

// Each way out of the accumulator has no scale, one scale, or a tile of them.
#define PTO_FROM_ACCUMULATOR(name, function)                                       \
  template <class, class, ReluPreMode relu>                                        \
  void name(Out out, In a, int row, int col) {                                     \
    engine::function(out, a, row, col, {relu != ReluPreMode::NoRelu});             \
  }                                                                                \
  template <class, class, ReluPreMode relu>                                        \
  void name(Out out, In a, uint64_t scale, int row, int col) {                     \
    engine::function(out, a, row, col, {relu != ReluPreMode::NoRelu, scale});      \
  }                                                                                \
  template <class, class, class, ReluPreMode relu>                                 \
  void name##_FP(Out out, In a, In scales, int row, int col) {                     \
    engine::function(out, a, row, col, {relu != ReluPreMode::NoRelu, 0, &scales}); \
  }
PTO_FROM_ACCUMULATOR(TEXTRACT, extract_product)
PTO_FROM_ACCUMULATOR(TINSERT, insert_product)

// Transfers

inline void TLOAD(Out out, const engine::Window& from) {
  engine::load(out, from);
}
template <class = void, class = void, AtomicType atomic = AtomicType::AtomicNone,
          ReluPreMode relu = ReluPreMode::NoRelu>
void TSTORE(const engine::Window& to, In a, uint64_t scale = 0) {
  engine::store(to, a, atomic == AtomicType::AtomicAdd, {relu != ReluPreMode::NoRelu, scale});
}
template <class, class, class, AtomicType atomic, ReluPreMode relu>
void TSTORE_FP(const engine::Window& to, In a, In scales) {
  engine::store(to, a, atomic == AtomicType::AtomicAdd, {relu != ReluPreMode::NoRelu, 0, &scales});
}

// PyPTO names this one, but scatters with scalar code on the chips that are simulated.
template <class... Operands>
void TSCATTER(Operands&&...) = delete;

}  // namespace pto
