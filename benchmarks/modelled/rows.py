"""The norms, RoPE and SwiGLU in bf16 at Qwen3-0.6B's shapes.

Op by op means transformers' formula for a forward, and our reference for a backward.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.cpu import rows as formulas
from benchmarks.modelled.harness import Case, Copy, OpByOp, Sweep, WithConstants, tensor
from pypto_ops.core.op import OPS
from pypto_ops.kernels.norms import _rows, qk_norm_rope, rms_norm, rope
from pypto_ops.kernels.pointwise import swiglu

ops = torch.ops.pypto
TOKENS = (1, 512, 8192)
# The others, and every backward but SwiGLU's, are bound by arithmetic in fp32.
STREAMING = ("rms_norm", "add_rms_norm", "gated_rms_norm", "swiglu")
NO_COMBINE_AXIS = WithConstants("`combine_axis` off", _rows, {"COMBINE_AXIS": False})

Maths = Callable[..., Any]


def _shapes(formula: Maths, tokens: int) -> list[tuple[int, ...]]:
    return formulas.shapes(tokens)[formula]


def _inputs(formula: Maths, tokens: int) -> list[torch.Tensor]:
    return [tensor(*shape, dtype=torch.bfloat16) for shape in _shapes(formula, tokens)]


def forward(formula: Maths, tokens: int) -> Case:
    name = formula.__name__
    against: list[Any] = [OpByOp(formula), Copy.for_tokens(tokens, memory_bound=name in STREAMING)]
    if tokens == 512 and "norm" in name:
        against.append(NO_COMBINE_AXIS)
    return Case(
        f"{name} bf16 {list(_shapes(formula, tokens)[0])}",
        getattr(ops, name),
        lambda: _inputs(formula, tokens),
        against,
        tested=tokens == 512,
    )


def backward(formula: Maths, tokens: int = 512) -> Case:
    name = formula.__name__
    op, backward_op = (OPS[getattr(ops, n).default] for n in (name, f"_{name}_backward"))

    def arguments() -> tuple[Any, ...]:
        args = op.with_defaults(tuple(_inputs(formula, tokens)))
        grads = map(torch.empty_like, args[: len(op.overload._schema.returns)])
        return *grads, *args

    return Case(
        f"{name} backward bf16 {list(_shapes(formula, tokens)[0])}",
        backward_op,
        arguments,
        [OpByOp(backward_op.reference), Copy.for_tokens(tokens, memory_bound=name == "swiglu")],
        tested=True,
    )


# RoPE's backward is its forward kernel.
FORWARD = list(formulas.shapes(1))
BACKWARD = [formula for formula in FORWARD if formula is not formulas.rope]
CASES = [
    *(forward(formula, tokens) for formula in FORWARD for tokens in TOKENS),
    *(backward(formula) for formula in BACKWARD),
]


def _at_each_length(formula: Maths) -> list[Case]:
    return [forward(formula, tokens) for tokens in TOKENS]


_GROUPS: dict[str, Sequence[int]] = {"TILES_PER_TASK": [4, 8]}
_BACKWARD_TILES: dict[str, Sequence[int]] = {"BACKWARD_TILE_ELEMENTS": [4096, 8192, 11264]}
SWEEPS = [
    Sweep(
        rms_norm, {"TILE_ELEMENTS": [8192, 11264], **_GROUPS}, _at_each_length(formulas.rms_norm)
    ),
    Sweep(rope, {"TILE_ELEMENTS": [8192, 12288], **_GROUPS}, _at_each_length(formulas.rope)),
    Sweep(swiglu, {"TILE_ELEMENTS": [8192, 11264]}, _at_each_length(formulas.swiglu)),
    Sweep(
        qk_norm_rope,
        {"TILE_ELEMENTS": [8192, 12288], **_GROUPS},
        _at_each_length(formulas.qk_norm_rope),
    ),
    Sweep(rms_norm, _BACKWARD_TILES, list(map(backward, BACKWARD[:3]))),
    Sweep(qk_norm_rope, _BACKWARD_TILES, [backward(formulas.qk_norm_rope)]),
    Sweep(swiglu, _BACKWARD_TILES, [backward(formulas.swiglu)]),
]
