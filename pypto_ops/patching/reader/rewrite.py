"""Makes a private copy of a function that calls our ops wherever their facts hold.

The copy is made from the installed source, because a forward of our own would go stale as
transformers changes. Every original line stays, in its order, and runs whenever the op that
replaces it does not.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pypto_ops import policy
from pypto_ops.formulas.formula import Formula
from pypto_ops.formulas.terms import Term
from pypto_ops.patching import guards
from pypto_ops.patching.guards import Check, Fact
from pypto_ops.patching.reader import liveness, source, trees
from pypto_ops.patching.reader.graph import Reader, patched
from pypto_ops.patching.reader.liveness import Live
from pypto_ops.patching.reader.runs import Run, Use
from pypto_ops.patching.reader.source import Unreadable
from pypto_ops.patching.rule import Choice

_SIMPLE = ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return


@functools.cache
def fused(
    formula: Formula, is_named: bool, without_gradients: bool = False
) -> Callable[..., Tensor | None]:
    """Return a function of a formula's operands that calls its op, or else returns None."""
    use, when = formula.use, formula.when
    op = policy.SHORT if formula.is_short else formula.op

    def call(*operands: Any) -> Tensor | None:
        if not (when(*operands) and policy.uses(op, operands[0], is_named)):
            return None
        may_train = without_gradients and torch.is_grad_enabled()
        if may_train and any([getattr(operand, "requires_grad", False) for operand in operands]):
            return None
        return use(*operands)

    return call


def _refuse_hidden_names(tree: ast.FunctionDef) -> None:
    """Refuse code that would behave differently outside its class, or with our extra variables."""
    for node in (node for line in tree.body for node in trees.walk(line)):
        name = getattr(node, "attr", getattr(node, "id", ""))
        is_private = name.startswith("__") and not name.endswith("__")
        if is_private or isinstance(node, (ast.Global, ast.Nonlocal)):
            raise Unreadable(f"{tree.name} has global, nonlocal or private names")
        match node:
            case ast.Call(ast.Name("locals" | "eval" | "exec")) | ast.Call(ast.Name("vars"), []):
                raise Unreadable(f"{tree.name} inspects its own local variables")


class Used(NamedTuple):
    """A place in a copy where `op` runs, as long as all the `checks` pass."""

    op: str
    checks: tuple[Check, ...]


