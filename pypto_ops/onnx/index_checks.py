"""Makes an exported graph refuse the index values that the CPU kernels refuse.

ONNX has no assertion, and its `Gather` wraps a negative index around. So the graph counts the bad
values, reads a one-element tensor at that count, which fails unless it is 0, and adds the zero that
it read to an argument of the op.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from pypto_ops.core.op import Args, Op
from pypto_ops.ops.attention.paged_attention import is_out_of_range, used_keys
from pypto_ops.ops.decoding._layers import Settings, layers_of

Named = dict[str, Any]


def _outside(indices: Tensor, least: int, count: int) -> Tensor:
    return (indices < least) | (indices >= count)


def _offsets(offsets: Tensor, tokens: int) -> list[Tensor]:
    return [offsets[..., 0] != 0, offsets[..., 1:] < offsets[..., :-1], offsets[..., -1] != tokens]


def _slots(cache: Tensor, slots: Tensor) -> list[Tensor]:
    return [_outside(slots, -1, cache.shape[0] * cache.shape[1])]


def _sequences(cache: Tensor, tokens: int, args: Named) -> list[Tensor]:
    table, lengths, starts = args["block_table"], args["lengths"], args["query_starts"]
    is_used = used_keys(cache, table, lengths, starts, args.get("window"))
    bad = [is_out_of_range(cache, table, lengths, is_used)]
    if starts is not None:
        bad += starts[0] != 0, starts[1:] < starts[:-1], starts > tokens
    return bad


def _experts(args: Named) -> list[Tensor]:
    return [_outside(args["experts"], 0, args["down"].shape[0] + args["expert_parallel"])]


def _target(args: Named) -> list[Tensor]:
    target = args["target"]
    return [_outside(target, 0, args["weight"].shape[0]) & (target != args["ignore_index"])]


def _paged_layers(args: Named) -> list[Tensor]:
    x, weights, names, caches, *settings = args.values()
    bad = []
    for layer, own in Settings.of(*settings).for_layers(layers_of(weights, names, caches)):
        if own.is_paged:
            paging, cache = own.paging._asdict() | {"window": own.window}, layer.caches[0]
            bad += _slots(cache, own.paging.slots)
            bad += _sequences(cache, x.shape[0] * x.shape[1], paging)
    return bad


# For each op: the argument that is made to depend on the check, which is skipped if that is None,
# and a function that marks the bad values.
_CHECKS: dict[str, tuple[str, Callable[[Named], Sequence[Tensor]]]] = {
    "attention": ("offsets", lambda a: _offsets(a["offsets"], a["query"].shape[2])),
    "causal_conv1d": ("offsets", lambda a: _offsets(a["offsets"], a["x"].shape[2])),
    "gated_delta_rule": ("offsets", lambda a: _offsets(a["offsets"], a["v"].shape[1])),
    "sparse_attention": ("indices", lambda a: [a["indices"] >= a["key"].shape[2]]),
    "latent_attention": ("indices", lambda a: [a["indices"] >= a["latents"].shape[2]]),
    "paged_attention": ("lengths", lambda a: _sequences(a["key_cache"], a["query"].shape[0], a)),
    "paged_latent_attention": (
        "lengths",
        lambda a: _sequences(a["latent_cache"], a["query"].shape[0], a),
    ),
    "write_paged_cache": ("slots", lambda a: _slots(a["key_cache"], a["slots"])),
    "decoder_layers": ("x", _paged_layers),
    "moe_experts": ("experts", _experts),
    "linear_cross_entropy": ("target", _target),
    "linear_log_probs": ("target", _target),
    "_linear_cross_entropy": ("target", _target),
}


def with_index_checks(op: Op, args: Args) -> Args:
    """The same arguments, of which one fails at run time if an index is bad."""
    if op.overload.namespace != "pypto" or op.called_as not in _CHECKS:
        return args
    (name, find_bad), named = _CHECKS[op.called_as], dict(zip(op.argument_names, args, strict=True))
    if (argument := named[name]) is None or not (marks := find_bad(named)):
        return args
    first, *others = (each.long().sum() for each in marks)
    zero = argument.new_zeros(1).index_select(0, sum(others, first).reshape(1))
    named[name] = argument + zero.reshape(())
    return tuple(named.values())
