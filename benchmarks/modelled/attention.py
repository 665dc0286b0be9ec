"""Attention against the same maths op by op, with Qwen3-0.6B's heads unless a model is named."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks.modelled.harness import Case, OpByOp, Published, Rival, Sweep, tensor
from pypto_ops.charges import Bill
from pypto_ops.kernels.attention import attention, attention_backward, attention_decode
from pypto_ops.kernels.attention._decoding import MOST_SPANS, Split
from pypto_ops.kernels.attention._prefill import PrefillBlock

SIZE = 128
DOCUMENT = 512  # Much longer ones take minutes to model.
RAGGED = 500  # The last tiles of so many tokens pass the tensors' ends, and are staged.
# PyPTO 0.2.0's models/glm_v4_5/glm_attention.py, by the number of keys. It takes one key head, so
# it was given our 8 as sequences, each with 2 query heads and blocks of 128.
VENDOR = {
    keys: Published("the vendor's paged kernel", count, at_most=1)
    for keys, count in {512: 66_880, 8192: 237_309}.items()
}


@dataclass(frozen=True)
class Model:
    """One kind of attention layer of a published model."""

    name: str
    heads: int
    key_heads: int
    size: int
    window: int | None = None
    has_sinks: bool = False
    softcap: float | None = None

    def __str__(self) -> str:
        return f"{self.name}'s heads" + (f", window {self.window}" if self.window else "")

    def tensors(self, batch: int, queries: int, keys: int) -> list[torch.Tensor | None]:
        """Query, key, value and sinks. A step's keys lie in a cache, and a prompt's by token."""
        bf16 = partial(tensor, dtype=torch.bfloat16)
        query = bf16(batch, queries, self.heads, self.size).transpose(1, 2)
        if queries == 1:
            caches = [bf16(batch, self.key_heads, keys, self.size) for _ in range(2)]
        else:
            caches = [
                bf16(batch, keys, self.key_heads, self.size).transpose(1, 2) for _ in range(2)
            ]
        return [query, *caches, bf16(self.heads) if self.has_sinks else None]


MISTRAL = Model("Mistral-7B", 32, 8, 128, window=4096)
GEMMA_2 = Model("Gemma-2-2B", 8, 4, 256, window=4096, softcap=50.0)
GEMMA_3 = Model("Gemma-3-1B", 4, 1, 256, window=512)
GPT_OSS = Model("gpt-oss", 64, 8, 64, window=128, has_sinks=True)


# No window, no sinks and no soft cap.
UNSCORED = None, None, None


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


def plain_backward(
    grad: torch.Tensor, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any
) -> tuple[torch.Tensor, ...]:
    """What autograd would run for `plain`, given the weights that it kept."""
    grad, query = (each.reshape(1, key.shape[1], -1, SIZE) for each in (grad, query))
    weights = query.new_empty(*query.shape[:3], key.shape[2])
    scores = torch._softmax_backward_data(grad @ value.mT, weights, -1, weights.dtype) * SIZE**-0.5
    return scores @ key, scores.mT @ query, weights.mT @ grad


def plain_scored(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *options: Any) -> Any:
    """As `plain`, with a mask for the window, and with sinks or a cap."""
    *_, sinks, softcap = options
    scores = query.reshape(1, key.shape[1], -1, query.shape[3]) @ key.mT * 0.125
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    scores = scores + scores.new_empty(scores.shape[2:])
    if sinks is not None:
        scores = torch.cat([scores, scores.new_empty(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., : key.shape[2]] @ value


def by_token(heads: int, tokens: int) -> torch.Tensor:
    return tensor(1, tokens, heads, SIZE, dtype=torch.bfloat16).transpose(1, 2)


def forward_arguments(queries: int, keys: int, heads: int) -> tuple[Any, ...]:
    key, value = (tensor(1, heads // 2, keys, SIZE, dtype=torch.bfloat16) for _ in range(2))
    return by_token(heads, queries), key, value, None, queries > 1, SIZE**-0.5


def backward_arguments(tokens: int, heads: int) -> tuple[Any, ...]:
    kept = by_token(heads, tokens), tensor(1, heads, tokens), tensor(1, heads, tokens)
    return by_token(heads, tokens), *forward_arguments(tokens, tokens, heads), *kept


def forward(queries: int, keys: int, *against: Any, heads: int = 16, tested: bool = False) -> Case:
    length = f"{keys} tokens, causal" if queries > 1 else f"1 query, {keys} keys"
    return Case(
        f"attention bf16, {heads} heads, {length}",
        attention.attention,
        partial(forward_arguments, queries, keys, heads),
        against=[OpByOp(plain, at_most=0.5 if queries > 1 else 1), *against],
        tested=tested,
    )


def backward(tokens: int, heads: int = 16, tested: bool = False) -> Case:
    return Case(
        f"attention backward bf16, {heads} heads, {tokens} tokens, causal",
        attention_backward.attention_backward,
        lambda: (*backward_arguments(tokens, heads), None, *UNSCORED),
        against=[] if tested else [OpByOp(plain_backward, at_most=1)],
        tested=tested,
    )


def scored(model: Model, tokens: int, *against: Any) -> Case:
    def arguments() -> tuple[Any, ...]:
        *heads, sinks = model.tensors(1, tokens, tokens)
        return *heads, None, True, None, None, model.window, sinks, model.softcap

    return Case(
        f"attention bf16, {model}, {tokens} tokens", attention.attention, arguments, against
    )


def vendors_backward() -> Case:
    """The vendor's kernels have no causal mask, and a key head for each head."""

    def arguments() -> tuple[Any, ...]:
        grad, query, key, value, out = (by_token(8, 1024) for _ in range(5))
        kept = tensor(2, 1, 8, 1024)
        return grad, query, key, value, None, False, None, out, *kept, None, *UNSCORED

    # ./README.md says how these were counted.
    against = [
        Published("the vendor's, in two passes", 1_672_146, at_most=1),
        Published("the vendor's, in one pass", 340_049, at_most=1),
    ]
    name = "attention backward bf16, 8 heads, 1024 tokens"
    return Case(name, attention_backward.attention_backward, arguments, against)