class Copy:
    """A copy of `function` with the chosen ops in it. For a method, it serves modules like
    `module`.

    Rules edit its `tree` during construction. The result is `function`, which may be called while
    `facts` hold.
    """

    def __init__(
        self, function: Callable[..., object], choice: Choice, module: nn.Module | None = None,
        callers: tuple[FunctionType, ...] = (),
    ) -> None:  # fmt: skip
        self.inner, self.facts = source.layers(function)[-1], guards.decorated(function)
        self.choice, self.callers = choice, (*callers, self.inner)
        self.tree = trees.copied(source.definition(self.inner))
        first = None if module is None else source.self_name(self.inner)
        self.module = module if first else None
        for node in trees.walk(self.tree) if first else ():
            for field in ("id", "arg"):
                if getattr(node, field, None) == first and not isinstance(node, ast.keyword):
                    setattr(node, field, "self")
        self.written = liveness.overwritten(self.tree)
        self.uses: list[Used] = []
        # Notes that rules keep about the copy, each under its own key.
        self.notes: dict[str, set[str]] = {}
        # Why each rule could not edit the copy, by its op.
        self.failures: dict[str, Unreadable] = {}
        self._names: dict[str, object] = {}
        _refuse_hidden_names(self.tree)
        for rule in choice.rules:
            rule.edit(self)
        self.tree.body = self._block(self.tree.body, Live())
        self.tree.body = [source.edited(line, self._swap) for line in self.tree.body]
        self.function = source.rebuild(function, self.tree, self._names) if self.uses else function
        self.module = None  # The copy must not keep the module alive.

    def _reader(self) -> Reader:
        return Reader(self.inner, {} if self.module is None else {"self": patched(self.module)})

    def read(self, node: ast.AST) -> Term:
        """Return the term for a dotted name such as `a.b.c`, as it is anywhere in the function."""
        return self._reader().read(node) if source.root(node) else Term("unknown")

    def refer(self, thing: object) -> str:
        """Return a name under which the copy's code finds `thing`."""
        found = (name for name, known in self._names.items() if known is thing)
        self._names[name := next(found, f"_pypto_k{len(self._names)}")] = thing
        return name

    def use(self, ops: Iterable[str | Used], facts: Iterable[Fact] = ()) -> str:
        """Record that `ops` run while `facts` hold. Return an expression that is true once they
        fail."""
        check = Check(facts)
        for each in ops:
            op, checks = each if isinstance(each, Used) else (each, ())
            self.uses.append(Used(op, (check, *checks)))
        owner = "self" if self.module is not None else "None"
        return f"{self.refer(check.fails)}({owner})" if check.facts else "False"

    def instead(
        self, node: ast.expr, ours: object, ops: Iterable[str | Used], facts: Iterable[Fact]
    ) -> ast.expr:
        """Return code that gives `ours` while `facts` hold, and otherwise what `node` gives."""
        fails, name = (source.expression(x, node) for x in (self.use(ops, facts), self.refer(ours)))
        return ast.copy_location(ast.IfExp(fails, node, name), node)

    def helper(
        self, function: Callable[..., object], module: nn.Module | None = None
    ) -> Copy | None:
        """Return a copy of a function that this one calls, if that has any of our ops."""
        try:
            if source.layers(function)[-1] in self.callers:
                return None
            helper = Copy(function, self.choice, module, self.callers)
        except Unreadable:
            return None
        return helper if helper.uses else None

    def _block(self, lines: list[ast.stmt], live: Live) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        while lines:
            *lines, last = lines
            run = [last]
            if isinstance(last, _SIMPLE) and last.value is not None and not _has_walrus(last):
                # Only a run's last statement may do more than set variables.
                while lines and source.targets(lines[-1]) and not _has_walrus(lines[-1]):
                    run.insert(0, lines.pop())
                ahead = liveness.before_all(run, live)
                result[:0] = self._run(run, Live() if isinstance(last, ast.Return) else live)
            else:
                ahead = liveness.before(last, live)
                if isinstance(last, (ast.If, ast.For, ast.While, ast.With)):
                    # A loop may come back to any of its lines.
                    inner = live.join(ahead) if isinstance(last, (ast.For, ast.While)) else live
                    last.body = self._block(last.body, inner)
                    if not isinstance(last, ast.With):
                        last.orelse = self._block(last.orelse, inner)
                result[:0] = run
            live = ahead
        return result

    def _run(self, lines: list[ast.stmt], live: Live) -> list[ast.stmt]:
        if not self.choice.formulas:
            return lines
        run = Run(lines, self._reader(), live, self.written)
        uses = []
        for use in run.uses(self.choice.formulas):
            is_named = self.choice.options.any_device or use.formula.is_users
            call = fused(use.formula, is_named, use.without_gradients)
            used = Used(use.formula.op, _checks_of_settings(use))
            uses.append((use, self.use([used], use.facts), self.refer(call)))
        return run.rewritten(uses) if uses else lines

    def _swap(self, node: ast.AST) -> ast.AST:
        """Swap only calls and subscripts. Code that stores a function would notice a copy."""
        if not isinstance(node, (ast.Call, ast.Subscript)):
            return node
        for rule in self.choice.rules:
            if (swapped := rule.swap(self, node)) is not None:
                return ast.copy_location(swapped, node)
        match node:
            case ast.Call(ast.Attribute(ast.Call(ast.Name("super"), given), name)):
                self._swap_inherited(node, given, name)
            case ast.Call(ast.Attribute(base, name), [ast.Name("self"), *_]) if isinstance(
                self.read(base).value, type
            ):
                self._swap_unbound(node, self.read(base), name)
            case ast.Call(callee):
                self._swap_helper(node, self.read(callee))
        return node

    def _swap_helper(self, call: ast.Call, callee: Term) -> None:
        function = source.plain(callee.value)
        if callee.op != "known" or not isinstance(function, FunctionType):
            return
        if not source.is_library(function) and (helper := self.helper(function)):
            facts = [*callee.needs, *helper.facts, *guards.unwrapped(callee.value)]
            facts += [guards.NOT_KERNELIZED] * hasattr(self.module, "_kernel_funcs")
            call.func = self.instead(call.func, helper.function, helper.uses, facts)

    def _method(self, function: object) -> Copy | None:
        """Return a copy of a base class's method, whose notes count as this one's."""
        if self.module is None or not isinstance(function, FunctionType):
            return None
        if helper := self.helper(function, self.module):
            for key, values in helper.notes.items():
                self.notes.setdefault(key, set()).update(values)
        return helper

    def _swap_inherited(self, call: ast.Call, given: list[ast.expr], name: str) -> None:
        if given:
            named = self.read(given[0])
            cls, facts = named.value if ast.unparse(given[-1]) == "self" else None, named.needs
        else:
            cls, facts = (
                getattr(source.cells(self.inner).get("__class__"), "cell_contents", None),
                (),
            )
        if not (isinstance(cls, type) and isinstance(self.module, cls)):
            return
        method = getattr(super(cls, type(self.module)), name, None)
        if helper := self._method(method):
            inherited = f"super({{0}}, type(self)).{name} is not {{1}}"
            fact = Fact(inherited, (cls, method), f"its base's {name} was replaced")
            fails = self.use(helper.uses, [*facts, fact, *helper.facts])
            bound = f"{self.refer(functools.partial)}({self.refer(helper.function)}, self)"
            call.func = source.expression(f"{ast.unparse(call.func)} if {fails} else {bound}", call)

    def _swap_unbound(self, call: ast.Call, base: Term, name: str) -> None:
        if helper := self._method(getattr(base.value, name, None)):
            facts = [*base.needs, guards.member(base.value, name), *helper.facts]
            call.func = self.instead(call.func, helper.function, helper.uses, facts)


def _checks_of_settings(use: Use) -> tuple[Check, ...]:
    """Return checks of a formula's settings, for the report. Calls test the same in `when`."""
    test, op = use.formula.settings, use.formula.op
    names = list(inspect.signature(test).parameters) if test else []
    if not (names and use.settings.keys() >= set(names)):
        return ()
    breach = f"not {{0}}({', '.join(use.settings[name] for name in names)})"
    return (Check([Fact(breach, (test,), f"{op} does not take its eps or its weights")]),)


def _has_walrus(line: ast.AST) -> bool:
    return any(isinstance(node, ast.NamedExpr) for node in trees.walk(line))
