"""Replaces eager attention in the models that need it for attention sinks or a soft cap.

The eager function also returns the attention weights. If they were requested, it runs as stock.
Otherwise we return a lazy tensor (`masks/unbuilt.py`) that computes them when it is read, so there
is no need to prove that the layer discards them.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as everywhere

from pypto_ops import policy
from pypto_ops.formulas.operands import PLAIN_TENSORS, is_ordinary, is_size, takes
from pypto_ops.patching import guards
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Check, Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.graph import Reader
from pypto_ops.patching.transformers import captures, upstream
from pypto_ops.patching.transformers.attention import blind_rows
from pypto_ops.patching.transformers.masks import masks, unbuilt

if TYPE_CHECKING:
    from transformers import AttentionInterface

ops = torch.ops.pypto
# The name of a model's own function, and continuous batching's entry in the attention table.
NAME, PAGED_ENTRY = "eager_attention_forward", "paged|eager"
# What the known functions read from their module, apart from its sinks.
_SETTINGS = "training", "num_key_value_groups", "head_dim"
_NOT_WEIGHTS = frozenset({"hidden_states", "_hidden_states_layers", "router_logits"})


class Form(NamedTuple):
    """What a known eager function adds to plain attention."""

    # Whether it uses the keyword `softcap`, and the module's `sinks`.
    has_cap: bool = False
    has_sinks: bool = False
    # Whether autocast casts its queries and keys down.
    is_lowered: bool = True

    @property
    def work(self) -> str:
        """The name by which the NPU's policy knows it."""
        return policy.SINKS if self.has_sinks else policy.CAPPED


_FORMS = {
    f"{NAME} of Gemma 2": Form(has_cap=True),
    f"{NAME} of gpt-oss": Form(has_sinks=True),
    f"{NAME} of Granite SWA": Form(has_sinks=True),
    f"{NAME} of MiMo V2": Form(has_sinks=True),
    f"{NAME} of OpenAI's privacy filter": Form(has_sinks=True),
    f"{NAME} of Flint": Form(has_sinks=True, is_lowered=False),
}


def why_seen(module: nn.Module) -> str | None:
    """Return why other code may want an attention module's weights, or None."""
    own = module.__dict__
    if getattr(own.get("config"), "output_attentions", False):
        return "its config asks for the attention weights"
    if everywhere._global_forward_hooks or everywhere._global_backward_hooks:
        return "every module has hooks, which can see the attention weights"
    others = [not captures.is_capturing(hook) for hook in module._forward_hooks.values()]
    if any(others) or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return "it has hooks, which can see the attention weights"
    return captures.why_captured(module, _NOT_WEIGHTS) if others else None


UNSEEN = Check([guards.asks(why_seen)])


def _facts(name: str, function: object, settings: list[str]) -> list[Fact]:
    """Also check the parameters' names. The digest ignores them, but callers use keywords."""
    facts = upstream.relied_on(name, function, but=["repeat_kv"])
    if source.parameters(source.function_of(function))[5:] != settings:
        raise upstream.UnknownCode(f"its arguments are not those of {name}")
    repeat = Reader(source.layers(function)[-1], {}).name("repeat_kv")
    return [*facts, *repeat.needs, *upstream.relied_on("repeat_kv", repeat.value)]


def _own_facts(function: object) -> list[Fact]:
    if (name := upstream.name_among(_FORMS, function)) is None:
        digest = upstream.digest_of(function)
        raise upstream.UnknownCode(f"its code is not a known form of {NAME} (digest {digest})")
    settings = ["dropout", "scaling", "softcap"] if _FORMS[name].has_cap else ["scaling", "dropout"]
    return _facts(name, function, settings)


def proof(function: object) -> tuple[Form | None, Check]:
    """Return which form a model's eager function has, and the check that it still does."""
    name = upstream.name_among(_FORMS, function)
    return _FORMS.get(name or ""), guards.proven(_own_facts, function)


def _paged_facts(function: Callable[..., object]) -> list[Fact]:
    return _facts("eager_paged_attention_forward", function, ["scaling"])


def paged_proof(table: AttentionInterface) -> Check:
    """Return the check that the paged entry is attention with sinks and no soft cap."""
    return guards.proven(_paged_facts, table.get(PAGED_ENTRY))


def function_of(module: nn.Module) -> object:
    """Return the eager function in the file of an attention module's forward, or None."""
    try:
        return source.layers(declared_class(type(module)).forward)[-1].__globals__.get(NAME)
    except source.Unreadable:
        return None


def is_for_sinks_or_a_cap(function: object) -> bool:
    """Tell whether a model needs this eager function. Any other is the user's choice, and stays."""
    code = getattr(function, "__code__", None)
    return code is not None and bool({"sinks", "softcap"} & {*code.co_names, *code.co_varnames})


