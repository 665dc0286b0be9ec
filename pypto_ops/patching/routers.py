"""Puts `moe_route` into the routers of transformers that compute it.

They branch, and renormalise in place, so each is known by the digest of its forward.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pypto_ops.patching import guards, source
from pypto_ops.patching.experts import why_not_for
from pypto_ops.patching.formulas import TAKEOVERS, Takeover
from pypto_ops.patching.guards import takes

ops = torch.ops.pypto
# Takes the module and its input's rows. Returns the logits, the weights and the experts.
_Router = Callable[[Any, Tensor], Any]


def _logits(self: Any, x: Tensor, weight: Tensor) -> Tensor:
    options = self.__dict__[guards.PLAN].options
    if "linear" in options.ops and (x.is_cpu or options.any_device):
        return ops.linear(x, weight)
    return torch.nn.functional.linear(x, weight)


def _qwen3_5(self: Any, x: Tensor, renormalize: bool = True) -> Any:
    logits = _logits(self, x, self.weight)
    return logits, *ops.moe_route(logits, self.top_k, "softmax", renormalize)


def _qwen3(self: Any, x: Tensor) -> Any:
    return _qwen3_5(self, x, bool(self.norm_topk_prob))


def _mixtral(self: Any, x: Tensor) -> Any:
    logits = _logits(self, x, self.weight)
    return logits, *ops.moe_route(logits.float(), self.top_k)


def _deepseek_v3(self: Any, x: Tensor) -> Any:
    """With every group of experts allowed, as in GLM-4.5 and Kimi K2."""
    if self.topk_group != self.num_group:
        return NotImplemented
    logits = _logits(self, x.float(), self.weight.float())
    options = "sigmoid", bool(self.norm_topk_prob), self.e_score_correction_bias
    weights, experts = ops.moe_route(logits, self.top_k, *options)
    return logits, weights * self.routed_scaling_factor, experts


_ROUTERS: dict[str, _Router] = {
    "e1cb66e4ba5aca68": _qwen3,
    "e7e6ab30613e4e9d": _qwen3_5,
    "7a04ebe00575119d": _mixtral,
    "2db8c91d002dc0b6": _deepseek_v3,
}


def _takeover(known: str, router: _Router) -> Takeover:
    def concerns(module: Any) -> bool:
        if not {"top_k", "hidden_dim"} <= vars(module).keys():
            return False
        if getattr(module, "topk_group", None) != getattr(module, "num_group", None):
            return False
        return source.forward_digest(module) == known

    def obstacle(module: Any) -> str | None:
        return why_not_for(module.weight)

    def forward(self: Any, hidden_states: Any = None, **named: Any) -> Any:
        if named or not takes(hidden_states, self.weight):
            return NotImplemented
        return router(self, hidden_states.reshape(-1, self.hidden_dim))

    return Takeover("moe_route", concerns, obstacle, forward)


TAKEOVERS.extend(_takeover(*entry) for entry in _ROUTERS.items())
