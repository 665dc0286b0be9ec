"""Makes a private copy of a function that uses our ops, and lists what the copy assumes."""

import ast
import contextlib
import copy
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from torch import nn

from pypto_ops.patching import (
    declared,
    growing,
    guards,
    loss,
    loss_proof,
    packing,
    paged,
    patterns,
    source,
)
from pypto_ops.patching.documents import PACKING
from pypto_ops.patching.formulas import FORMULAS, Formula
from pypto_ops.patching.graph import BYPASS, Reader, Term
from pypto_ops.patching.patterns import Options
from pypto_ops.patching.runs import Run

_SIMPLE = ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return
# Expressions that visibly change a variable or a tensor.
_WRITES = re.compile(r":=|_\(|\b(out|inplace)=(?!False)")


class Copy:
    """`function` with our `ops` in it. If it is a method, it serves modules like `module`."""

    def __init__(
        self, function: Any, options: Options, module: nn.Module | None = None,
        enters_children: bool = True, callers: tuple[Any, ...] = (),
    ) -> None:  # fmt: skip
        self.inner, self.options, self.callers = inspect.unwrap(function), options, callers
        self.tree = copy.deepcopy(source.definition(self.inner))
        owner = {"self": Term("known", fact=module, path="self")} if module is not None else {}
        scope = source.scope(self.inner)
        self.reader = lambda: Reader(scope, dict(owner), enters_children)
        self.ops: set[str] = set()
        self.names: dict[str, Any] = {}
        # For each test that must hold, what it is about; and the children that are not called.
        self.tests: dict[str, str] = {}
        self.bypassed: dict[str, Any] = {}
        if re.search(r"^ *(global|nonlocal) |\b__\w+(?<!__)\b", ast.unparse(self.tree), re.M):
            raise source.Unreadable(f"{self.tree.name} has global, nonlocal or private names")
        if module is not None:
            self._edit_model(function, module, scope)
        if growing.OP in options.ops:
            source.edited(self.tree, self._grow)
        self.tree.body = self._block(self.tree.body)
        source.edited(self.tree, self._redirect)
        if "attention" in self.ops:
            paged.redirect_cache_update(self.tree.body, self._name)
        del self.reader  # It would keep the module alive.
        self.function = source.rebuild(function, self.tree, self.names) if self.ops else function
        self.holds = self.compile(" and ".join(self.tests) or "True")

    def compile(self, test: str) -> Callable[[Any], Any]:
        """Return `test` as a function of the module."""
        names = {k: v.cell_contents for k, v in source.cells(self.inner).items()} | self.names
        code = f"lambda _pypto_guards, {', '.join(names)}: lambda self: {test}"
        return eval(code, self.inner.__globals__)(guards, **names)

    def _name(self, thing: Any) -> str:
        name = next((k for k, v in self.names.items() if v is thing), f"_pypto_k{len(self.names)}")
        self.names[name] = thing
        return name

    def _use(self, ops: set[str], thing: Any, relied_on: list[Term]) -> str:
        self.ops |= ops
        for path, test, known in (need for value in relied_on for need in value.needs):
            if test == BYPASS:
                known = self.bypassed.setdefault(path, known)
            self.tests[test.format(path=path, known=self._name(known))] = path.removeprefix("self.")
        return self._name(thing)

    def _edit_model(self, function: Any, module: nn.Module, scope: dict[str, Any]) -> None:
        """Put in what concerns a whole model: its loss, and the masks of a packed batch."""
        if loss.OP in self.options.ops and loss_proof.has_loss(type(module), function):
            with contextlib.suppress(source.Unreadable):
                proof = loss_proof.Proof(self.tree, scope)
                proof.fuse(lambda thing: self._use({loss.OP}, thing, []))
        packing.wrap_mask_makers(
            self.tree, scope, self.options, lambda it: self._use({PACKING}, it, [])
        )

    def _block(self, lines: list[Any]) -> list[ast.stmt]:
        result, run = list[ast.stmt](), list[ast.stmt]()
        for line in (*lines, ast.Pass()):
            is_member = isinstance(line, _SIMPLE) and line.value is not None
            if is_member := is_member and not _WRITES.search(ast.unparse(line)):
                run.append(line)
            # A statement that does more than set variables may change any tensor.
            if run and not (is_member and source.targets(line)):
                result, run = result + self._run(run), []
            if isinstance(line, (ast.If, ast.For, ast.While, ast.With)):
                line.body = self._block(line.body)
                line.orelse = self._block(getattr(line, "orelse", []))  # type: ignore[union-attr]
            result += [] if is_member else [line]
        return result[:-1]

    def _run(self, lines: list[ast.stmt]) -> list[ast.stmt]:
        def name_of(formula: Formula, relied_on: list[Term]) -> str:
            return self._use({formula.op}, patterns.function(formula, self.options), relied_on)

        run = Run(lines, self.reader())
        chosen = [Formula(*f) for f in FORMULAS if f[0] in self.options.ops]
        if not run.use_formulas(chosen, name_of):
            return lines
        # In a loop, the run itself may read what it has set.
        live = source.loads(self.tree, but=lines)
        for index, line in enumerate(lines):
            live |= source.loads(line).difference(*map(source.targets, lines[:index]))
        is_last = isinstance(lines[-1], ast.Return)
        return run.trimmed(set() if is_last else live, set(self.inner.__code__.co_cellvars))

    def _grow(self, node: Any) -> Any:
        """Send a cache's updates through `growing`, which looks at the cache on each call."""
        match node:
            case ast.Call(
                ast.Attribute(ast.Name("cache" | "past_key_values") as cache, "update"),
                [_, _, _, *_],
            ):
                update = functools.partial(growing.update, self.options.any_device)
                name = ast.Name(self._use({growing.OP}, update, []), ast.Load())
                node.args, node.func = [cache, *node.args], ast.copy_location(name, node)
        return node

    def _redirect(self, node: Any) -> Any:
        """Swap only what is called or looked up in, since other code may tell a copy apart."""
        match node:
            case ast.Call(ast.Attribute(_, "get_interface") as lookup):
                lookup.value = self._swap(lookup.value, is_table=True)
            case ast.Subscript(ctx=ast.Load()):
                node.value = self._swap(node.value, is_table=True)
            case ast.Call():
                node.func = self._swap(node.func, is_table=False)
        return node

    def _swap(self, node: Any, is_table: bool) -> Any:
        """Swap a function for its stand-in, or for a copy of it that uses our ops."""
        if not source.root(node):
            return node
        value = self.reader().read(node)
        function, options = source.plain(value.fact), self.options
        if is_table != (type(function).__name__ == "AttentionInterface"):
            return node
        if swap := declared.stand_in(value.fact, options):
            return ast.Name(self._use(*swap, [value]), ast.Load())
        table = None
        if is_table:
            table = declared.Interfaces(function)
            function, options = table.stock, options._replace(any_layout=True)
        elif not source.is_helper(function) or function in self.callers:
            return node
        try:
            helper = Copy(function, options, callers=(*self.callers, function))
        except source.UNREADABLE:
            return node
        if not helper.ops:
            return node
        self.tests[f"{self._name(helper.holds)}(None)"] = f"{function.__name__}'s helper"
        if table:
            table.ours = helper.function
        return ast.Name(self._use(helper.ops, table or helper.function, [value]), ast.Load())
