"""The rules for ops that the reader finds by their formulas.

Finding such an op needs no rule. These rules tell the report in which modules a user would expect
the op, so that it can say why the op is missing.
"""

import ast
import re

import torch
from torch import nn

from pypto_ops.formulas.operands import is_ordinary, takes
from pypto_ops.patching import leaves
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.quantized.stacks import is_quantised
from pypto_ops.patching.reader import source, trees
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.rule import Rule


def is_named(module: nn.Module, ending: str) -> bool:
    """Tell whether the name of the module's class, or of a base, ends with this pattern."""
    return any(re.search(f"({ending})$", base.__name__) for base in type(module).__mro__)


def _has(module: nn.Module, part: str) -> bool:
    return any(re.search(part, name) for name in (*module._modules, *module._parameters))


def is_attention(module: nn.Module) -> bool:
    """Tell whether `module` is an attention layer, and not a container that is named like one."""
    return is_named(module, "Attention") and not any(
        is_named(child, "Attention") for child in module.children()
    )


class Plain(Rule):
    """An op that is reported where it is found, and never reported as missing."""

    def __init__(self, op: str) -> None:
        self.op = op


class Linear(Rule):
    op = "linear"

    def concerns(self, module: nn.Module) -> bool:
        return isinstance(module, nn.Linear)

    def obstacle(self, module: nn.Module) -> str | None:
        weights = module.parameters(recurse=False)
        return next(filter(None, (leaves.why_not_weight(w, module) for w in weights)), None)

    def is_worth_a_row(self, module: nn.Module, failure: Exception | None) -> bool:
        """Quantised experts are reported under their own op."""
        return not is_quantised(module)


def _own_copy(x: object) -> object:
    if is_ordinary(x) and takes(x) and x.dtype.itemsize == 2 and torch.is_grad_enabled():
        return x.clone()
    return x


class RmsNorm(Rule):
    """In 16 bits, the stock backward saves an fp32 copy of the input, while ours saves the input
    itself. So the norm gets a clone if its caller may modify the input, as in `x += mlp(norm(x))`.
    """

    op, alternatives = "rms_norm", ("gated_rms_norm",)

    def edit(self, copy: Copy) -> None:
        for node in trees.walk(copy.tree) if copy.written else ():
            match node:
                case ast.Call(callee, [ast.Name(name), *_]) if name in copy.written:
                    if "Norm" in type(copy.read(callee).value).__name__:
                        node.copies_input = True  # type: ignore[attr-defined]

    def swap(self, copy: Copy, node: ast.Call | ast.Subscript) -> ast.expr | None:
        if isinstance(node, ast.Call) and hasattr(node, "copies_input"):
            copy.use(["copies of inputs"])
            node.args[0] = ast.Call(
                source.expression(copy.refer(_own_copy), node), node.args[:1], []
            )
        return None

    def concerns(self, module: nn.Module) -> bool:
        return is_named(module, "RMSNorm")


class GatedRmsNorm(Rule):
    op = "gated_rms_norm"

    def concerns(self, module: nn.Module) -> bool:
        return is_named(module, "RMSNormGated")


class AddRmsNorm(Rule):
    op, alternatives = "add_rms_norm", ("mhc_post",)

    def concerns(self, module: nn.Module) -> bool:
        has_norm = any(is_named(part, "RMSNorm") for part in module.children())
        return has_norm and is_named(module, "DecoderLayer")


class MhcPost(Rule):
    op = "mhc_post"

    def concerns(self, module: nn.Module) -> bool:
        return "attn_hc" in module._modules


class SwiGlu(Rule):
    op, alternatives = "swiglu", ("geglu", "moe_experts")

    def concerns(self, module: nn.Module) -> bool:
        return is_named(module, "MLP|Experts") and _has(module, "gate|^w3$")

    def why_absent(self, module: nn.Module) -> str | None:
        for name, child in module._modules.items():
            if "act" in name:
                return f"its {name} is a {type(child).__name__}"
        return super().why_absent(module)


class Rope(Rule):
    op = "rope"

    def concerns(self, module: nn.Module) -> bool:
        try:
            code = source.layers(declared_class(type(module)).forward)[-1].__code__
        except source.Unreadable:
            return False
        names = " ".join((*code.co_names, *code.co_varnames))
        return is_attention(module) and bool(re.search("rotary|rotate|rope(?!r)", names))


class QkNormRope(Rope):
    op = "qk_norm_rope"

    def concerns(self, module: nn.Module) -> bool:
        return "q_norm" in module._modules and super().concerns(module)
