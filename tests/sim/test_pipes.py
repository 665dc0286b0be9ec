"""The checks of flags and pipes, on generated code with a flag removed or doubled."""

import re

import pytest
import torch

from pypto_ops._extras import require
from pypto_ops.npu.call import KernelCall
from pypto_ops.sim._program import program_for

from .editing import ROWS, WIDTH, launch_edited, run_edited

pypto = require("pypto")
FP32 = pypto.DT_FP32


def without(pattern):
    def edit(source):
        edited, count = re.subn(rf"^{pattern}.*\n", "", source, flags=re.MULTILINE)
        assert count
        return edited

    return edit


def doubled(pattern):
    return lambda source: re.sub(rf"^({pattern}.*\n)", r"\1\1", source, flags=re.MULTILINE)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (doubled(r"set_flag\(PIPE_MTE2"), r"flag \d from pipe MTE2 to pipe V is set twice"),
        (without(r"set_flag\(PIPE_MTE2"), r"flag \d from pipe MTE2 to pipe V is awaited but not"),
        (doubled(r"wait_flag\(PIPE_V"), r"flag \d from pipe V to pipe MTE3 is awaited but not"),
        (
            lambda source: source.replace("\n}", "\nset_flag(PIPE_V, PIPE_S, EVENT_ID3);\n}"),
            "flag 3 from pipe V to pipe S is left set",
        ),
        (without(r"wait_flag\(PIPE_MTE2"), "TADDS reads .* pipe V, with no flag after pipe MTE2"),
        (
            without(r"\w+_flag\(PIPE_V"),
            "TSTORE reads .* pipe MTE3, with no flag after pipe V wrote",
        ),
        (doubled("TLoad"), None),  # Both are on one pipe.
        (
            lambda source: re.sub(
                r"(\nTLoad[^\n]*)(.*\nTStore[^\n]*)", r"\1\2\1", source, flags=re.S
            ),
            r"TLOAD writes offset \d+ of the vector buffer on pipe MTE2",
        ),
        (lambda source: re.sub(r"\n\w+_flag.*", "\npipe_barrier(PIPE_ALL);", source), None),
        (lambda source: re.sub(r"\n\w+_flag.*", "\npipe_barrier(PIPE_V);", source), "missing sync"),
    ],
)
def test_a_vector_task(edit, message, tmp_path):
    if message is None:
        assert (run_edited(tmp_path, edit) == 1).all()
        return
    with pytest.raises(RuntimeError, match=message):
        run_edited(tmp_path, edit)


@pypto.frontend.jit
def product(a: pypto.Tensor([16, 16], FP32), out: pypto.Tensor([16, 16], FP32)):
    pypto.set_cube_tile_shapes([16, 16], [16, 16], [16, 16])
    out[:] = pypto.matmul(a, a, FP32)


@pytest.mark.parametrize(("first", "second"), [("MTE2", "MTE1"), ("MTE1", "M"), ("M", "FIX")])
def test_a_cube_task(first, second, tmp_path):
    edit = without(rf"\w+_flag\(PIPE_{first}, PIPE_{second},")
    with pytest.raises(RuntimeError, match=f"on pipe {second}, with no flag after pipe {first} "):
        launch_edited(tmp_path, edit, product, *torch.ones(2, 16, 16))


@pypto.frontend.jit
def scatter(
    x: pypto.Tensor([ROWS, WIDTH], FP32),
    index: pypto.Tensor([ROWS, WIDTH], pypto.DT_INT32),
    out: pypto.Tensor([ROWS, WIDTH], FP32),
):
    pypto.set_vec_tile_shapes(ROWS, WIDTH)
    out[:] = pypto.scatter(x * 0.0, 1, index, x)


def test_scalar_code_is_a_pipe_too(tmp_path):
    x, index = torch.ones(ROWS, WIDTH), torch.arange(WIDTH).int().repeat(ROWS, 1)
    edit = without(r"\w+_flag\(PIPE_S, PIPE_MTE3")
    with pytest.raises(RuntimeError, match="on pipe MTE3, with no flag after pipe S wrote"):
        launch_edited(tmp_path, edit, scatter, x, index, x.clone())


def test_device_memory_passes_between_pipes_too(tmp_path):
    def reload(source):
        result = re.search(r"^TStore\((\w+), (\w+)", source, re.MULTILINE)
        elsewhere = f"decltype({result[2]}) other(get_imm(1 << 16), Shape2Dim({ROWS}, {WIDTH}));"
        return source.replace(
            "\n}", f"\n{elsewhere}TLoad(other, {result[1]}, Coord2Dim(0, 0));\n}}"
        )

    with pytest.raises(RuntimeError, match=r"TLOAD reads 'out' .* after pipe MTE3 wrote it"):
        run_edited(tmp_path, reload)


@pypto.frontend.jit
def spread(x: pypto.Tensor([ROWS, 1], FP32), out: pypto.Tensor([ROWS, WIDTH], FP32)):
    pypto.set_vec_tile_shapes(ROWS, WIDTH)
    out[:] = pypto.expand_clone(x, [ROWS, WIDTH])


@pytest.mark.parametrize("pipes", ["PIPE_S, PIPE_V", "PIPE_V, PIPE_S"])
def test_the_flags_inside_an_instruction_count(pipes, tmp_path):
    x, out = torch.ones(ROWS, 1), torch.zeros(ROWS, WIDTH)
    assert "\nTExpand" in program_for(KernelCall.bind(spread, (x, out))).source

    def held_across(number):
        flag = f"_flag({pipes}, EVENT_ID{number});"
        return lambda source: re.sub(r"\nTExpand.*", rf"\nset{flag}\g<0>wait{flag}", source)

    launch_edited(tmp_path, held_across(1), spread, x, out)
    assert (out == 1).all()
    with pytest.raises(
        RuntimeError, match=r"flag 0 .* set twice, the second time inside TROWEXPAND"
    ):
        launch_edited(tmp_path, held_across(0), spread, x, out)
