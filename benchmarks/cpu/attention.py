"""attention, with Qwen3-0.6B's 16 query heads and 8 key heads of 128, or Qwen3.5-0.8B's."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

import pypto_ops  # noqa: F401
from benchmarks.cpu.harness import OURS, Case, Run, growth

Heads = tuple[int, int, int]  # Of the query, of the key, and their size.
QWEN3 = HEADS, KEY_HEADS, SIZE = 16, 8, 128
QWEN3_5 = 8, 2, 256
ONE_HEAD = 1, 1, 64
DOCUMENT = 512
PEER, PER_DOCUMENT, SEPARATE = "SDPA", "SDPA on each", "ours on each"
PLAIN = "ours on plain inputs"
# A factor on the queries, and a bias from the positions of query and key.
SHARP: dict[str, tuple[int, Callable[[torch.Tensor, torch.Tensor], torch.Tensor | None]]] = {
    "queries times 30": (30, lambda query, key: None),
    "an ALiBi bias": (1, lambda query, key: (query - key).abs() * -0.25),
    "-95 on half the keys": (1, lambda query, key: key % 2 * -95),
}

_ours = partial(torch.ops.pypto.attention, is_causal=True)
_sdpa = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)


def setup(queries: int, keys: int, dtype: torch.dtype) -> dict[str, Run]:
    query = torch.randn(1, queries, HEADS, SIZE, dtype=dtype).transpose(1, 2)
    key, value = torch.randn(2, 1, KEY_HEADS, keys, SIZE, dtype=dtype)
    runs: dict[str, Run] = {
        OURS: partial(_ours, query, key, value, is_causal=queries > 1),
        PEER: partial(_sdpa, query, key, value, is_causal=queries > 1),
    }
    if queries == 1:
        rows = query.view(1, KEY_HEADS, -1, SIZE)
        runs["SDPA with groups as rows"] = partial(F.scaled_dot_product_attention, rows, key, value)
    return runs


def _step(function: Callable[..., torch.Tensor], inputs: list[torch.Tensor]) -> object:
    result = function(*inputs)
    return torch.autograd.grad(result, inputs, inputs[0]) if result.requires_grad else result


def _projections(
    tokens: int, dtype: torch.dtype, backward: bool, heads: Heads = QWEN3
) -> list[torch.Tensor]:
    """Query, key and value as a model has them, with the heads of a token side by side."""
    count, key_count, size = heads
    tensors = (torch.randn(1, tokens, n, size, dtype=dtype) for n in (count, key_count, key_count))
    return [tensor.transpose(1, 2).requires_grad_(backward) for tensor in tensors]


def training(tokens: int, dtype: torch.dtype, heads: Heads) -> dict[str, Run]:
    inputs = _projections(tokens, dtype, True, heads)
    return {OURS: partial(_step, _ours, inputs), PEER: partial(_step, _sdpa, inputs)}


def sharp(kind: str) -> dict[str, Run]:
    """Inputs that give many subnormal weights, and the same call on inputs that give none."""
    factor, bias_at = SHARP[kind]
    place = torch.arange(2048.0)
    bias = bias_at(place[:, None], place[None])
    query, key, value = _projections(len(place), torch.float32, False, ONE_HEAD)

    def call(function: Callable[..., torch.Tensor], factor: int, bias: torch.Tensor | None) -> Run:
        inputs = [each.requires_grad_() for each in (query * factor, key, value)]
        return partial(_step, lambda *each: function(*each, bias, is_causal=False), inputs)

    return {
        OURS: call(_ours, factor, bias),
        PLAIN: call(_ours, 1, None if bias is None else torch.zeros_like(bias)),
        PEER: call(_sdpa, factor, bias),
    }


def _packed_call(documents: int, tokens: int, dtype: torch.dtype, backward: bool) -> Run:
    function = partial(_ours, offsets=torch.arange(documents + 1) * tokens)
    return partial(_step, function, _projections(documents * tokens, dtype, backward))


def packed(documents: int, dtype: torch.dtype, backward: bool, masked: bool) -> dict[str, Run]:
    """The separate calls have tensors of their own, and nothing joins their results."""
    apart = [_projections(DOCUMENT, dtype, backward) for _ in range(documents)]
    runs = {
        OURS: _packed_call(documents, DOCUMENT, dtype, backward),
        SEPARATE: lambda: [_step(_ours, inputs) for inputs in apart],
        PER_DOCUMENT: lambda: [_step(_sdpa, inputs) for inputs in apart],
    }
    if masked:
        mask = torch.block_diag(*[torch.ones(DOCUMENT, DOCUMENT, dtype=torch.bool)] * documents)
        function = partial(_sdpa, attn_mask=mask.tril(), is_causal=False)
        inputs = _projections(documents * DOCUMENT, dtype, backward)
        runs["SDPA with a block mask"] = partial(_step, function, inputs)
    return runs


def cases() -> Iterator[Case]:
    for label, dtype in ("bf16", torch.bfloat16), ("fp32", torch.float32):
        name = f"`attention` {label}"
        for keys in 512, 5120:
            yield Case(
                f"{name}, 1 query, {keys} keys", partial(setup, 1, keys, dtype), {PEER: None}, 7
            )
        name += ", 512 tokens, causal"
        yield Case(name, partial(setup, 512, 512, dtype), {PEER: None}, 5)
        for tokens, heads in (512, QWEN3), (2048, QWEN3), (512, QWEN3_5), (2048, QWEN3_5):
            wide = "" if heads == QWEN3 else ", 8 heads of 256"
            name = f"`attention` {label}{wide}, {tokens} tokens, causal, with backward"
            yield Case(name, partial(training, tokens, dtype, heads), {PEER: 1}, 5)
        name = f"`attention` {label}, 16 documents of {DOCUMENT}"
        targets = {SEPARATE: 1 / 1.15, PER_DOCUMENT: 1}
        # The block mask takes many seconds a call, so only one case has it.
        yield Case(name, partial(packed, 16, dtype, False, label == "bf16"), targets, 3)
        yield Case(f"{name}, with backward", partial(packed, 16, dtype, True, False), targets, 3)
    for kind in SHARP:
        name = f"`attention` fp32, 1 head of 64, 2048 tokens, {kind}, with backward"
        yield Case(name, partial(sharp, kind), {PEER: 1, PLAIN: 1 / 1.1}, 5)
    call = partial(_packed_call, tokens=64, dtype=torch.bfloat16, backward=True)
    yield growth("`attention` bf16, 100 documents of 64, with backward", call, 100)
