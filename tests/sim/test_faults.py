"""Kernels that a card would get wrong, and what the code engine says of them."""

import contextlib
import re
import socket

import pytest
import torch

from pypto_ops import sim
from pypto_ops._extras import require
from pypto_ops.npu.call import KernelCall
from pypto_ops.npu.launch import capture
from pypto_ops.sim import _rules
from pypto_ops.sim._code import rehearse
from pypto_ops.sim._program import program_for
from pypto_ops.sim._runner import Depth, Runner

from .editing import ROWS, WIDTH, copy_rows, launch_edited, plan, run_edited

pypto = require("pypto")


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


@pypto.frontend.jit
def product(
    x: pypto.Tensor([pypto.DYNAMIC, WIDTH], pypto.DT_FP32),
    weight: pypto.Tensor([16, WIDTH], pypto.DT_FP32),
    out: pypto.Tensor([pypto.DYNAMIC, 16], pypto.DT_FP32),
):
    pypto.set_cube_tile_shapes([16, 16], [WIDTH, WIDTH], [16, 16])
    for _ in pypto.loop(1):
        rows = pypto.view(x, [16, WIDTH], [0, 0], valid_shape=[x.shape[0], WIDTH])
        pypto.assemble(pypto.matmul(rows, weight, pypto.DT_FP32, b_trans=True), [0, 0], out)


@pytest.mark.parametrize(
    "run", [sim.run, lambda kernel, *args: rehearse(KernelCall.bind(kernel, args))]
)
def test_a_cube_load_reads_its_whole_tile(run):
    memory, weight, out = torch.ones(17, WIDTH), torch.ones(16, WIDTH), torch.zeros(3, 16)
    run(product, memory[1:4], weight, out)
    assert (out == (WIDTH if run is sim.run else 0)).all()
    with pytest.raises(
        RuntimeError, match=r"read of 'x': .* 16 rows .* 256 bytes past the storage"
    ):
        run(product, memory[2:5], weight, out)


def test_a_rehearsal_follows_indices_and_writes_no_values():
    x, out = torch.ones(16, WIDTH), torch.zeros(16, WIDTH)
    assert rehearse(KernelCall.bind(copy_rows, (x, plan((0, 0), (8, 8)), out))).steps == 2
    assert not out.any()
    with pytest.raises(RuntimeError, match="out-of-bounds write to 'out'"):
        rehearse(KernelCall.bind(copy_rows, (x, plan((0, 9)), out)))


@pytest.mark.parametrize("place", ["-1", "8 * 64"])
def test_scalar_code_that_leaves_a_tensor_raises(place, tmp_path):
    x, out = torch.zeros(ROWS, WIDTH), torch.zeros(ROWS, WIDTH)

    def edit(source):
        tensor = re.search(r"^TLoad\(\w+, (\w+)", source, re.MULTILINE)[1]
        return source.replace("\nTLoad", f"\nfloat stray = {tensor}.GetAddr()[{place}];\nTLoad")

    with pytest.raises(RuntimeError, match="out-of-bounds scalar access to 'x'"):
        launch_edited(tmp_path, edit, copy_rows, x, plan((0, 0)), out)


def test_a_task_that_mixes_vector_and_cube_work_is_refused():
    """PyPTO refuses a kernel that asks for one, but its passes can still merge two such tasks."""
    x = torch.ones(16, WIDTH)
    call = KernelCall.bind(product, (x, x, torch.ones(16, 16)))
    cube, vector = (
        program_for(c).source for c in (call, KernelCall.bind(copy_rows, (x, plan((0, 0)), x)))
    )
    _rules.check_source(call, cube + vector)
    with pytest.raises(RuntimeError, match="kernel 'product': mixed task"):
        _rules.check_source(call, cube + vector.replace(_rules.TASK_START, ""))


@pytest.mark.parametrize(
    ("limit", "message"),
    [("TASK_OPERATIONS", "task too large"), ("WORKSPACE_LIMIT", "workspace too large")],
)
def test_the_limits_bind_every_launch_of_our_kernels(limit, message, npu, monkeypatch):
    x = torch.ones(1, 2, 40, 16, device=npu)
    with capture() as calls:
        torch.ops.pypto.attention(x, x, x)
    monkeypatch.setattr(_rules, limit, 2)
    with pytest.raises(RuntimeError, match=f"kernel 'attention_kernel': {message}"):
        sim.run(calls[0].kernel, *calls[0].tensors)
    out = torch.zeros(ROWS, WIDTH)
    sim.run(copy_rows, out.clone(), plan((0, 0)), out)  # A user's kernel has no such limit.
    assert (out == 1).all()