@dataclass(frozen=True)
class Separate:
    """A call for each of ``documents`` of one length."""

    each: Case
    documents: int
    name: str = "separate calls"
    at_most: float = 1.15

    def bill(self, case: Case) -> Bill:
        return sum([self.each.bill()] * self.documents, Bill())


def packed(each: Case, arguments: Callable[[int], Sequence[Any]], documents: int = 2) -> Case:
    """``each`` has `DOCUMENT` tokens, and ``arguments`` makes those before the offsets."""
    return Case(
        each.name.replace(f"{DOCUMENT} tokens", f"{documents} documents of {DOCUMENT}"),
        each.function,
        lambda: (
            *arguments(documents * DOCUMENT),
            DOCUMENT * torch.arange(documents + 1),
            *UNSCORED,
        ),
        against=[Separate(each, documents)],
    )


DECODE = [forward(1, 512, VENDOR[512]), forward(1, 2048), forward(1, 8192, VENDOR[8192])]
PREFILL, BACKWARD = forward(DOCUMENT, DOCUMENT), backward(DOCUMENT)
CASES = [
    forward(1, 512, heads=2, tested=True),
    *DECODE,
    PREFILL,
    forward(RAGGED, RAGGED),
    packed(PREFILL, lambda tokens: forward_arguments(tokens, tokens, 16)),
    scored(GEMMA_3, 4096, Rival("no window", lambda *args: attention.attention(*args[:6]), 0.5)),
    scored(GPT_OSS, 1024, OpByOp(plain_scored, at_most=1)),
    scored(GEMMA_2, 1024, OpByOp(plain_scored, at_most=1)),
    backward(256, heads=2, tested=True),
    BACKWARD,
    backward(RAGGED),
    backward(1024),
    vendors_backward(),
    packed(BACKWARD, partial(backward_arguments, heads=16)),
]

SPLITS = [(*attention_decode.SPLITS[:-1], Split(keys, MOST_SPANS)) for keys in (2048, 3072, 4096)]
BLOCKS = [(128, 512, 4), (256, 256, 4), (256, 512, 2), (256, 512, 4)]
SWEEPS = [
    Sweep(attention_decode, {"SPLITS": SPLITS}, DECODE[-1:]),
    Sweep(attention, {"PREFILL_BLOCK": [PrefillBlock(*each) for each in BLOCKS]}, [PREFILL]),
    Sweep(
        attention_backward,
        {"TILES_PER_TASK": [1, 2, 4], "PRODUCT_TILES_PER_TASK": [1, 2, 4]},
        [BACKWARD],
    ),
]
