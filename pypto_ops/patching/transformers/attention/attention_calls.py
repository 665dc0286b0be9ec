"""Finds where an attention layer calls its attention function.

Sparse and latent attention make some earlier work needless: building the mask, or expanding the
keys. Their rules defer that work and intercept this call, where all operands are known. If the op
then declines, the deferred work is done there.
"""

import ast
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pypto_ops.formulas.operands import PLAIN_TENSORS, takes
from pypto_ops.formulas.terms import Term
from pypto_ops.patching import guards
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.graph import Reader, label_of, patched
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.reader.source import names_in
from pypto_ops.patching.rule import Rule
from pypto_ops.patching.transformers import upstream
from pypto_ops.patching.transformers.attention import attention

# The models that these rules were written for. If their code is not recognised, that is reported.
_FAMILIES = "Qwen4", "DeepseekV2", "DeepseekV3", "GlmMoeDsa", "Glm5Next"
_CHOSEN = "config._attn_implementation"
# With any of these keywords, transformers' SDPA function does more than plain attention.
_HEEDED = "position_bias", "softcap", "s_aux", "cache"


class Site(NamedTuple):
    """A call `function(self, query, key, value, mask, ...)`, which is SDPA while `facts` hold."""

    # Its index among the statements of the forward.
    line: int
    call: ast.Call
    key: str
    value: str
    mask: str
    facts: list[Fact]

    def hand_to(self, copy: Copy, ours: Callable[..., object]) -> None:
        """Change the call to `ours(is_named, function, *args, **kwargs)`."""
        parts = copy.refer(partial), copy.refer(ours), str(copy.choice.options.any_device)
        make, *first = (source.expression(each, self.call) for each in parts)
        self.call.func = ast.copy_location(ast.Call(make, [*first, self.call.func], []), self.call)


def _sdpa_facts(table: Term, owner: Term) -> list[Fact]:
    entries, whose = table.value, label_of(f"{owner.path}.config")
    facts = [Fact(f"{owner.path}.{_CHOSEN} != 'sdpa'", (), f"its {whose} does not choose 'sdpa'")]
    facts += [*table.needs, *guards.entry(entries, "sdpa")]
    facts += guards.method(type(entries), "get_interface")
    return [*facts, *attention.plain_sdpa(entries["sdpa"]).facts]


def find(function: FunctionType, lines: list[ast.stmt], owner: Term) -> Site:
    """Return the call among the `lines` of the forward of `owner`, or raise UnknownCode."""
    tables = {}
    for index, line in enumerate(lines):
        match getattr(line, "value", None), source.targets(line):
            case ast.Call(ast.Attribute(table, "get_interface"), [chosen, _]), [name]:
                is_fixed = names_in(lines).count(name) == 2 and source.root(table)
                if is_fixed and ast.unparse(chosen) == f"self.{_CHOSEN}":
                    tables[name] = Reader(function, {}).read(table)
            case ast.Call(
                callee, [ast.Name("self"), _, ast.Name(key), ast.Name(value), ast.Name(mask)]
            ) as call, _:
                for name in tables.keys() & names_in([callee]):
                    if attention.is_table(tables[name].value):
                        facts = _sdpa_facts(tables[name], owner)
                        return Site(index, call, key, value, mask, facts)
    raise upstream.UnknownCode("it does not call its attention function in a recognised way")


def is_plain(kwargs: dict[str, Any]) -> bool:
    """Tell whether the call's keywords ask for nothing but a scale."""
    is_idle = all([kwargs.get(name) is None for name in _HEEDED]) and not kwargs.get("dropout")
    return is_idle and not isinstance(kwargs.get("scaling"), Tensor)


def are_alike(*tensors: Tensor) -> bool:
    """Tell whether these are plain, unsharded tensors that have one dtype after autocast."""
    if not (takes(*tensors) and all([type(x) in PLAIN_TENSORS for x in tensors])):
        return False
    is_same = all([x.dtype == tensors[0].dtype for x in tensors])
    return is_same or torch.is_autocast_enabled(tensors[0].device.type)


def result(out: Tensor) -> tuple[Tensor, None]:
    """Return an op's result as the attention function does."""
    return out.transpose(1, 2).contiguous(), None


class ForwardRule(Rule):
    """Edits the forward of the modules that it concerns."""

    def edit_forward(self, copy: Copy, owner: Term) -> None:
        """Raises Unreadable, before any change, if the code is not what the op replaces."""
        raise NotImplementedError

    def edit(self, copy: Copy) -> None:
        if copy.module is not None and copy.tree.name == "forward" and self.concerns(copy.module):
            try:
                self.edit_forward(copy, patched(copy.module))
            except source.Unreadable as error:
                copy.failures[self.op] = error.with_traceback(None)

    def is_worth_a_row(self, module: nn.Module, failure: Exception | None) -> bool:
        """Report only unrecognised code in the intended models. Others still run on `attention`."""
        has_changed = isinstance(failure, upstream.UnknownCode)
        return has_changed and type(module).__name__.startswith(_FAMILIES)
