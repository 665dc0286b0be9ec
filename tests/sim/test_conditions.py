"""Each kind of condition that an A2 instruction has, broken by instructions added to a task."""

import pytest

from pypto_ops.sim._errors import Lacking

from .editing import run_edited

# `vec<T, rows, cols>(valid rows, valid cols)` and its like make tiles that lie apart.
PRELUDE = """
using namespace pto;
template <class T> T placed(int rows, int cols) {
  static int count = 0;
  T tile(rows, cols);
  TASSIGN(tile, get_imm((count++ % 2 + 2 * (T::Cols % 3)) * 8192));
  return tile;
}
template <class T, int R, int C, BLayout L = BLayout::RowMajor> auto vec(int r = R, int c = C) {
  return placed<Tile<TileType::Vec, T, R, C, L, -1, -1>>(r, c);
}
template <class T, int R, int C> auto l1() {
  return placed<CubeTile<TileType::Mat, T, R, C, -1, -1>>(R, C);
}
template <class T, int R, int C> auto left() { return placed<TileLeft<T, R, C, -1, -1>>(R, C); }
template <class T, int R, int C> auto right() { return placed<TileRight<T, R, C, -1, -1>>(R, C); }
template <class T, int R, int C> auto sums() { return placed<TileAcc<T, R, C, -1, -1>>(R, C); }
template <class T> auto window(int rows, int cols, int pitch) {
  using Window = GlobalTensor<T, pto::Shape<1, 1, 1>, pto::Stride<1, 1, 1>>;
  return Window(nullptr, {rows, cols}, {pitch, 1});
}
#define F vec<float, 8, 64>
#define BF vec<bfloat16_t, 8, 64>
#define I vec<int32_t, 8, 64>
#define S vec<int16_t, 8, 64>
"""

STATIC = {
    "TMOV(F(), vec<float, 8, 128>())": "TMOV between tiles of different static shapes",
    "TADD(BF(), BF(), BF())": "TADD on this dtype",
    "TDIV(I(), I(), I())": "TDIV on this dtype",
    "TAND(I(), I(), I())": "TAND on this dtype",
    "TABS(I(), I())": "TABS on this dtype",
    "TMUL(F(), F(), I())": "TMUL on tiles of different dtypes",
    "TEXP(F(), vec<float, 8, 64, BLayout::ColMajor>())": "TEXP on tiles that are not row-major",
    "TROWEXPANDADD(I(), I(), vec<int32_t, 8, 8>())": "TROWEXPANDADD on this dtype",
    "TROWSUM(vec<bfloat16_t, 8, 16>(), BF(), BF())": "TROWSUM on this dtype",
    "TCMP(vec<uint8_t, 8, 32>(), F(), vec<float, 8, 128>(), CmpMode::EQ)": "TCMP on tiles of diff",
    "TGATHER(F(), F(), S(), S())": "TGATHER with indices that do not have 32 bits",
    "TSORT32(F(), F(), I(), F())": "TSORT32 on this dtype",
    "TMRGSORT(F(), F(), 64)": "TMRGSORT on tiles of several rows",
    "TLOAD(vec<float, 4096, 8>(), window<float>(1, 8, 8))": "TLOAD into a tile of so many rows",
    "TSTORE(window<half>(8, 64, 64), F())": "TSTORE between dtypes of different widths",
    "TMATMUL(sums<float, 16, 16>(), left<int8_t, 16, 32>(), right<int8_t, 32, 16>())": "TMATMUL on",
    "TEXTRACT(right<float, 16, 16>(), l1<float, 16, 24>(), 0, 0)": "TEXTRACT of a transposed tile",
    "l1<half, 24, 16>()": "a cube tile that is not made of whole blocks",
    "vec<float, 8, 4>()": "a tile whose contiguous axis is no multiple of 32 bytes",
}
RUN_TIME = {
    "TADD(F(), F(), F(7, 64))": "TADD needs a valid shape of 8 x 64, and an operand has 7 x 64",
    "TMULS(F(7, 64), F(), 2)": "TMULS needs a valid shape of 7 x 64, and an operand has 8 x 64",
    "TPARTADD(F(), F(7, 64), F(8, 60))": "TPARTADD needs an operand with its result's valid shape",
    "TROWEXPANDMUL(F(), F(), vec<float, 8, 8>(7, 8))": "TROWEXPANDMUL needs a valid shape of 8 x 8",
    "TROWMAX(vec<float, 8, 8>(7, 1), F(), F())": "TROWMAX needs a valid shape of 8 x 1",
    "TCOLEXPAND(F(), F(1, 60))": "TCOLEXPAND needs a valid shape of 1 x 64",
    "auto x = F(); TRECIP(x, x)": "TDIVS writes over an operand that it has yet to read",
    "auto x = S(); TANDS(x, x, 1)": "TANDS writes over an operand that it has yet to read",
    "auto x = vec<float, 1, 256>(); TMRGSORT(x, x, 32)": "TMRGSORT takes 1 to 255 groups of four",
    "auto x = F(); TGATHER<decltype(x), decltype(x), MaskPattern::P0101>(x, F())": "TGATHER keeps",
    "TEXTRACT(left<half, 16, 16>(), l1<half, 32, 32>(), 8, 0)": "TEXTRACT starts inside a block",
    "TEXTRACT(left<half, 32, 16>(), l1<half, 32, 32>(), 16, 0)": "TEXTRACT moves 32 x 16 elements",
    "TLOAD(l1<half, 16, 16>(), window<half>(16, 16, 65536))": "at most 65535 elements",
}


def run_with(statement, tmp_path, *, reached=True):
    def edit(source):
        addition = f"pipe_barrier(PIPE_ALL); if ({int(reached)}) {{ {statement}; }}"
        return PRELUDE + source.replace("\n}", f"\n{addition}\n}}")

    return run_edited(tmp_path, edit)


@pytest.mark.parametrize("statement", STATIC)
def test_a_static_condition_holds_even_in_code_that_does_not_run(statement, tmp_path):
    with pytest.raises(
        RuntimeError, match=f"a card's compiler refuses {STATIC[statement]}"
    ) as info:
        run_with(statement, tmp_path, reached=False)
    assert not isinstance(info.value, Lacking)


@pytest.mark.parametrize("statement", RUN_TIME)
def test_a_run_time_condition(statement, tmp_path):
    with pytest.raises(RuntimeError, match=RUN_TIME[statement]):
        run_with(statement, tmp_path)


def test_what_a_card_computes_rightly_is_accepted(tmp_path):
    assert run_with("TADD(F(7, 60), F(), F()); TMULS(F(0, 64), F(), 2)", tmp_path).all()


@pytest.mark.parametrize(
    ("statement", "lacking"),
    [("pto::TIMG2COL(F())", True), ("set_atomic_add()", True), ("sym_0_dim_0 = 1", False)],
)
def test_only_a_missing_instruction_counts_as_lacking(statement, lacking, tmp_path):
    with pytest.raises(RuntimeError, match="could not build") as info:
        run_with(statement, tmp_path)
    assert isinstance(info.value, Lacking) == lacking
