"""Which ops run on an NPU by default. `patch` and the compile backend both ask here.

An op is a default at the sizes where it beats the code that it replaces, launch overheads included.
`npu_wins` has those sizes. On the CPU, or if the user names it, an op runs at every size.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pypto_ops import npu_wins
from pypto_ops.ops.decoding._layers import CACHES, OWN_SETTINGS, Layer

# Forms of an op that have limits of their own.
PACKED, DELTA_STEP = "attention on documents", "gated_delta_rule on one token"
WINDOWED, SINKS, CAPPED = "attention in a window", "attention with sinks", "attention with a cap"
# Eager attention has a form of its own for one token.
STEPS = {form: f"{form}, on one token" for form in (SINKS, CAPPED)}
# The key for a formula that stock runs in too few launches for an op to win, such as a norm without
# a weight.
SHORT = "a short formula"
# Sinkhorn's limits hold from so many rounds on. With fewer, stock's few launches are faster.
FEWEST_SINKHORN_ROUNDS = 4
# A step of our attention takes no less time for fewer queries or keys, or for narrower heads.
_STEP_QUERIES, _STEP_KEYS, _STEP_HEAD = 256, 512, 128
_MOST_PAGED_LATENTS = 8192
# A key with more features than the modelled layers have counts as several.
_KEY_FEATURES = 1024

NEVER = "it is slower than stock on the NPU's cost model"
NOT_AT_THIS_SIZE = "at this size it is slower than stock on the NPU's cost model"

# `patch` uses these at every size. The first launches nothing, and the others save memory, which
# the user has asked for with a quantised model or with `fused_loss`.
_ALWAYS = "growing_cache", "quantized_linear", "linear_cross_entropy"


class Work(NamedTuple):
    """A key of `npu_wins.OPS`: each has its own ranges of sizes."""

    op: str
    trains: bool = False
    is_fp32: bool = False


class LayerSize(NamedTuple):
    """A decoder layer's tokens, its weights in MiB, and the keys of its longest sequence."""

    rows: int
    weights: int
    keys: int

    def is_within(self, limit: Sequence[int]) -> bool:
        return all(own <= most for own, most in zip(self, limit, strict=True))


def holds(claim: Any) -> bool:
    """A size that varies in a traced graph gets no guard, so a limit must hold for any value."""
    if not (torch.compiler.is_compiling() or isinstance(claim, torch.SymBool)):
        return bool(claim)
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(claim)


def why_off_on_npu(op: str, size: int, dtype: torch.dtype, trains: bool) -> str | None:
    """Return why `op` is not a default for this work, or None if it is.

    `size` counts the elements of its first operand, unless benchmarks/modelled/README.md says
    otherwise. An op that was modelled in only one dtype has those limits in all.
    """
    is_fp32, wins = dtype == torch.float32, npu_wins.OPS
    ranges = wins.get((op, trains, is_fp32), wins.get((op, trains, not is_fp32), ()))
    for least, most in ranges:
        if (least is None or holds(size >= least)) and (most is None or holds(size <= most)):
            return None
    return NOT_AT_THIS_SIZE if ranges else NEVER


def uses(op: str, x: Tensor, is_named: bool, size: int | None = None) -> bool:
    """Tell whether a patched model runs `op` on `x`."""
    if is_named or x.is_cpu:
        return True
    trains = x.requires_grad and torch.is_grad_enabled()
    return why_off_on_npu(op, x.numel() if size is None else size, x.dtype, trains) is None


def uses_delta_rule(values: Tensor, is_named: bool) -> bool:
    """Length is ignored: stock loops over a sequence's chunks too, and batches the sequences."""
    batch, tokens, heads, size = values.shape
    op = DELTA_STEP if holds(tokens == 1) else "gated_delta_rule"
    return uses(op, values, is_named, batch * heads * size)


def expansion(group: int, queries: int, keys: int) -> int:
    """Return the size of sparse or latent attention: the keys that stock expands for each query."""
    return group * keys // torch.sym_max(queries, 1)


def paged_expansion(heads: int, queries: int, keys: int) -> int:
    """With few heads, the paged latent op does not catch up with stock however many keys come."""
    return min(expansion(heads, queries, keys), heads * _MOST_PAGED_LATENTS)


