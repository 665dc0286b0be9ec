"""Stands in for eager attention, in the models that have it for their sinks or their soft cap.

That function also returns the attention weights. Where they are asked for it runs as stock, and
anywhere else they are computed only if some code reads them.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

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

ops = torch.ops.pypto
# The name of a model's own function, and the entry that continuous batching has in its place.
NAME, PAGED_ENTRY = "eager_attention_forward", "paged|eager"
_NOT_WEIGHTS = frozenset({"hidden_states", "_hidden_states_layers", "router_logits"})


class Form(NamedTuple):
    """What a known function does beside plain attention."""

    # Whether it heeds the keyword `softcap`, and the module's `sinks`.
    has_cap: bool = False
    has_sinks: bool = False
    # Whether autocast lowers its queries and keys.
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


def why_seen(module: Any) -> str | None:
    """Return why an attention module's weights are wanted, or may be, if they are."""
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


def _facts(name: str, function: Any, settings: list[str]) -> list[Fact]:
    """A digest knows a function's arguments by their order, and its callers give some by name."""
    facts = upstream.relied_on(name, function, but=["repeat_kv"])
    if source.parameters(function)[5:] != settings:
        raise upstream.UnknownCode(f"its arguments are not those of {name}")
    repeat = Reader(source.layers(function)[-1], {}).name("repeat_kv")
    return [*facts, *repeat.needs, *upstream.relied_on("repeat_kv", repeat.value)]


def _own_facts(function: Any) -> list[Fact]:
    if (name := upstream.name_among(_FORMS, function)) is None:
        digest = upstream.digest_of(function)
        raise upstream.UnknownCode(f"its code is not a known form of {NAME} (digest {digest})")
    settings = ["dropout", "scaling", "softcap"] if _FORMS[name].has_cap else ["scaling", "dropout"]
    return _facts(name, function, settings)


def proof(function: Any) -> tuple[Form | None, Check]:
    """Return which form a model's eager function has, and the check that it still does."""
    name = upstream.name_among(_FORMS, function)
    return _FORMS.get(name or ""), guards.proven(_own_facts, function)


def _paged_facts(function: Any) -> list[Fact]:
    return _facts("eager_paged_attention_forward", function, ["scaling"])


def paged_proof(table: Any) -> Check:
    """Passes while the paged entry is attention with its module's sinks, if any, and no cap."""
    return guards.proven(_paged_facts, table.get(PAGED_ENTRY))


def function_of(module: nn.Module) -> Any:
    """Return the eager function in the file of an attention module's forward, or None."""
    try:
        return source.layers(declared_class(type(module)).forward)[-1].__globals__.get(NAME)
    except source.Unreadable:
        return None


def is_for_sinks_or_a_cap(function: Any) -> bool:
    """Any other eager attention was the user's own choice, and is not meant to be replaced."""
    code = getattr(function, "__code__", None)
    return code is not None and bool({"sinks", "softcap"} & {*code.co_names, *code.co_varnames})


class _Weights(unbuilt.Recipe):
    """The weights that the stock function would have returned for this call."""

    def __init__(self, call: Callable[[], Any], device: str) -> None:
        super().__init__()
        self.call, self.device, self.has_gradients = call, device, torch.is_grad_enabled()
        self.autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def build(self) -> Tensor:
        with (
            torch.set_grad_enabled(self.has_gradients),
            torch.autocast(self.device, *self.autocast),
        ):
            return self.call()[1]


def takes_heads(module: Any, query: Tensor, key: Tensor, sinks: Any) -> bool:
    """Tell whether our ops group these heads as the module does, and take its sinks."""
    heads = query.shape[1]
    if heads != key.shape[1] * getattr(module, "num_key_value_groups", 1):
        return False
    is_plain = type(sinks) in PLAIN_TENSORS and takes(query, sinks)
    return sinks is None or (is_plain and sinks.shape == (heads,))


def _bias(mask: Any, query: Tensor, key: Tensor) -> Tensor | None:
    """Return a mask that has no description as the op takes it, or None if it does not."""
    if not (is_ordinary(mask) and takes(query, mask) and mask.dim() == 4) or mask.requires_grad:
        return None
    sizes = zip(mask.shape, (*query.shape[:3], key.shape[2]), strict=True)
    if not all([size == 1 or size == whole for size, whole in sizes]):
        return None
    if mask.dtype == torch.float16:  # Its least number swallows a score only in 16 bits.
        return mask.float().masked_fill(mask == torch.finfo(mask.dtype).min, blind_rows.LEAST)
    return mask if mask.dtype in (torch.float32, query.dtype) else None


def _attend(heads: list[Tensor], mask: Any, *settings: Any) -> Tensor | None:
    query, key, value = heads
    if (causal := masks.causal_in(mask)) and causal.dtype != torch.bool and causal.fits(query, key):
        return causal.attend(query, key, value, *settings)
    if mask is not None and (mask := _bias(unbuilt.plain(mask), query, key)) is None:
        return None
    scale, sinks, softcap = settings
    return ops.attention(*heads, mask, False, scale, None, None, sinks, softcap)


def _result(form: Form, args: Any, named: dict[str, Any]) -> Tensor | None:
    """Return the first result of a function of this form, or None if the op does not take it."""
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
    # The op's own rule would lower the mask too, and turn its least number into -inf.
    with torch.autocast(device, enabled=False):
        return _attend([x.to(low) for x in heads], mask, scale, sinks, softcap)


def entry(function: Any, form: Form, suits: Callable[..., bool]) -> Callable[..., Any]:
    """Return what to call in the place of `function`, while it is proven to have this form.

    `suits(query, key, value, mask)` tells whether the op is wanted for these heads, and takes them.
    """
    parameters = inspect.signature(function).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    def attend(*args: Any, **kwargs: Any) -> Any:
        # torch.export would keep the code for the weights, though nothing reads them.
        is_ours = len(args) == 5 and not torch.compiler.is_exporting() and suits(*args[1:])
        is_ours = is_ours and not UNSEEN.fails(args[0])
        if not is_ours or (out := _result(form, args, defaults | kwargs)) is None:
            return function(*args, **kwargs)
        if torch.compiler.is_compiling():  # The compiler drops them, if nothing reads them.
            weights = function(*args, **kwargs)[1]
        else:
            recipe = _Weights(functools.partial(function, *args, **kwargs), out.device.type)
            weights = recipe.tensor(out, (*out.shape[:3], args[2].shape[2]), out.dtype)
        return out.transpose(1, 2).contiguous(), weights

    return attend
