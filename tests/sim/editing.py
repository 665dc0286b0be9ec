"""A small kernel, and a way to run generated code as a faulty compiler might have written it."""

import torch

from pypto_ops._extras import require
from pypto_ops.npu.call import KernelCall
from pypto_ops.sim._code import runner
from pypto_ops.sim._program import Program, program_for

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


def launch_edited(folder, edit, kernel, *args):
    call = KernelCall.bind(kernel, args)
    program, edited = program_for(call), Program(kernel.__name__, folder)
    edited.control.write_bytes(program.control.read_bytes())
    (folder / "tasks.cpp").write_text(edit(program.source))
    runner.launch(call, edited)


def run_edited(folder, edit):
    x, out = torch.zeros(2, ROWS, WIDTH)
    launch_edited(folder, edit, copy_rows, x, plan((0, 0)), out)
    return out
