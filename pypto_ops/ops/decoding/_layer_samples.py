"""Sample arguments of `decoder_layers`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.ops.decoding import _blocks as blocks
from pypto_ops.ops.decoding import delta_block
from pypto_ops.ops.decoding._layers import (
    CACHES,
    GATES,
    HEAD_NORMS,
    LAYER_INPUT,
    MLP,
    NORMS,
    POST_NORMS,
    QKV,
    STACKS,
    Layer,
    flattened,
)
from pypto_ops.ops.experts.moe_experts import make_stack
from pypto_ops.ops.shared.workloads import HEAD, HEADS, HIDDEN, TOKENS

Weights = dict[str, Any]
MakeProjection = Callable[[Maker, int, int], blocks.Projection]

DEFAULTS: dict[str, Any] = dict.fromkeys(
    ("cos", "sin", "mask", "slots", "block_table", "lengths", "query_starts", "scale")
)
DEFAULTS |= {"gated": False, "eps": 1e-6, "style": "cast_first", "quantize_input": False}
DEFAULTS |= {"top_k": 1, "renormalize": True, "windows": None, "softcap": None}
DEFAULTS |= {"value_norm": False, "activation": "silu", "head_activation": "silu"}


def with_bias(make: Maker, features: int, depth: int) -> blocks.Projection:
    return blocks.make_plain(make, features, depth, bias=True)


def attention(
    make: Maker, hidden: int, heads: tuple[int, int], size: int, *, normed: bool = False,
    gated: bool = False, projection: MakeProjection = blocks.make_plain,
) -> Weights:  # fmt: skip
    weights = {"norm_weight": make(hidden)}
    for prefix, count in zip(QKV, (heads[0] * (1 + gated), heads[1], heads[1]), strict=True):
        weights |= blocks.named(prefix, projection(make, count * size, hidden))
    weights |= blocks.named("out_", projection(make, hidden, heads[0] * size))
    return weights | {name: make(size) for name in HEAD_NORMS if normed}


def delta(
    make: Maker, x: Tensor, heads: tuple[int, int], sizes: tuple[int, int],
    projection: MakeProjection = blocks.make_plain,
) -> Layer:  # fmt: skip
    weights = delta_block.make_arguments(make, x, heads, sizes, projection)
    _, *caches = (weights.pop(name) for name in ("x", "conv_state", "state"))
    out = projection(make, x.shape[2], heads[1] * sizes[1])
    return Layer(weights | blocks.named("out_", out), caches)


def mlp(
    make: Maker, hidden: int, inner: int, projection: MakeProjection = blocks.make_plain
) -> Weights:
    weights = {"mlp_norm_weight": make(hidden)}
    for prefix, shape in zip(MLP, ((inner, hidden), (inner, hidden), (hidden, inner)), strict=True):
        weights |= blocks.named(prefix, projection(make, *shape))
    return weights


def experts(
    make: Maker, hidden: int, inner: int, count: int, shared: int = 0,
    projection: MakeProjection | None = None,
) -> Weights:  # fmt: skip
    """`shared` is the inner size of the shared expert, if there is one."""
    weights, shapes = {"mlp_norm_weight": make(hidden)}, ((2 * inner, hidden), (hidden, inner))
    for prefix, shape in zip(STACKS, shapes, strict=True):
        if projection is None:
            weights[prefix + "weight"] = make(count, *shape) / shape[1] ** 0.5
        else:
            weights |= blocks.named(prefix, make_stack(make, projection, count, *shape))
    weights |= blocks.named("router_", blocks.make_plain(make, count, hidden))
    if shared:
        weights |= mlp(make, hidden, shared)
        weights |= blocks.named("shared_", blocks.make_plain(make, 1, hidden))
    return weights


def post_norms(make: Maker, hidden: int) -> Weights:
    return {name: make(hidden) for name in POST_NORMS[:2]}


def layer_input(
    make: Maker, x: Tensor, inner: int, projection: MakeProjection = blocks.make_plain
) -> Weights:
    *rows, hidden = x.shape
    weights = {"layer_input": make(*rows, inner), POST_NORMS[2]: make(hidden)}
    for prefix, shape in zip(LAYER_INPUT, ((inner, hidden), (hidden, inner)), strict=True):
        weights |= blocks.named(prefix, projection(make, *shape))
    return weights


def on_streams(
    make: Maker, layer: Layer, count: int, rank: int, projection: MakeProjection = blocks.make_plain
) -> Layer:
    """The layer, made to work on `count` streams of its width."""
    weights = dict(layer.weights)
    width = count * len(weights[NORMS[0]])
    for name, prefixes in zip(NORMS, GATES, strict=True):
        if name in weights:
            weights[name], shapes = make(width), ((rank, width), (width, rank), (count, width))
            for prefix, shape in zip(prefixes, shapes, strict=True):
                weights |= blocks.named(prefix, projection(make, *shape))
    return layer._replace(weights=weights)


def without(weights: Weights, *prefixes: str) -> Weights:
    return {name: each for name, each in weights.items() if not name.startswith(prefixes)}


def borrowing(layer: Layer) -> Layer:
    """The layer without keys and values of its own. It reads what its caches hold."""
    own = without(dict(layer.weights), *QKV[1:])
    return Layer(own | dict(zip(CACHES, layer.caches, strict=True)), [])


def cached(make: Maker, weights: Weights, *shape: int) -> Layer:
    return Layer(weights, [make(*shape), make(*shape)])


def tables(make: Maker, *shape: int) -> dict[str, Tensor]:
    angles = make(*shape)
    return {"cos": angles.cos(), "sin": angles.sin()}


def arguments(x: Tensor, layers: Sequence[Layer], **settings: Any) -> Args:
    return x, *flattened(layers), *(DEFAULTS | settings).values()


def _ints(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def paging() -> dict[str, Tensor]:
    """Two tokens after 15 keys, one after 3, and one that pads the batch, in blocks of 16."""
    table, lengths, starts = _ints([2, 0], [1, 1]), _ints(17, 4), _ints(0, 2, 3)
    slots = _ints(47, 0, 19, -1)
    return {"slots": slots, "block_table": table, "lengths": lengths, "query_starts": starts}


def _gemmas(make: Maker, x: Tensor, size: int) -> list[Layer]:
    """Two layers with every option of Gemma's. The first uses its keys as its values."""
    batch, tokens, hidden = x.shape
    first = without(attention(make, hidden, (2, 1), size, normed=True), "v_") | {"sinks": make(2)}
    first |= mlp(make, hidden, 2 * size) | post_norms(make, hidden) | layer_input(make, x, size)
    first |= {"layer_scalar": make(1)}
    second = attention(make, hidden, (2, 1), size) | tables(make, 1, tokens, size)
    second |= {"mask": make(batch, 1, tokens, 4)}
    reader = borrowing(cached(make, second, batch, 1, 4, size))
    return [cached(make, first, batch, 1, 5, size), reader]


