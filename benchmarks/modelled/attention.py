"""Attention with Qwen3-0.6B's heads of 128, against the same maths op by op."""

from typing import Any

import torch

from benchmarks.modelled.harness import Case, OpByOp, Sweep, WithConstants, tensor
from pypto_ops.kernels import attention
from pypto_ops.kernels.attention import Block

SIZE = 128


def plain(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: None,
    is_causal: bool,
    scale: float,
) -> torch.Tensor:
    """Leaner than the reference: it widens nothing, and has no care for rows that see no key."""
    batch, heads, queries, _ = query.shape
    scores = query.reshape(batch, key.shape[1], -1, SIZE) @ key.mT * scale
    if is_causal:
        scores = scores + scores.new_empty(scores.shape[2:])
    return (scores.softmax(-1) @ value).view(batch, heads, queries, SIZE)


def case(queries: int, keys: int, *against: Any, heads: int = 16, tested: bool = False) -> Case:
    def arguments() -> tuple[Any, ...]:
        query = tensor(1, queries, heads, SIZE, dtype=torch.bfloat16).transpose(1, 2)
        key, value = (tensor(1, heads // 2, keys, SIZE, dtype=torch.bfloat16) for _ in range(2))
        return query, key, value, None, queries > 1, SIZE**-0.5

    length = f"{keys} tokens, causal" if queries > 1 else f"1 query, {keys} keys"
    return Case(
        f"attention bf16, {heads} heads, {length}",
        attention.attention,
        arguments,
        against=[OpByOp(plain), *against],
        tested=tested,
    )


UNCOMBINED = WithConstants("`combine_axis` off", attention, {"COMBINE_AXIS": False})
DECODE = [case(1, 512, UNCOMBINED), case(1, 8192)]
PREFILL = [case(512, 512)]  # Longer prompts take minutes to model.
CASES = [case(1, 512, heads=2, tested=True), *DECODE, *PREFILL]

DECODE_BLOCKS = [Block(8, 512, 1), Block(8, 1024, 1)]
PREFILL_BLOCKS = [Block(128, 512, 4), Block(256, 256, 4), Block(256, 512, 2), Block(256, 512, 4)]
SWEEPS = [
    Sweep(attention, {"DECODE_BLOCK": DECODE_BLOCKS}, DECODE),
    Sweep(attention, {"PREFILL_BLOCK": PREFILL_BLOCKS}, PREFILL),
]
