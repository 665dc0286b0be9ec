"""The `Rule` interface. A rule implements one feature of `patch`: it says which modules the feature
applies to, what prevents it, and how their code changes."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from torch import nn

from pypto_ops.formulas.formula import Formula
from pypto_ops.patching.guards import Check

if TYPE_CHECKING:
    from pypto_ops.patching.reader.rewrite import Copy

# The kind of module that a rule's `concerns` accepts.
M = TypeVar("M", bound=nn.Module)

# The attribute in which a patched module keeps its plan.
PLAN = "_pypto_patch"


class Options(NamedTuple):
    """What a user has asked for."""

    ops: tuple[str, ...]
    # Whether the user named the ops. They then run on an NPU even where they are not the default.
    any_device: bool = False


class Replacement(NamedTuple):
    """Code that replaces a module's whole forward."""

    # Takes the module and its forward's arguments. It returns NotImplemented to fall back.
    forward: Callable[..., object]
    # The check that `forward` makes first. The report asks it too.
    check: Check


class Wrapper(NamedTuple):
    """Code that runs around a method, even if that method is later replaced."""

    method: str
    # Takes the function that would have been called, the module, and the method's arguments.
    call: Callable[..., object]
    check: Check


class Rule(Generic[M]):
    """One feature of `patch`. A rule overrides the methods that it needs."""

    # The name by which users choose it, and which the report shows.
    op = ""
    # Ops that do the same job. This op is not reported as missing if the module has one of them.
    alternatives: tuple[str, ...] = ()
    # For an `nn.Linear`, whether the op runs even if the layer's parent is not patched.
    needs_no_parent = False

    def is_chosen(self, options: Options) -> bool:
        return self.op in options.ops

    def concerns(self, module: nn.Module) -> bool:
        """Tell whether `module` is of the kind that the op is for."""
        return False

    def obstacle(self, module: M) -> str | None:
        """Return why this instance cannot use the op now, for a reason other than its code."""
        return None

    def why_absent(self, module: nn.Module) -> str | None:
        """Return why the op was not found in the code of a module that the rule concerns. None
        means that the op needs no change to that code."""
        return f"{type(module).__name__} has no formula that {self.op} computes"

    def is_worth_a_row(self, module: nn.Module, failure: Exception | None) -> bool:
        """Tell whether to report a skip even if the user did not name the op. `failure` is what
        `replace` raised, if anything."""
        return True

    def edit(self, copy: Copy) -> None:
        """Change the copy of a function, before formulas are looked for."""

    def swap(self, copy: Copy, node: ast.Call | ast.Subscript) -> ast.expr | None:
        """Return a replacement for a call or a subscript in the copy of a function, or None."""
        return None

    def replace(self, module: M, options: Options) -> Replacement | None:
        """Return a forward for modules like this one, or raise Unreadable with the reason."""
        return None

    def wrap(self, module: nn.Module, options: Options) -> Wrapper | None:
        """Return a wrapper for a method of modules like this one, or raise Unreadable."""
        return None

    def attachment(self, module: nn.Module) -> Callable[[nn.Module, bool], None] | None:
        """Return a callback. It gets the module and True once that is patched or copied, and False
        before it is unpatched."""
        return None


class Choice(NamedTuple):
    """The rules and the formulas that some options choose."""

    options: Options
    rules: list[Rule]
    formulas: list[Formula]
