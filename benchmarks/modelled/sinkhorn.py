"""Sinkhorn, against the same maths op by op and against the layout that does not transpose."""

from typing import Any

import pypto
import torch

from benchmarks.modelled.harness import Case, OpByOp, Rival, Sweep, WithConstants, tensor
from pypto_ops.kernels.hyper_connections import sinkhorn
from pypto_ops.kernels.shared.common import jit_options, load_rows
from pypto_ops.npu.launch import launch
from pypto_ops.ops.hyper_connections.sinkhorn import backward_reference, reference

UNTRANSPOSED_TOKENS = 176


def _normalise_last_axes(logits: pypto.Tensor, num_iters: int, eps: float) -> pypto.Tensor:
    pypto.set_vec_tile_shapes(UNTRANSPOSED_TOKENS, 4, 8)
    weights = pypto.exp(logits - pypto.amax(logits, 2, keepdim=True))
    matrix = weights / pypto.sum(weights, 2, keepdim=True) + eps
    for axis in [1] + [2, 1] * (num_iters - 1):
        matrix = matrix / (pypto.sum(matrix, axis, keepdim=True) + eps)
    return matrix


@pypto.frontend.jit(**jit_options())
def _untransposed_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, 4, 4], pypto.DT_FP32),
    out: pypto.Tensor([pypto.DYNAMIC, 4, 4], pypto.DT_FP32),
    num_iters: int,
    eps: float,
):
    pypto.experimental.set_operation_options(combine_axis=True)
    for start in pypto.loop(0, x.shape[0], UNTRANSPOSED_TOKENS):
        logits = load_rows(x, start, UNTRANSPOSED_TOKENS)
        pypto.assemble(_normalise_last_axes(logits, num_iters, eps), [start, 0, 0], out)


def untransposed(x: torch.Tensor, num_iters: int, eps: float) -> None:
    launch(_untransposed_kernel, x, torch.empty_like(x), num_iters, eps)


def forward(tokens: int, *against: Any, size: int = 4, tested: bool = False) -> Case:
    return Case(
        f"sinkhorn fp32 [{tokens}, {size}, {size}]",
        sinkhorn.sinkhorn,
        lambda: (tensor(tokens, size, size), 20, 1e-6),
        against=[OpByOp(reference), *against],
        tested=tested,
    )


def backward(tokens: int, num_iters: int = 20, tested: bool = False) -> Case:
    return Case(
        f"sinkhorn backward fp32 [{tokens}, 4, 4], {num_iters} rounds",
        sinkhorn.sinkhorn_backward,
        lambda: (tensor(tokens, 4, 4), tensor(tokens, 4, 4), num_iters, 1e-6),
        against=[OpByOp(backward_reference)],
        tested=tested,
    )


CASES = [
    forward(1),
    forward(512, tested=True),
    forward(
        8192,
        Rival("untransposed", untransposed, at_most=1 / 25),
        WithConstants("`combine_axis` off", sinkhorn, {"COMBINE_AXIS": False}),
    ),
    backward(512, num_iters=5, tested=True),
    backward(8192),
]

TOKENS = (1, 512, 8192)
SWEEPS = [
    Sweep(sinkhorn, {"BLOCK_ELEMENTS": [1408, 2816, 4096]}, list(map(forward, TOKENS))),
    Sweep(sinkhorn, {"BACKWARD_BLOCK_ELEMENTS": [1024, 1408, 2816]}, list(map(backward, TOKENS))),
]