def attending_on_streams(make: Maker, stream: Tensor, count: int) -> Layer:
    """Gated attention alone, on `count` streams like this one."""
    weights = attention(make, stream.shape[2], (2, 1), 16, normed=True, gated=True)
    layer = on_streams(make, cached(make, weights, len(stream), 1, 5, 16), count, 16)
    return layer._replace(caches=[*layer.caches, make(*stream.shape)])


def samples(make: Maker) -> Iterator[Args]:
    keys = make.size(1, 9)
    qwen3 = (attention(make, 64, (4, 2), 16, normed=True) | mlp(make, 64, 96) for _ in range(2))
    layers = [cached(make, weights, 1, 2, keys, 16) for weights in qwen3]
    yield arguments(make(1, 1, 64), layers, **tables(make, 1, 1, 16))

    weights = attention(make, 64, (2, 1), 32, projection=with_bias)
    layer = cached(make, weights | mlp(make, 64, 96, blocks.make_int4), 2, 1, 7, 32)
    mask = make.mask(2, 1, 3, 7) | (torch.arange(7) == 0)
    yield arguments(make(2, 3, 64), [layer], **tables(make, 2, 3, 32), mask=mask, scale=0.3)

    # In 16 bits, rounding would often change which experts are the best.
    top_k = 2 if make.dtype.itemsize > 2 else 4
    x = make(2, 1, 64)
    recurrent = delta(make, x, (1, 2), (16, 16))
    recurrent = recurrent._replace(weights={**recurrent.weights, **experts(make, 64, 32, 4, 48)})
    weights = attention(make, 64, (2, 1), 32, normed=True, gated=True) | experts(make, 64, 32, 4)
    layers = [recurrent, cached(make, weights, 2, 1, 5, 32)]
    yield arguments(x, layers, **tables(make, 1, 1, 16), gated=True, style="one_plus", top_k=top_k)

    layer = cached(make, attention(make, 64, (4, 2), 16), 3, 16, 2, 16)
    yield arguments(make(1, 4, 64), [layer], **tables(make, 1, 4, 16), **paging())

    x = make(1, 3, 64)
    named, (conv_state, state) = delta(make, x, (1, 2), (16, 16))
    yield arguments(x, [Layer(named, [conv_state, state.repeat(4, 1, 1, 1, 1)])])

    named, states = delta(make, make(2, 1, 32), (1, 2), (16, 16))
    qwen4 = on_streams(make, Layer({**named, **mlp(make, 32, 48)}, states), 3, 16)
    layers = [qwen4, attending_on_streams(make, make(2, 1, 32), 3)]
    settings: dict[str, Any] = {"gated": True, "style": "one_plus", "head_activation": "sigmoid"}
    yield arguments(make(2, 1, 96), layers, **tables(make, 2, 1, 8), **settings)

    x = make(2, 2, 32)
    settings = {"windows": [3, 0], "softcap": 2.0, "value_norm": True, "activation": "gelu_tanh"}
    yield arguments(x, _gemmas(make, x, 16), **tables(make, 2, 2, 16), **settings)

    layer = cached(make, attention(make, 64, (4, 2), 16), 0, 2, 3, 16)
    yield arguments(make(0, 1, 64), [layer], **tables(make, 1, 1, 16))


def bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    x = make(2, 2, 8)
    first = cached(make, attention(make, 8, (2, 1), 4, normed=True) | mlp(make, 8, 6), 2, 1, 5, 4)
    second = delta(make, x, (1, 3), (2, 4))
    second = second._replace(weights={**second.weights, **experts(make, 8, 3, 4, 5)})
    layers = [first, second, *_gemmas(make, x, 4)]
    good: dict[str, Any] = {
        "x": x,
        **dict(zip(("weights", "names", "caches"), flattened(layers), strict=True)),
    }
    good |= DEFAULTS | tables(make, 1, 2, 4) | {"mask": make.mask(2, 1, 2, 5), "softcap": 9.0}
    weights, names, caches = good["weights"], good["names"], good["caches"]

    def changed(tensors: list[Tensor], index: int, new: Tensor) -> list[Tensor]:
        return [*tensors[:index], new, *tensors[index + 1 :]]

    for index, name in enumerate(names.replace(";", "").split()):
        for new in (weights[index].short(), weights[index].flatten()[0], weights[index][:0]):
            yield name, tuple((good | {"weights": changed(weights, index, new)}).values())
    for index, name in enumerate(("key_cache", "value_cache", "conv_state", "state")):
        cache = caches[index]
        for new in (cache.short(), cache[0, 0], cache[:1], cache[:1].expand_as(cache)):
            yield name, tuple((good | {"caches": changed(caches, index, new)}).values())
    yield "key_cache", tuple((good | {"caches": [caches[0][:, :, :1]] * 2 + caches[2:]}).values())
    yield from blocks.spoilt(
        good,
        {"weights": weights[1:]},
        {"caches": caches[1:]},
        *({"names": names.replace("up_weight", to, 1)} for to in ("", "top_weight", "k_weight")),
        *({name: None} for name in ("cos", "sin")),
        *({"mask": make.mask(*shape)} for shape in ((2, 1, 2, 4), (3, 1, 2, 5), (2, 2, 2, 5))),
        *({"top_k": top_k} for top_k in (0, 5)),
        *({"windows": windows} for windows in ([], [1, 0, 1], [-1, 0, 0, 0], [0, 1, 0, 0])),
        *({"activation": activation} for activation in ("relu", "gelu")),
        {"softcap": 0.0},
        {"head_activation": "gelu"},
        {"eps": -1.0},
        {"style": "llama"},
        {"lengths": _ints(1, 1)},
    )
    named, (*both, mixed) = attending_on_streams(make, x, 2)
    for new in (mixed.short(), mixed[0], mixed[:1].expand_as(mixed)):
        layers = [Layer(named, [*both, new])]
        yield "mixed", arguments(make(2, 2, 16), layers, **tables(make, 1, 2, 4), gated=True)
    layer = cached(make, attention(make, 8, (2, 1), 4), 3, 16, 1, 4)
    paged = dict(zip(good, arguments(make(1, 4, 8), [layer], **paging()), strict=True))
    yield from blocks.spoilt(
        paged | tables(make, 1, 4, 4),
        {"slots": _ints(0, 1)},
        {"block_table": None},
        {"mask": make.mask(1, 1, 4, 16)},
    )


def workload(make: Maker) -> Args:
    heads = HEADS, HEADS // 2
    weights = (
        attention(make, HIDDEN, heads, HEAD, normed=True) | mlp(make, HIDDEN, 3 * HIDDEN)
        for _ in range(4)
    )
    layers = [cached(make, each, 1, heads[1], TOKENS, HEAD) for each in weights]
    return arguments(make(1, 1, HIDDEN), layers, **tables(make, 1, 1, HEAD))
