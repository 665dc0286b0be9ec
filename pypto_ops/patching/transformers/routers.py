"""Puts `moe_route` into the routers of transformers that compute it.

They branch, and renormalise in place, so each is known by the digest of its forward.
"""

from collections.abc import Callable
from typing import Any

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

ops = torch.ops.pypto
_Product = Callable[[Tensor, Tensor], Tensor]


def _qwen3_5(self: Any, x: Tensor, product: _Product, renormalize: bool = True) -> Any:
    logits = product(x, self.weight)
    return logits, *ops.moe_route(logits, self.top_k, "softmax", renormalize)


def _qwen3(self: Any, x: Tensor, product: _Product) -> Any:
    return _qwen3_5(self, x, product, bool(self.norm_topk_prob))


def _mixtral(self: Any, x: Tensor, product: _Product) -> Any:
    logits = product(x, self.weight)
    return logits, *ops.moe_route(logits.float(), self.top_k)


def _deepseek_v3(self: Any, x: Tensor, product: _Product) -> Any:
    logits = product(x.float(), self.weight.float())
    options = "sigmoid", bool(self.norm_topk_prob), self.e_score_correction_bias
    weights, experts = ops.moe_route(logits, self.top_k, *options)
    return logits, weights * self.routed_scaling_factor, experts


# Each takes the module, its input's rows and a product. It returns logits, weights and experts.
_ROUTERS: dict[str, Callable[[Any, Tensor, _Product], Any]] = {
    "Qwen3MoeTopKRouter.forward": _qwen3,
    "Qwen3_5MoeTopKRouter.forward": _qwen3_5,
    "MixtralTopKRouter.forward": _mixtral,
    "DeepseekV3TopkRouter.forward": _deepseek_v3,
}


def _why_not_now(module: Any) -> str | None:
    """With every group allowed, as in GLM-4.5 and Kimi K2, DeepSeek-V3's router chooses none."""
    if module.__dict__.get("topk_group") != module.__dict__.get("num_group"):
        return "it chooses groups of experts"
    return None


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


class Routers(Rule):
    op = "moe_route"

    def concerns(self, module: nn.Module) -> bool:
        is_router = {"top_k", "hidden_dim"} <= vars(module).keys() and not _why_not_now(module)
        return is_router and code_name(module) is not None

    def obstacle(self, module: Any) -> str | None:
        return why_not_for(module.weight)

    def replace(self, module: nn.Module, options: Options) -> Replacement:
        name = str(code_name(module))
        facts = upstream.relied_on(name, declared_class(type(module)).forward)
        check, router = Check([*facts, guards.asks(_why_not_now)]), _ROUTERS[name]

        def product(x: Tensor, weight: Tensor) -> Tensor:
            if "linear" in options.ops and policy.uses("linear", x, options.any_device):
                return ops.linear(x, weight)
            return nn.functional.linear(x, weight)

        def forward(self: Any, hidden_states: Any = None, **named: Any) -> Any:
            if named or not takes(hidden_states, self.weight) or check.fails(self):
                return NotImplemented
            x = hidden_states.reshape(-1, self.hidden_dim)
            if not policy.uses(Routers.op, x, options.any_device, x.shape[0]):
                return NotImplemented
            return router(self, x, product)

        return Replacement(forward, check)
