"""Kernels that a card would get wrong, and what the code engine says of them."""

import contextlib
import socket

import pytest
import torch

from pypto_ops import sim
from pypto_ops._extras import require
from pypto_ops.npu.call import KernelCall
from pypto_ops.sim._code import runner
from pypto_ops.sim._program import Program, program_for
from pypto_ops.sim._runner import Depth, Runner

pypto = require("pypto")
ROWS, WIDTH = 8, 64


@pypto.frontend.jit
def copy_rows(
    x: pypto.Tensor([pypto.DYNAMIC, WIDTH], pypto.DT_FP32),
    plan: pypto.Tensor([pypto.DYNAMIC, 2], pypto.DT_INT32),
    out: pypto.Tensor([pypto.DYNAMIC, WIDTH], pypto.DT_FP32),
):
    """Each row of ``plan`` names a first row to read, and one to write."""
    pypto.set_vec_tile_shapes(ROWS, WIDTH)
    for step in pypto.loop(plan.shape[0]):
        part = pypto.view(x, [ROWS, WIDTH], [plan[step, 0], 0], valid_shape=[ROWS, WIDTH])
        pypto.assemble(part + 1.0, [plan[step, 1], 0], out)


def plan(*steps):
    return torch.tensor(steps, dtype=torch.int32)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([(0, 0), (8, 9)], "out-of-bounds write to 'out': bytes 2304 to 4352 of 4096"),
        ([(0, -1)], "out-of-bounds write to 'out': bytes -256 to"),
        ([(9, 0)], "out-of-bounds read of 'x'"),
        ([(0, 2**20)], "out-of-bounds write to 'out'"),
    ],
)
def test_an_overrun_raises_and_writes_nothing(steps, message):
    memory = torch.zeros(4, 16, WIDTH)  # The overrun would land in a tensor of the caller's.
    with pytest.raises(RuntimeError, match=f"kernel 'copy_rows': {message}"):
        sim.run(copy_rows, memory[1], plan(*steps), memory[2])
    assert not memory.any()
    sim.run(copy_rows, memory[1], plan((0, 0), (8, 8)), memory[2])
    assert memory.sum((1, 2)).tolist() == [0, 0, 16 * WIDTH, 0]


def test_aliasing_is_real():
    x = torch.zeros(24, WIDTH)
    sim.run(copy_rows, x, plan((0, 0), (8, 8)), x)
    assert x[:, 0].tolist() == [1] * 16 + [0] * 8
    with pytest.raises(RuntimeError, match="race on 'x' and 'out': one task reads bytes that"):
        sim.run(copy_rows, x[:16], plan((0, 0), (8, 8)), x[8:])


def test_two_outputs_in_one_place_race():
    @pypto.frontend.jit
    def twice(x: pypto.Tensor(), first: pypto.Tensor(), second: pypto.Tensor()):
        pypto.set_vec_tile_shapes(ROWS, WIDTH)
        for _ in pypto.loop(1):
            first[:] = x + 1.0
        for _ in pypto.loop(1):
            second[:] = x + 2.0

    x, out = torch.zeros(ROWS, WIDTH), torch.zeros(2 * ROWS, WIDTH)
    sim.run(twice, x, out[:ROWS], out[ROWS:])
    with pytest.raises(RuntimeError, match="race on 'first' and 'second': two tasks write"):
        sim.run(twice, x, out[:ROWS], out[ROWS - 1 : -1])


def test_a_long_launch_runs_each_batch_of_tasks_with_its_own_arguments():
    steps = 3000
    x, out = torch.randn(2, steps * ROWS, WIDTH)
    order = torch.randperm(steps, dtype=torch.int32)
    sim.run(copy_rows, x, torch.stack([order, torch.arange(steps).int()], 1) * ROWS, out)
    assert torch.equal(out, x.view(steps, -1)[order].view_as(x) + 1)


def test_control_flow_that_reads_past_an_argument_raises():
    @pypto.frontend.jit
    def count(limits: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_vec_tile_shapes(1, WIDTH)
        for row in pypto.loop(limits[limits.shape[0]]):
            pypto.assemble(pypto.full([1, WIDTH], 1.0, pypto.DT_FP32), [row, 0], out)

    with pytest.raises(RuntimeError, match="out-of-bounds scalar access to 'limits'"):
        sim.run(count, torch.ones(4, dtype=torch.int32)[:3], torch.zeros(1, WIDTH))


def run_edited(tmp_path, edit):
    """Runs `copy_rows` as a faulty compiler might have written it."""
    x, out = torch.zeros(2, ROWS, WIDTH)
    call = KernelCall.bind(copy_rows, (x, plan((0, 0)), out))
    program, edited = program_for(call), Program("copy_rows", tmp_path)
    edited.control.write_bytes(program.control.read_bytes())
    (tmp_path / "tasks.cpp").write_text(edit(program.source))
    runner.launch(call, edited)
    return out


@pytest.mark.parametrize(
    ("offset", "message"),
    [
        (4, "misaligned address: offset 4 of the vector buffer"),
        (191 << 10, "out-of-bounds access on chip: 2048 bytes at offset 195584 of the vector"),
    ],
)
def test_a_bad_address_on_chip_raises(offset, message, tmp_path):
    with pytest.raises(RuntimeError, match=f"kernel 'copy_rows': {message}"):
        run_edited(tmp_path, lambda source: source.replace("get_imm(0x0)", f"get_imm({offset})"))


def test_memory_on_chip_starts_as_nan(tmp_path):
    assert (run_edited(tmp_path, str) == 1).all()
    assert run_edited(tmp_path, lambda source: source.replace("\nTLoad", "\n//")).isnan().all()


def test_a_launch_of_no_steps_does_not_disturb_the_next():
    @pypto.frontend.jit
    def fill(count: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_vec_tile_shapes(1, WIDTH)
        for row in pypto.loop(count[0]):
            pypto.assemble(pypto.full([1, WIDTH], 1.0, pypto.DT_FP32), [row, 0], out)

    for count in 3, 0, 2, 0, 0, 4:
        out = torch.zeros(4, WIDTH)
        sim.run(fill, torch.tensor([count], dtype=torch.int32), out, engine="code")
        assert out.sum() == count * WIDTH


def test_a_default_socket_timeout_does_not_reach_the_runner():
    call = KernelCall.bind(copy_rows, (torch.zeros(8, WIDTH), plan((0, 0)), torch.zeros(8, WIDTH)))
    program = program_for(call)
    socket.setdefaulttimeout(1e-6)
    try:
        fresh = Runner()
    finally:
        socket.setdefaulttimeout(None)
    with contextlib.closing(fresh):
        fresh.launch(call, program, Depth.VALUES)
    assert (call.tensors[2] == 1).all()
