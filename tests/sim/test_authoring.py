"""What the author of a kernel is shown: its tiles, its unwritten outputs, and an op's profile."""

import itertools
import json

import pytest
import torch

import pypto_ops
from pypto_ops import sim
from pypto_ops._extras import require
from pypto_ops.npu.call import KernelCall
from pypto_ops.npu.launch import capture, is_simulated
from pypto_ops.sim._program import program_for

pypto = require("pypto")
Rows = pypto.Tensor[[pypto.DYNAMIC, 64], pypto.DT_FP32]
jit = pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
NAMES = (f"authoring::op{index}" for index in itertools.count())


@pytest.fixture(autouse=True)
def _simulated(npu):
    if not is_simulated():
        pytest.skip("the simulated device cannot share a process with torch_npu")


def load(x, row):
    return pypto.view(x, [8, 64], [row, 0], valid_shape=[(x.shape[0] - row).min(8), 64])


def doubling(look=lambda tile, row: None):
    @jit
    def double(x: Rows, out: Rows):
        pypto.set_vec_tile_shapes(8, 64)
        for row in pypto.loop(0, x.shape[0], 8):
            tile = load(x, row) * 2.0
            look(tile, row)
            pypto.assemble(tile, [row, 0], out)

    return double


DOUBLE = doubling()


@jit
def without_the_tail(x: Rows, out: Rows):
    pypto.set_vec_tile_shapes(8, 64)
    for step in pypto.loop(x.shape[0] // 8):
        pypto.assemble(load(x, step * 8) * 2.0, [step * 8, 0], out)


@jit
def one_of_three(x: Rows, before: Rows, out: Rows, after: Rows):
    pypto.set_vec_tile_shapes(8, 64)
    for row in pypto.loop(0, x.shape[0], 8):
        pypto.assemble(load(x, row) * 2.0, [row, 0], out)


def op_of(wrapper):
    return pypto_ops.define_op(
        f"{next(NAMES)}(Tensor x) -> Tensor", reference=lambda x: 2 * x, npu=wrapper
    )


def launched(kernel, x, out=None):
    out = torch.empty_like(x) if out is None else out
    pypto_ops.launch(kernel, x, out)
    return out


@pytest.fixture
def x():
    return torch.randn(11, 64)


def show(tile, row):
    pypto.pass_verify_save(tile, "twice")
    part = pypto.view(tile, [8, 16], [0, 16])
    pypto.pass_verify_save(pypto.cast(part, pypto.DT_BF16), "part_$row", row=row)
    pypto.pass_verify_save(tile, "a later/one", cond=row > 0)
    pypto.pass_verify_print("row ", row)


@pytest.mark.slow
def test_tiles_come_in_order_and_cut_to_what_is_valid(x, capsys):
    out = torch.empty_like(x)
    with sim.saved_tiles() as tiles:
        sim.run(doubling(show), x, out)
    assert list(tiles) == ["twice", "part_0", "part_8", "a later/one"]
    expected = {
        "twice": list(out.split(8)),
        "part_0": [out[:8, 16:32].bfloat16()],
        "part_8": [out[8:, 16:32].bfloat16()],
        "a later/one": [out[8:]],
    }
    torch.testing.assert_close(tiles, expected, rtol=0, atol=0)
    assert torch.equal(out, 2 * x)
    assert capsys.readouterr().out == "row 0\nrow 8\n"


@pytest.mark.slow
def test_a_tile_with_ragged_columns():
    @jit
    def flat(
        x: pypto.Tensor[[2, pypto.DYNAMIC], pypto.DT_FP32],
        out: pypto.Tensor[[2, pypto.DYNAMIC], pypto.DT_FP32],
    ):
        pypto.set_vec_tile_shapes(2, 8)
        for at in pypto.loop(0, x.shape[1], 8):
            tile = pypto.view(x, [2, 8], [0, at], valid_shape=[2, (x.shape[1] - at).min(8)])
            pypto.pass_verify_save(tile, "loaded")
            pypto.pass_verify_save(tile + 1.0, "computed")
            pypto.assemble(tile + 1.0, [0, at], out)

    x = torch.randn(2, 11)
    with sim.saved_tiles() as tiles:
        sim.run(flat, x, torch.empty_like(x), engine="graph")
    assert torch.equal(torch.cat(tiles["loaded"], 1), x)
    assert torch.equal(torch.cat(tiles["computed"], 1), x + 1)


@pytest.mark.slow
def test_looking_changes_no_code_and_does_not_run_a_launch_twice(x, capsys):
    def save(tile, row):
        pypto.pass_verify_save(tile, "twice")
        pypto.pass_verify_print(tile)

    kernel = doubling(save)
    sizes = [program_for(KernelCall.bind(k, (x, x))).largest_task for k in (kernel, DOUBLE)]
    assert sizes[0] == sizes[1]
    moved = x.to("npu")
    with sim.saved_tiles() as tiles:
        launched(kernel, moved, moved)
    assert "<3x64xFP32" in capsys.readouterr().out
    launched(kernel, moved, moved)
    assert torch.equal(torch.cat(tiles["twice"]), 2 * x)
    assert torch.equal(moved.cpu(), 4 * x)
    assert capsys.readouterr().out == ""


TAIL = r"'without_the_tail': unwritten output 'out': 192 of the 704 elements .* first at \[8, 0\]"


def test_run_holds_a_kernel_to_the_outputs_that_it_is_given(x):
    out = torch.empty_like(x)
    sim.run(without_the_tail, x, out)
    sim.run(without_the_tail, x[:8], out[:8], outputs=["out"])
    with pytest.raises(RuntimeError, match=TAIL):
        sim.run(without_the_tail, x, out, outputs=["out"])
    for bad in "out", ["result"]:
        with pytest.raises(ValueError, match="outputs must be"):
            sim.run(DOUBLE, x, out.zero_(), outputs=bad)
        assert not out.any()


def test_run_finds_an_output_that_is_never_touched(x):
    others = [torch.empty_like(x) for _ in range(3)]
    with pytest.raises(RuntimeError, match="unwritten output 'after'"):
        sim.run(one_of_three, x, *others)
    with pytest.raises(RuntimeError, match="unwritten output 'before': 704 of"):
        sim.run(one_of_three, x, *others, outputs=["before", "out"])
    with pytest.raises(RuntimeError, match="unwritten output 'out'"):
        sim.run(without_the_tail, x[:3], others[0][:3])
    sim.run(one_of_three, x, *others, outputs=["out"])


def test_outside_an_op_only_new_memory_is_taken_for_an_output(x):
    x = x.to("npu")
    pypto_ops.launch(one_of_three, x, torch.empty_like(x), torch.empty_like(x), x[:1].clone())
    with pytest.raises(RuntimeError, match="unwritten output 'after'"):
        one_of_three(x, *(torch.empty_like(x) for _ in range(3)))


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.flatten().view(11, 64)])
def test_an_op_may_not_return_what_was_not_written(view, x):
    op = op_of(lambda x: view(launched(without_the_tail, x)))
    with pytest.raises(RuntimeError, match=TAIL):
        op(x.to("npu"))
    with pytest.raises(RuntimeError, match=TAIL), pypto_ops.record():
        op(x.to("npu"))
    with capture():
        op(x.to("npu"))


