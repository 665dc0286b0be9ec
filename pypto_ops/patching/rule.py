"""What a rule is: whom it concerns, what stands in its way, and what it does to a module."""

import ast
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from pypto_ops.formulas.formula import Formula
from pypto_ops.patching.guards import Check

if TYPE_CHECKING:
    from pypto_ops.patching.reader.rewrite import Copy

# The attribute in which a patched module keeps its plan.
PLAN = "_pypto_patch"


class Options(NamedTuple):
    """What a user has asked for."""

    ops: tuple[str, ...]
    # Whether the ops were named, and so run on an NPU even where they are not its default.
    any_device: bool = False


class Replacement(NamedTuple):
    """Code that stands in for a module's whole forward."""

    # Takes the module and its forward's arguments. NotImplemented leaves the call to that forward.
    forward: Callable[..., Any]
    # What `forward` tests before it does anything, so that the report can ask the same.
    check: Check


class Wrapper(NamedTuple):
    """Code that runs round a method, whatever that method is by then."""

    method: str
    # Takes the function that would have been called, the module, and the method's arguments.
    call: Callable[..., Any]
    check: Check


class Rule:
    """One feature of `patch`. A rule overrides the methods that it needs."""

    # The name by which users choose it, and which the report shows.
    op = ""
    # Ops that would do as well, so that a module which has one of them does not lack this one.
    alternatives: tuple[str, ...] = ()
    # For one of torch's layers, whether the op runs whoever calls it.
    needs_no_parent = False

    def is_chosen(self, options: Options) -> bool:
        return self.op in options.ops

    def concerns(self, module: nn.Module) -> bool:
        """Tell whether `module` is of the kind that the op is for."""
        return False

    def obstacle(self, module: nn.Module) -> str | None:
        """Return what keeps the op from this instance now, whatever its code is."""
        return None

    def why_absent(self, module: nn.Module) -> str | None:
        """Return why a module that it concerns has no code for the op. None says that the op runs
        without any."""
        return f"{type(module).__name__} has no formula that {self.op} computes"

    def is_worth_a_row(self, module: nn.Module, failure: Exception | None) -> bool:
        """Tell whether a skip is reported to those who did not name the op. `failure` is what
        `replace` raised, if anything."""
        return True

    def edit(self, copy: "Copy") -> None:
        """Change the copy of a function, before formulas are looked for."""

    def swap(self, copy: "Copy", node: ast.Call | ast.Subscript) -> ast.expr | None:
        """Return what takes the place of a call or a lookup in the copy of a function."""
        return None

    def replace(self, module: nn.Module, options: Options) -> Replacement | None:
        """Return the forward for modules like this one. Unreadable says why there is none."""
        return None

    def wrap(self, module: nn.Module, options: Options) -> Wrapper | None:
        """Return what runs round a method of modules like this one, or raise Unreadable."""
        return None

    def attachment(self, module: nn.Module) -> Callable[[nn.Module, bool], None] | None:
        """Return what to call with True once such a module is patched or copied, and with False
        before it is unpatched."""
        return None


class Choice(NamedTuple):
    """The rules and the formulas that some options choose."""

    options: Options
    rules: list[Rule]
    formulas: list[Formula]
