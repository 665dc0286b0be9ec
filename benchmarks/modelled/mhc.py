"""mhc_pre and mhc_post on 4 bf16 streams, against the same maths op by op."""

from dataclasses import replace

import torch

from benchmarks.modelled.harness import Case, Copy, OpByOp, Sweep, WithConstants, tensor
from pypto_ops.core.op import OPS, tensors_in
from pypto_ops.kernels.hyper_connections import _mhc, mhc_post, mhc_pre

COMBINE_AXIS_OFF = [WithConstants("`combine_axis` off", _mhc, {"COMBINE_AXIS": False})]


def pre(tokens: int, hidden: int = 4096, tested: bool = False, rounds: int = 20) -> Case:
    def arguments() -> tuple[object, ...]:
        streams = tensor(tokens, 4, hidden, dtype=torch.bfloat16)
        return streams, tensor(24, 4 * hidden), tensor(24), tensor(3), rounds, 1e-6, 1e-6

    return Case(
        f"mhc_pre bf16 [{tokens}, 4, {hidden}]" + ("" if rounds == 20 else f", {rounds} rounds"),
        mhc_pre.mhc_pre,
        arguments,
        against=[
            OpByOp(OPS[torch.ops.pypto.mhc_pre.default].reference, at_most=1 / 3),
            *COMBINE_AXIS_OFF * (tokens == 512),
        ],
        tested=tested,
    )


def post(tokens: int, hidden: int = 4096, tested: bool = False) -> Case:
    def arguments() -> tuple[object, ...]:
        x = tensor(tokens, hidden, dtype=torch.bfloat16)
        streams = tensor(tokens, 4, hidden, dtype=torch.bfloat16)
        return x, streams, tensor(tokens, 4), tensor(tokens, 4, 4)

    return Case(
        f"mhc_post bf16 [{tokens}, 4, {hidden}]",
        mhc_post.mhc_post,
        arguments,
        against=[
            OpByOp(OPS[torch.ops.pypto.mhc_post.default].reference),
            Copy(),
            *COMBINE_AXIS_OFF * (tokens == 512),
        ],
        tested=tested,
    )


def backward(forward: Case) -> Case:
    name, _, shape = forward.name.partition(" ")
    op, backward_op = (
        OPS[getattr(torch.ops.pypto, n).default] for n in (name, f"_{name}_backward")
    )

    def arguments() -> tuple[object, ...]:
        args = forward.arguments()
        return *tensors_in(op.fake(*args)), *args

    return Case(f"{name} backward {shape}", backward_op, arguments, [OpByOp(backward_op.reference)])


PRE = [pre(1, tested=True), pre(512), pre(8192, hidden=256)]
POST = [post(1, tested=True), post(512), post(8192, hidden=256)]
BACKWARD = [backward(case) for case in (*PRE[1:], *POST[1:])]
SMALL_BACKWARD = [backward(case) for case in (pre(16, hidden=8, rounds=3), post(16, hidden=256))]
CASES = [
    *PRE,
    *POST,
    *BACKWARD,
    *(replace(case, against=(), tested=True) for case in SMALL_BACKWARD),
]

SWEEPS = [
    Sweep(mhc_pre, {"LONG_STEP": [64, 128]}, PRE),
    Sweep(mhc_pre, {"WIDTH_PER_TASK": [512, 1024, 2048]}, PRE),
    Sweep(mhc_pre, {"CUBE_TASK_WIDTH": [2048, 4096, 8192]}, PRE),
    Sweep(mhc_post, {"TILES_PER_TASK": [4, 8]}, POST),
]
