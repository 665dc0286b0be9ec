"""Replaces the forward of transformers' MoE routers with a GEMM and `moe_route`.

Routers branch and renormalise in place, which a formula cannot express. So each is recognised by
the digest of its forward, and has its equivalent here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from pypto_ops import policy
from pypto_ops.formulas.operands import takes
from pypto_ops.patching import guards
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Check
from pypto_ops.patching.quantized.stacks import why_not_for
from pypto_ops.patching.reader.source import Unreadable
from pypto_ops.patching.rule import Options, Replacement, Rule
from pypto_ops.patching.transformers import upstream

if TYPE_CHECKING:
    from pypto_ops.patching.interfaces import Router

ops = torch.ops.pypto
_Product = Callable[..., Tensor]
# The logits, the chosen experts' weights, and their indices.
_Routing = tuple[Tensor, ...]


def _qwen3_5(self: Router, x: Tensor, product: _Product, renormalize: bool = True) -> _Routing:
    logits = product(x, self.weight)
    return logits, *ops.moe_route(logits, self.top_k, "softmax", renormalize)


def _qwen3(self: Router, x: Tensor, product: _Product) -> _Routing:
    return _qwen3_5(self, x, product, bool(self.norm_topk_prob))


def _mixtral(self: Router, x: Tensor, product: _Product) -> _Routing:
    logits = product(x, self.weight)
    return logits, *ops.moe_route(logits.float(), self.top_k)


def _gpt_oss(self: Router, x: Tensor, product: _Product) -> _Routing:
    """A softmax over the chosen logits is the renormalised softmax over all."""
    logits = product(x, self.weight, self.bias)
    return logits, *ops.moe_route(logits, self.top_k)


def _privacy_filter(self: Router, x: Tensor, product: _Product) -> _Routing:
    logits = product(x.float(), self.weight.float(), self.bias.float())
    weights, experts = ops.moe_route(logits, self.top_k)
    return logits, weights / self.top_k, experts


def _groups(self: Router, group_top: int = 2) -> tuple[int, ...]:
    """Return the op's arguments for expert groups. GLM-4.5 and Kimi K2 choose all groups, so they
    need none."""
    is_free = self.num_group == self.topk_group or (group_top == 1 and self.topk_method == "greedy")
    return () if is_free else (self.num_group, self.topk_group, group_top)


def _why_not_groups(self: Router, group_top: int) -> str | None:
    if group_top == 1 and self.topk_method not in ("greedy", "group_limited_greedy"):
        return "its topk_method is unknown"
    if not _groups(self, group_top):
        return None
    groups, chosen, count = self.num_group, self.topk_group, self.weight.shape[0]
    if not (type(groups) is type(chosen) is int and 0 < chosen < groups and count % groups == 0):
        return "its groups do not divide its experts"
    fits = count // groups >= group_top and self.top_k <= chosen * count // groups
    return None if fits else "its chosen groups have too few experts"


def _scaled(self: Router, logits: Tensor, *options: object) -> tuple[Tensor, Tensor]:
    weights, experts = ops.moe_route(logits, self.top_k, *options)
    return weights * self.routed_scaling_factor, experts


def _deepseek_v3(self: Router, x: Tensor, product: _Product) -> _Routing:
    logits = product(x.float(), self.weight.float())
    options = "sigmoid", bool(self.norm_topk_prob), self.e_score_correction_bias
    return logits, *_scaled(self, logits, *options, *_groups(self))


def _minicpm5(self: Router, x: Tensor, product: _Product) -> _Routing:
    with torch.autocast(x.device.type, enabled=False):
        return _deepseek_v3(self, x, product)


def _beam(self: Router, x: Tensor, product: _Product) -> _Routing:
    logits = product(x.float(), self.weight.float())
    options = "sigmoid", bool(self.norm_topk_prob), self.e_score_correction_bias
    return logits, *ops.moe_route(logits, self.top_k, *options, *_groups(self))


def _deepseek_v2(self: Router, x: Tensor, product: _Product) -> _Routing:
    logits = product(x.float(), self.weight.float())
    return logits, *_scaled(self, logits.float(), "softmax", False, None, *_groups(self, 1))


def _mistral4(self: Router, x: Tensor, product: _Product) -> _Routing:
    logits = product(x, self.weight)
    options = "softmax", bool(self.norm_topk_prob), None
    return logits, *_scaled(self, logits, *options, *_groups(self))


def _mistral_large4(self: Router, x: Tensor, product: _Product) -> _Routing:
    logits = product(x.float(), self.weight.float())
    return logits, *_scaled(self, logits, "softmax", True, None, *_groups(self))


class _Router(NamedTuple):
    # Takes the module, its 2-D input, and the function to use as `F.linear`.
    route: Callable[[Router, Tensor, _Product], _Routing]
    # How many of a group's best experts make its score, if it chooses groups.
    group_top: int = 0
    # Whether its forward flattens the input to [tokens, features].
    flattens: bool = True


_ROUTERS = {
    "Qwen3MoeTopKRouter.forward": _Router(_qwen3),
    "Qwen3_5MoeTopKRouter.forward": _Router(_qwen3_5),
    "MixtralTopKRouter.forward": _Router(_mixtral),
    "GptOssTopKRouter.forward": _Router(_gpt_oss, flattens=False),
    "OpenAIPrivacyFilterTopKRouter.forward": _Router(_privacy_filter, flattens=False),
    "DeepseekV3TopkRouter.forward": _Router(_deepseek_v3, 2),
    "MiniCPM5MoeTopkRouter.forward": _Router(_minicpm5, 2),
    "BeamTopKRouter.forward": _Router(_beam, 2),
    "DeepseekV2TopkRouter.forward": _Router(_deepseek_v2, 1),
    "Mistral4TopkRouter.forward": _Router(_mistral4, 2),
    "MistralLarge4TextTopkRouter.forward": _Router(_mistral_large4, 2),
}


def code_name(module: nn.Module) -> str | None:
    """Return the name of the router whose code the module has, or should have by its class."""
    cls = declared_class(type(module))
    try:
        found = upstream.digest_of(cls.forward)
    except Unreadable:
        found = None
    names = [name for name in _ROUTERS if found in upstream.KNOWN[name].digests]
    names += [name for name in _ROUTERS if name == f"{cls.__name__}.forward"]
    return names[0] if names else None


class Routers(Rule["Router"]):
    op = "moe_route"

    def concerns(self, module: nn.Module) -> bool:
        return {"top_k", "hidden_dim"} <= vars(module).keys() and code_name(module) is not None

    def obstacle(self, module: Router) -> str | None:
        return why_not_for(module.weight)

    def replace(self, module: nn.Module, options: Options) -> Replacement:
        name = str(code_name(module))
        facts = upstream.relied_on(name, declared_class(type(module)).forward)
        route, group_top, flattens = _ROUTERS[name]
        check = Check([*facts, guards.asks(_why_not_groups, group_top)] if group_top else facts)

        def product(x: Tensor, *operands: Tensor) -> Tensor:
            if "linear" in options.ops and policy.uses("linear", x, options.any_device):
                return ops.linear(x, *operands)
            return nn.functional.linear(x, *operands)

        def forward(self: Router, hidden_states: Any = None, **named: object) -> object:
            if named or not takes(hidden_states, self.weight) or check.fails(self):
                return NotImplemented
            x = hidden_states.reshape(-1, self.hidden_dim) if flattens else hidden_states
            if x.dim() != 2 or not policy.uses(Routers.op, x, options.any_device, x.shape[0]):
                return NotImplemented
            return route(self, x, product)

        return Replacement(forward, check)
