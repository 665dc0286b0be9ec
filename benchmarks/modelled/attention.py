"""Attention with Qwen3-0.6B's heads of 128, against the same maths op by op."""

from typing import Any

import torch

from benchmarks.modelled.harness import Case, OpByOp, Published, Sweep, tensor
from pypto_ops.kernels import attention, attention_decode
from pypto_ops.kernels._decoding import MOST_SPANS, Split
from pypto_ops.kernels._prefill import Block

SIZE = 128
# PyPTO 0.2.0's models/glm_v4_5/glm_attention.py, by the number of keys. It takes one key head, so
# it was given our 8 as sequences, each with 2 query heads and blocks of 128.
VENDOR = {
    keys: Published("the vendor's paged kernel", count, at_most=1)
    for keys, count in {512: 66_880, 8192: 237_309}.items()
}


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
        against=[OpByOp(plain, at_most=0.5 if queries > 1 else 1), *against],
        tested=tested,
    )


DECODE = [case(1, 512, VENDOR[512]), case(1, 2048), case(1, 8192, VENDOR[8192])]
PREFILL = [case(512, 512)]  # Longer prompts take minutes to model.
CASES = [case(1, 512, heads=2, tested=True), *DECODE, *PREFILL]

SPLITS = [(*attention_decode.SPLITS[:-1], Split(keys, MOST_SPANS)) for keys in (2048, 3072, 4096)]
PREFILL_BLOCKS = [Block(128, 512, 4), Block(256, 256, 4), Block(256, 512, 2), Block(256, 512, 4)]
SWEEPS = [
    Sweep(attention_decode, {"SPLITS": SPLITS}, DECODE[-1:]),
    Sweep(attention, {"PREFILL_BLOCK": PREFILL_BLOCKS}, PREFILL),
]