class _Weights(unbuilt.Recipe):
    """The weights that the stock function would have returned for this call.

    Like autograd, it uses version counters to detect inputs that were modified in the meantime, and
    so misses writes through `.data` and to tensors made in inference mode.
    """

    def __init__(
        self,
        function: Callable[..., tuple[Tensor, Tensor]],
        args: Sequence[Any],
        kwargs: dict[str, object],
    ) -> None:
        super().__init__()
        module, query, key, value, mask = args
        # The module may change before the weights are read, as in an optimiser's step.
        now = SimpleNamespace(**{name: getattr(module, name, None) for name in _SETTINGS})
        sinks = getattr(module, "sinks", None)
        # On an NPU a copy would cost a launch in every call.
        now.sinks = sinks.clone() if isinstance(sinks, Tensor) and sinks.is_cpu else sinks
        self.call = functools.partial(function, now, query, key, value, mask, **kwargs)
        inputs = (x for x in (query, key, mask, now.sinks) if type(x) in PLAIN_TENSORS)
        self.versions = [(x, x._version) for x in inputs if not x.is_inference()]
        self.device, self.has_gradients = (device := query.device.type), torch.is_grad_enabled()
        self.autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def build(self) -> Tensor:
        if any(x._version != version for x, version in self.versions):
            raise RuntimeError(
                "these attention weights are computed when they are first read, but the queries, "
                "keys, mask or sinks have been modified in place; pass output_attentions=True"
            )
        with (
            torch.set_grad_enabled(self.has_gradients),
            torch.autocast(self.device, *self.autocast),
        ):
            return self.call()[1]


def takes_heads(module: nn.Module, query: Tensor, key: Tensor, sinks: Tensor | None) -> bool:
    """Tell whether our ops group these heads as the module does, and take its sinks."""
    heads = query.shape[1]
    if heads != key.shape[1] * getattr(module, "num_key_value_groups", 1):
        return False
    is_plain = type(sinks) in PLAIN_TENSORS and takes(query, sinks)
    return sinks is None or (is_plain and sinks.shape == (heads,))


def _bias(mask: object, query: Tensor, key: Tensor) -> Tensor | None:
    """Convert an ordinary additive mask for the op, or return None if the op cannot take it."""
    if not (is_ordinary(mask) and takes(query, mask) and mask.dim() == 4) or mask.requires_grad:
        return None
    sizes = zip(mask.shape, (*query.shape[:3], key.shape[2]), strict=True)
    if not all([size == 1 or size == whole for size, whole in sizes]):
        return None
    if mask.dtype == torch.float16:  # fp16's minimum absorbs a score only in 16-bit arithmetic.
        return mask.float().masked_fill(mask == torch.finfo(mask.dtype).min, blind_rows.LEAST)
    return mask if mask.dtype in (torch.float32, query.dtype) else None


def _attend(heads: list[Tensor], mask: Tensor | None, *settings: Any) -> Tensor | None:
    query, key, value = heads
    if (causal := masks.causal_in(mask)) and causal.dtype != torch.bool and causal.fits(query, key):
        return causal.attend(query, key, value, *settings)
    if mask is not None and (mask := _bias(unbuilt.plain(mask), query, key)) is None:
        return None
    scale, sinks, softcap = settings
    return ops.attention(*heads, mask, False, scale, None, None, sinks, softcap)


def _result(form: Form, args: Sequence[Any], named: dict[str, Any]) -> Tensor | None:
    """Return the attention output for a function of this form, or None if the op declines."""
    module, *heads, mask = args
    if named.get("output_attentions") or (named.get("dropout") and module.training):
        return None
    sinks = module.sinks if form.has_sinks else None
    scale, softcap = named.get("scaling"), named.get("softcap") if form.has_cap else None
    if scale is None and form.has_cap:
        scale = module.head_dim**-0.5
    if not (is_size(scale) and (softcap is None or (is_size(softcap) and softcap > 0))):
        return None
    if not takes_heads(module, heads[0], heads[1], sinks):
        return None
    device = heads[0].device.type
    if not torch.is_autocast_enabled(device):
        is_alike = heads[0].dtype == heads[1].dtype == heads[2].dtype
        return _attend(heads, mask, scale, sinks, softcap) if is_alike else None
    low = torch.get_autocast_dtype(device)
    kinds = (low, torch.float32) if form.is_lowered else (low,)
    if not all([x.dtype in kinds for x in heads]):
        return None
    # The op's autocast rule would cast the mask too, and turn its minimum into -inf.
    with torch.autocast(device, enabled=False):
        return _attend([x.to(low) for x in heads], mask, scale, sinks, softcap)


def entry(
    function: Callable[..., tuple[Tensor, Tensor]], form: Form, suits: Callable[..., bool]
) -> Callable[..., object]:
    """Return the replacement for `function`, which is valid while that has this form.

    `suits(query, key, value, mask)` tells whether the op is wanted for these tensors, and takes
    them.
    """
    parameters = inspect.signature(function).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    def attend(*args: Any, **kwargs: object) -> tuple[Tensor, Tensor]:
        # torch.export would keep the code for the weights, though nothing reads them.
        is_ours = len(args) == 5 and not torch.compiler.is_exporting() and suits(*args[1:])
        is_ours = is_ours and not UNSEEN.fails(args[0])
        if not is_ours or (out := _result(form, args, defaults | kwargs)) is None:
            return function(*args, **kwargs)
        if torch.compiler.is_compiling():  # The compiler drops them, if nothing reads them.
            weights = function(*args, **kwargs)[1]
        else:
            recipe = _Weights(function, args, kwargs)
            weights = recipe.tensor(out, (*out.shape[:3], args[2].shape[2]), out.dtype)
        return out.transpose(1, 2).contiguous(), weights

    return attend