@pytest.mark.parametrize(
    "read",
    [lambda t: t.half().float(), lambda t: t + t.sum(0), lambda t: t.new_ones(3, 64).copy_(t)],
)
def test_nor_compute_with_an_output_of_which_nothing_was_written(read, x):
    with pytest.raises(RuntimeError, match="'out': the host wrapper reads it"):
        op_of(lambda x: read(launched(without_the_tail, x)))(x[:3].to("npu"))


def finished_by_aten(x):
    out = launched(without_the_tail, x)
    torch.mul(x[8:], 2, out=out[8:])
    return out


def finished_by_a_second_launch(x):
    out = launched(without_the_tail, x)
    launched(DOUBLE, x[8:], out[8:])
    return out


def padded(x):
    return launched(without_the_tail, torch.cat([x, x[:8]]))[:11]


def with_idle_tensors(x):
    before, out, after = (torch.empty_like(x) for _ in range(3))
    pypto_ops.launch(one_of_three, x, before, out, after)
    return out


@pytest.mark.parametrize(
    "wrapper", [finished_by_aten, finished_by_a_second_launch, padded, with_idle_tensors]
)
def test_no_false_alarm(wrapper, x):
    x.view(torch.int32)[-1] = -1  # What new memory holds.
    with pypto_ops.record() as calls:
        result = op_of(wrapper)(x.to("npu"))
    torch.testing.assert_close(result.cpu(), 2 * x, equal_nan=True)
    assert calls[0].fallback is None
    assert calls[0].launches >= 1


def test_a_profile_sums_the_launches_of_a_function(x, tmp_path):
    op = op_of(lambda x: launched(DOUBLE, x))
    whole, part = (sim.profile(DOUBLE, each, each) for each in (x, x[:8]))
    assert sim.profile(op, x) == whole

    def program(given):
        given["x"].copy_(op(op(given["x"])))
        op(given["x"][:8])

    before, trace, picture = x.clone(), tmp_path / "trace.json", tmp_path / "timeline.svg"
    found = sim.profile(program, {"x": x}, trace=trace, timeline=picture)
    assert torch.equal(x, before)
    assert (found.launches, found.tasks, found.steps) == (3, 5, 5)
    assert found.cycles == 2 * whole.cycles + part.cycles
    busy = sum(each.vector_utilisation * each.cycles for each in (whole, whole, part))
    assert found.vector_utilisation == pytest.approx(busy / found.cycles)
    assert found.largest_task == whole.largest_task
    events = json.loads(trace.read_text())["traceEvents"]
    times = [event.get("ts", 0) for event in events]
    assert 2 * whole.cycles < max(times) <= found.cycles
    assert picture.stat().st_size


def test_a_profile_tells_of_what_ran_no_kernel(x):
    def declining(x):
        raise pypto_ops.Unsupported("too small")

    op = op_of(declining)
    with pytest.raises(ValueError, match=rf"{op.name} launched no PyPTO kernel \(.*too small"):
        sim.profile(op, x)
    with pytest.warns(RuntimeWarning, match="leaves out calls that ran ATen .*too small"):
        assert sim.profile(lambda x: launched(DOUBLE, op(x)), x).launches == 1
    with pytest.raises(TypeError, match="kernel must be"):
        sim.profile(x)


def test_a_list_kernel_refuses_names_that_it_cannot_use():
    with pytest.raises(ValueError, match="'a b' cannot name"):
        pypto_ops.list_kernel(print, {"a b": Rows})
    with pytest.raises(ValueError, match="two tensors would be named x_0"):
        pypto_ops.list_kernel(print, {"x": [Rows], "x_0": Rows})