def is_ever_on_npu(op: str) -> bool:
    """Tell whether one of `patch`'s names is a default at any size."""
    if op == "blocks":
        return any(npu_wins.LAYERS.values())
    return op in _ALWAYS or any(npu_wins.OPS[work] for work in npu_wins.OPS if work[0] == op)


def packed_size(offsets: Tensor) -> int:
    """Return the ratio of the scores under dense T x T masks to those within the documents."""
    lengths = offsets.diff()
    ours = lengths[lengths > 0].clamp(min=_STEP_KEYS).square().sum()
    return int(offsets[:, -1].square().sum() // ours.clamp(min=1))


def uses_on_documents(x: Tensor, offsets: Tensor, is_named: bool) -> bool:
    """Tell whether a packed batch with these embeddings runs on `attention`.

    Grad mode stands for training, since the embeddings may be frozen. Traced code cannot read
    `offsets`, so there the op is not a default on an NPU.
    """
    if is_named or x.is_cpu or torch.compiler.is_compiling():
        return is_named or x.is_cpu
    return why_off_on_npu(PACKED, packed_size(offsets), x.dtype, torch.is_grad_enabled()) is None


def prompt_size(form: str, queries: int, keys: int, window: int | None, head: int) -> int:
    """Return how many scores stock computes for each step of our causal attention.

    SDPA, which runs a window, takes less time for narrow heads. Eager attention does not.
    """
    seen = keys - (queries - _STEP_QUERIES) // 2
    if window is not None:
        seen = torch.sym_min(seen, window + _STEP_QUERIES)
    # On average, the last step of a block of queries is a quarter empty.
    covered = -(-queries // _STEP_QUERIES) * torch.sym_max(seen + _STEP_KEYS // 4, _STEP_KEYS)
    share = min(head, _STEP_HEAD) if form == WINDOWED else _STEP_HEAD
    return queries * keys * _STEP_KEYS * share // (covered * _STEP_HEAD)


def uses_on_prompt(form: str, x: Tensor, keys: int, window: int | None, head: int) -> bool:
    """Tell whether this form of `attention` is a default on an NPU for these embeddings."""
    size = prompt_size(form, x.shape[1], keys, window, head)
    return why_off_on_npu(form, size, x.dtype, torch.is_grad_enabled()) is None


def uses_on_step(form: str, query: Tensor, key: Tensor) -> bool:
    """Tell whether one token of eager attention is a default on an NPU."""
    size = key.shape[0] * key.shape[1]
    return holds(query.shape[2] == 1) and uses(STEPS[form], query, False, size)


def kind_of(layer: Layer) -> tuple[str, bool]:
    """Return the layer's key in `npu_wins.LAYERS`: its parts, and whether it is quantised."""
    parts = ("attention" if layer.attends else "delta rule") + ", experts" * layer.has_experts
    return parts + ", streams" * layer.has_streams, "out_scale" in layer.weights


def size_of(layer: Layer, rows: int, keys: int) -> LayerSize:
    own = (each for name, each in layer.weights.items() if name not in (*CACHES, *OWN_SETTINGS))
    weights = -(-sum(weight.nbytes for weight in own) // 2**20)
    if layer.borrows:
        _, heads, keys, size = layer.weights[CACHES[0]].shape
        features = heads * size
    else:
        features = len(layer.weights["k_weight"]) if layer.attends else 0
    return LayerSize(rows, weights, keys * -(-features // _KEY_FEATURES))


def layer_wins(kind: tuple[str, bool], size: LayerSize) -> bool:
    """Quantised weights slow a layer's parts more than the op, so the plain limits hold too."""
    limits = *npu_wins.LAYERS.get(kind, ()), *npu_wins.LAYERS.get((kind[0], False), ())
    return any(size.is_within(limit) for limit in limits)


def layers_win(layers: Sequence[Layer], rows: int, keys: int) -> bool:
    """Tell whether `decoder_layers` is a default on an NPU for all these layers."""
    return all(layer_wins(kind_of(layer), size_of(layer, rows, keys)) for layer in layers)
