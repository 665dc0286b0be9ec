"""Several whole layers in one launch, made of the block kernels' loops.

Each weight and cache is an argument of its own, so equal groups of layers share one variant. A
barrier separates each stage from the next, and values pass between them in tensors that all the
layers share. Stages take few loop steps: that costs some cycles, but saves more in scheduling
overhead.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import pypto
import torch

from pypto_ops.core.op import tensors_in
from pypto_ops.core.overlap import check_apart
from pypto_ops.kernels.decoding._sublayer_attention import attention
from pypto_ops.kernels.decoding._sublayer_delta import delta_rule
from pypto_ops.kernels.decoding._sublayer_experts import experts
from pypto_ops.kernels.decoding._sublayer_mlp import gated_input, mlp
from pypto_ops.kernels.decoding._sublayer_norm import with_post_norm
from pypto_ops.kernels.decoding._sublayer_streams import on_streams
from pypto_ops.kernels.decoding._sublayers import Bound, Host, Sublayer
from pypto_ops.kernels.hyper_connections.streams import as_streams
from pypto_ops.kernels.shared.common import as_rows, barrier, jit_options, no_combine_axis
from pypto_ops.kernels.shared.entries import Argument, Parameter, entry
from pypto_ops.npu.launch import Kernel, check_formats, launch
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.decoding._layers import POST_NORMS, Layer, Paging, Settings, layers_of

# The fewest layers in a launch, unless the call has fewer. Compile time grows with them, so a
# launch has at most twice as many.
LAYERS = 4
# The same for layers with quantised experts, which take longer to compile, and longest if they are
# expanded.
INT8_EXPERT_LAYERS, EXPANDED_EXPERT_LAYERS = 2, 1

# A sublayer, and for each of its tensors' names the position among the kernel's parameters.
_Placed = tuple[Sublayer, tuple[tuple[str, int], ...]]
# A layer and its own settings.
_Own = tuple[Layer, Settings]


@functools.lru_cache(maxsize=64)
def group_sizes(kinds: tuple[int, ...], fewest: int = LAYERS) -> list[int]:
    """Groups layers of these kinds so that the fewest are compiled: equal groups share a
    variant."""

    def cut(size: int) -> list[int]:
        """The last group takes the rest, unless that is enough for another."""
        sizes = [size] * ((len(kinds) - fewest) // size)
        return [*sizes, len(kinds) - sum(sizes)]

    def compiled(sizes: list[int]) -> int:
        ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
        return sum(map(len, {kinds[first:last] for first, last in ends}))

    cuts = map(cut, range(fewest, 2 * fewest))
    return min((sizes for sizes in cuts if sizes[-1] <= 2 * fewest), key=compiled)


@functools.cache
def _kernel(placed: tuple[_Placed, ...], parameters: tuple[tuple[str, Parameter], ...]) -> Kernel:
    def body(tensors: list[pypto.Tensor]) -> None:
        no_combine_axis()
        x, *states = tensors[:3]
        for index, (sublayer, places) in enumerate(placed):
            # The hidden states alternate between two tensors, and end in the first.
            out = states[(len(placed) - 1 - index) % 2]
            for _ in barrier():
                sublayer.write({name: tensors[place] for name, place in places}, x, out)
            x = out

    steps = min(sublayer.steps_in_flight() for sublayer in {each for each, _ in placed})
    if sum(sublayer.passes_values for sublayer, _ in placed) > 1:
        steps = -(-steps // 2)
    return entry("decoder_layers_kernel", dict(parameters), body, jit_options(steps))


def _sublayers(host: Host, layer: Layer, at: Settings) -> Iterator[Bound[Sublayer]]:
    parts = [attention(host, layer, at) if layer.attends else delta_rule(host, layer)]
    if layer.has_experts or layer.has_mlp:
        parts.append((experts if layer.has_experts else mlp)(host, layer))
    if layer.has_input:
        parts.append(gated_input(host, layer))
    for index, (part, name) in enumerate(zip(parts, POST_NORMS, strict=False)):
        if layer.has_streams:
            yield on_streams(host, layer, part, index)
        else:
            yield with_post_norm(host, layer, part, name, is_last=part is parts[-1])


def _call(host: Host, layers: Sequence[_Own], x: torch.Tensor, out: torch.Tensor) -> list[Any]:
    """The arguments of `launch`."""
    states = {"x": x, "out": out, "between": host.scratch("between", x.shape[2])["between"].tensor}
    named = [
        (name, Argument(as_rows(each) if host.streams == 1 else as_streams(each, host.streams), 1))
        for name, each in states.items()
    ]
    places: dict[int, int] = {}
    placed: list[_Placed] = []
    for layer in layers:
        for sublayer, arguments in _sublayers(host, *layer):
            for name, argument in arguments.items():
                if places.setdefault(id(argument), len(named)) == len(named):
                    named.append((f"{name}_{len(placed)}", argument))
            placed.append((sublayer, tuple((n, places[id(a)]) for n, a in arguments.items())))
    kernel = _kernel(tuple(placed), tuple((name, each.parameter) for name, each in named))
    return [kernel, *(each.tensor for _, each in named)]


def _check_caches_apart(layers: Sequence[_Own]) -> None:
    """Paged layers may share their caches with other layers, since each can have its own slots."""
    numbers, dense = itertools.count(), []
    for layer, at in layers:
        named = [(f"caches[{next(numbers)}]", cache) for cache in layer.caches]
        if at.is_paged:
            check_apart(named)
        else:
            dense += named
    check_apart(dense)


def decoder_layers(
    x: torch.Tensor, weights: Sequence[torch.Tensor], names: str, caches: Sequence[torch.Tensor],
    cos: torch.Tensor | None, sin: torch.Tensor | None, mask: torch.Tensor | None,
    slots: torch.Tensor | None, block_table: torch.Tensor | None, lengths: torch.Tensor | None,
    query_starts: torch.Tensor | None, scale: float | None, gated: bool, eps: float, style: str,
    quantize_input: bool, top_k: int, renormalize: bool, windows: Sequence[int] | None,
    softcap: float | None, value_norm: bool, activation: str, head_activation: str,
) -> torch.Tensor:  # fmt: skip
    settings = Settings(
        cos, sin, mask, Paging(slots, block_table, lengths, query_starts), scale, gated, eps, style,
        quantize_input, top_k, renormalize, windows, softcap, value_norm, activation,
        head_activation,
    )  # fmt: skip
    seen: dict[Hashable, int] = {}
    layers = [*settings.for_layers(layers_of(weights, names, caches))]
    _check_caches_apart(layers)
    if len(streams := {layer.streams for layer, _ in layers}) > 1:
        raise Unsupported("the kernel takes layers that have the same number of streams")
    host = Host(x, settings, *streams)
    marks = ((at.window, *map(id, (at.cos, at.mask, at.paging.slots))) for _, at in layers)
    # Once a cache is written, a fallback would be wrong. So all that may raise comes first.
    check_formats(tensors_in([*weights, *caches, *settings]))
    calls, remaining = [], iter(layers)
    fewest = LAYERS
    if any("experts_down_scale" in layer.weights for layer, _ in layers):
        fewest = INT8_EXPERT_LAYERS if settings.quantize_input else EXPANDED_EXPERT_LAYERS
    for size in group_sizes(tuple(seen.setdefault(mark, len(seen)) for mark in marks), fewest):
        out = x.new_empty(x.shape)
        calls.append(_call(host, [*itertools.islice(remaining, size)], x, out))
        x = out
    for call in calls:  # pypto: ignore[one-launch]
        launch(*call)
    for tensor, written in host.copies:
        tensor.copy_(written)
    return x
