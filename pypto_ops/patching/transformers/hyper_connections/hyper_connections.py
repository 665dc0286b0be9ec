"""Replaces the forward of DeepSeek-V4's hyper-connection with `mhc_pre`.

That forward has a loop, which a formula cannot express, so it is recognised by its digest.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from pypto_ops import policy
from pypto_ops.formulas import spellings
from pypto_ops.formulas.operands import is_size, takes
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Check
from pypto_ops.patching.reader.graph import patched
from pypto_ops.patching.reader.proofs import computes, own_attribute
from pypto_ops.patching.reader.source import Unreadable
from pypto_ops.patching.rule import Options, Replacement, Rule
from pypto_ops.patching.transformers import upstream

if TYPE_CHECKING:
    from pypto_ops.patching.interfaces import HyperConnection


class MhcPre(Rule):
    op = "mhc_pre"

    def concerns(self, module: nn.Module) -> bool:
        return "hc_sinkhorn_iters" in vars(module) and "input_norm" in module._modules

    def replace(self, module: nn.Module, options: Options) -> Replacement:
        stock, owner = declared_class(type(module)).forward, patched(module)
        name = "DeepseekV4HyperConnection.forward"
        facts = upstream.relied_on(name, stock, owner, but=["input_norm"])
        if (norm := computes(owner, "input_norm", spellings.unit, "x")) is None:
            raise Unreadable("its input_norm is not a plain RMSNorm")
        check, eps_name = Check([*facts, *norm.facts]), own_attribute(norm, "eps")

        def forward(self: HyperConnection, streams: Any = None, **named: object) -> object:
            if named or not takes(streams, self.fn) or streams.dim() != 4 or check.fails(self):
                return NotImplemented
            eps, rounds = getattr(self.input_norm, eps_name), self.hc_sinkhorn_iters
            if not (is_size(eps) and is_size(self.hc_eps) and rounds >= 1):
                return NotImplemented
            if not policy.uses(MhcPre.op, streams, options.any_device):
                return NotImplemented
            weights = self.fn, self.base, self.scale
            return torch.ops.pypto.mhc_pre(streams, *weights, rounds, self.hc_eps, eps)

        return Replacement(forward, check)
