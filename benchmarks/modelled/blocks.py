"""A layer of Qwen3-0.6B for one token, on the block ops and on the single ops."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.modelled.harness import Case, bill_of, tensor
from pypto_ops.charges import AtenOp, Bill

HIDDEN, INNER, HEADS, KEY_HEADS, HEAD, KEYS = 1024, 3072, 16, 8, 128, 512
# What ATen moves for a residual add, and for the `cat` that appends to one of the two caches.
ADD_BYTES = 3 * HIDDEN * 2
CAT_BYTES = 2 * KEY_HEADS * KEYS * HEAD * 2

ops = torch.ops.pypto


def _values(*shape: int) -> torch.Tensor:
    return tensor(*shape, dtype=torch.bfloat16)


def _layer(features: int, size: int) -> tuple[Any, ...]:
    return _values(features, size), None, None, None


def _linear(features: int, size: int) -> None:
    ops.linear(_values(1, size), _values(features, size))


def _qkv_block() -> None:
    layers = (part for n in (HEADS, KEY_HEADS, KEY_HEADS) for part in _layer(n * HEAD, HIDDEN))
    tables = (_values(1, 1, HEAD) for _ in range(2))
    caches = (_values(1, KEY_HEADS, KEYS, HEAD) for _ in range(2))
    inputs = _values(1, 1, HIDDEN), _values(HIDDEN), *layers, *tables, *caches
    ops.qkv_block(*inputs, KEYS - 1, _values(HEAD), _values(HEAD))


def _qkv_parts() -> None:
    ops.rms_norm(_values(1, HIDDEN), _values(HIDDEN))
    for heads in (HEADS, KEY_HEADS, KEY_HEADS):
        _linear(heads * HEAD, HIDDEN)
    q, k = (_values(1, heads, HEAD) for heads in (HEADS, KEY_HEADS))
    ops.qk_norm_rope(q, k, *_values(2, HEAD), *_values(2, 1, 1, HEAD))


def _output_block() -> None:
    ops.output_block(_values(1, HEADS * HEAD), _values(1, HIDDEN), *_layer(HIDDEN, HEADS * HEAD))


def _output_parts() -> None:
    _linear(HIDDEN, HEADS * HEAD)


def _mlp_block() -> None:
    layers = *_layer(INNER, HIDDEN), *_layer(INNER, HIDDEN), *_layer(HIDDEN, INNER)
    ops.mlp_block(_values(1, HIDDEN), _values(HIDDEN), *layers)


def _mlp_parts() -> None:
    ops.rms_norm(_values(1, HIDDEN), _values(HIDDEN))
    _linear(INNER, HIDDEN)
    _linear(INNER, HIDDEN)
    ops.swiglu(_values(1, INNER), _values(1, INNER))
    _linear(HIDDEN, INNER)


@dataclass(frozen=True)
class SingleOps:
    """Our kernels for the parts, and the bytes that each op which is left to ATen moves."""

    parts: Callable[[], Any]
    aten_bytes: list[int]
    at_most: float | None = 1
    name: str = "single ops"

    def bill(self, case: Case) -> Bill:
        return bill_of(self.parts) + Bill(aten=Counter(map(AtenOp, self.aten_bytes)))


def case(name: str, function: Callable[[], Any], against: SingleOps, tested: bool = False) -> Case:
    return Case(f"{name} bf16, Qwen3-0.6B, 1 token", function, tuple, [against], tested)


CASES = [
    case("qkv_block", _qkv_block, SingleOps(_qkv_parts, [CAT_BYTES] * 2)),
    case("output_block", _output_block, SingleOps(_output_parts, [ADD_BYTES]), tested=True),
    case("mlp_block", _mlp_block, SingleOps(_mlp_parts, [ADD_BYTES])),
]
