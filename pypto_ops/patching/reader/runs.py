"""Substitutes ops for formulas in a run, which is a sequence of statements without a branch.

The run is first flattened to one operation per line, each with its own temporary, in the original
order. A formula's lines stay, but run only if a fact has failed or the op has declined:

    result = None if fails(self) else fused(gate, up)
    if result is None:
        active = self.act_fn(gate)
        result = active * up
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn

from pypto_ops.formulas import terms
from pypto_ops.formulas.formula import Formula
from pypto_ops.formulas.terms import Match, Term
from pypto_ops.patching import guards
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader import source, trees
from pypto_ops.patching.reader.graph import EFFECT, Reader, constant, label_of
from pypto_ops.patching.reader.liveness import Live, loads

_TEMPORARY = "_pypto_t"
_EAGER = ast.Call, ast.BinOp, ast.UnaryOp, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple
_ARITHMETIC = ("add", "sub", "mul", "div")


def _operands(node: ast.AST, is_variable: Callable[[str | None], bool]) -> list[ast.expr]:
    """Return the subexpressions of `node`, if it always evaluates all of them in this order.

    A callee stays inside its call, where rules can recognise it.
    """
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        return [node.left, *node.comparators]
    if not isinstance(node, (*_EAGER, ast.List)):
        return []
    if source.root(node) and not is_variable(source.root(node)):
        return []
    parts = [
        part.value if isinstance(part, (ast.Starred, ast.keyword)) else part
        for part in ast.iter_child_nodes(node)
    ]
    if isinstance(node, ast.Call):
        callee, parts = node.func, parts[1:]
        if isinstance(callee, ast.Attribute) and _operands(callee, is_variable):
            parts.insert(0, callee.value)
        elif not source.root(callee):
            parts.insert(0, callee)
    return [part for part in parts if isinstance(part, ast.expr)]


def _names_in_choice(node: ast.AST) -> list[ast.Name]:
    """Return what `a if b else c` may read, unless it has variables of its own."""
    inside = list(trees.walk(node)) if isinstance(node, ast.IfExp) else []
    has_scope = any(isinstance(each, (ast.Lambda, ast.comprehension)) for each in inside)
    return [] if has_scope else [each for each in inside if isinstance(each, ast.Name)]


def _flatten(run: list[ast.stmt], own: set[str]) -> list[ast.stmt]:
    lines: list[ast.stmt] = []
    # The temporary that has each variable's value.
    held: dict[str, str] = {}

    def add(names: list[str], value: ast.expr, at: ast.AST, unpacks: bool = False) -> None:
        stored: list[ast.expr] = [ast.Name(name, ast.Store()) for name in names]
        target = ast.Tuple(stored, ast.Store()) if unpacks else stored[0]
        lines.append(ast.copy_location(ast.Assign([target], value), at))

    def hoist(node: ast.expr) -> ast.expr:
        """Add the lines that compute `node`, and return the variable that then holds it."""
        variable = getattr(node, "id", "")
        if isinstance(node, ast.Constant) or variable == "self":
            return node
        if variable not in held:
            parts = _operands(node, lambda name: name in own and name != "self")
            parts += (name for name in _names_in_choice(node) if name.id in held)
            value = trees.copied(node, {part: hoist(part) for part in parts})
            add([name := f"{_TEMPORARY}{len(lines)}"], value, node)
            if variable not in own:
                return ast.Name(name, ast.Load())
            held[variable] = name
        return ast.Name(held[variable], ast.Load())

    for line in run:
        value, names = hoist(source.value_of(line)), source.targets(line)
        if not names:
            lines.append(trees.copied(line, {source.value_of(line): value}))
            continue
        parts = [value]
        if source.unpacks(line):
            temporaries = [f"{_TEMPORARY}{len(lines)}_{index}" for index in range(len(names))]
            add(temporaries, value, line, unpacks=True)
            parts = [ast.Name(name, ast.Load()) for name in temporaries]
        for name, part in zip(names, parts, strict=True):
            add([name], part, line)
            held.pop(name, None)
            if isinstance(part, ast.Name) and part.id.startswith(_TEMPORARY):
                held[name] = part.id
    return lines


def _is_metadata(term: Term) -> bool:
    """Tell whether a term is a constant, a size or a setting, and not a computed tensor."""
    if term.op in ("known", "attribute"):
        return term.op == "known" or bool(term.path) or term.value in ("shape", "dtype", "device")
    is_sum = term.op in ("subscript", "slice", "tuple", "floordiv", "neg", *_ARITHMETIC)
    return is_sum and all(_is_metadata(arg) for arg in term.args)


def _is_torchs_layer(callee: Term | None) -> bool:
    """Tell whether this is one of torch's layers, which only its parent can replace with an op."""
    layer = callee.value if callee and callee.path else None
    return isinstance(layer, nn.Module) and source.is_torchs(type(layer).forward)


def _facts_if_harmless(term: Term) -> list[Fact] | None:
    """Return the facts under which computing `term` modifies no tensor, or None if it may."""
    callee = term.origin
    is_child = callee and callee.path and isinstance(callee.value, nn.Module)
    if is_child and guards.is_quiet_class(type(callee.value)) and guards.is_quiet_class(nn.Linear):
        reason = f"its {label_of(callee.path)} {{}}"
        quiet = Fact(f"{{0}}({callee.path})", (guards.why_it_may_write,), reason)
        return [*callee.needs, *guards.plain_calls(nn.Linear), quiet]
    is_read = callee or term.op == "through"
    return None if term.op == EFFECT else list(term.needs) if is_read else []


@dataclass
class Use:
    """A match of a formula to some lines of a run."""

    formula: Formula
    # The lines that run only if the op does not. The last gives the result.
    lines: list[int]
    # Code for each operand, and the variables of the results.
    operands: list[str]
    results: list[str]
    facts: list[Fact]
    # Code for the operands that are known before any call, by their names.
    settings: dict[str, str]
    # The lines that assign the second result to a variable, and so must move after the op.
    waiting: list[int]
    # Whether the op may be used only without gradients. One cause is that other code gets the
    # second result, whose `.grad` would lack the part that flows inside the op. The other is that
    # later code modifies an operand, which the op's backward may need although stock's does not.
    without_gradients: bool


class Run:
    """The lines of a run. Later code may read what is `live`, and write to what is `written`."""

    def __init__(self, run: list[ast.stmt], reader: Reader, live: Live, written: set[str]) -> None:
        self.lines, self.live = _flatten(run, reader.own), live
        # The variables that closures may read at any time.
        self.cells = set(reader.function.__code__.co_cellvars)
        self.written: set[Term] = set()
        # For each line, its value and the lines whose results it reads.
        self.values: list[Term] = []
        self.reads: list[set[int]] = []
        # The first temporary that holds each value, and its line.
        self.names: dict[Term, str] = {}
        self.places: dict[Term, int] = {}
        # The line that last set each variable.
        self.setters: dict[str, int] = {}
        for place, line in enumerate(self.lines):
            self.reads.append({self.setters[k] for k in loads(line).read if k in self.setters})
            names = source.targets(line)
            if names:
                reader.assign(line)
            self.values.append(reader.variables[names[0]] if names else Term(EFFECT))
            if written & {*names, getattr(source.value_of(line), "id", None)}:
                self.written.add(self.values[-1])
            for name in names:
                self.setters[name] = place
                if name.startswith(_TEMPORARY):
                    self.names.setdefault(reader.variables[name], name)
                    self.places.setdefault(reader.variables[name], place)

    def _variable(self, place: int) -> str | None:
        """Return the function's own variable that a line sets, if it does."""
        names = source.targets(self.lines[place])
        return names[0] if names and not names[0].startswith(_TEMPORARY) else None

    def _is_idle(self, place: int) -> bool:
        """Tell whether a line only renames values, packs them, or reads their metadata."""
        value, line = self.values[place], self.lines[place]
        is_name = bool(self._variable(place)) or source.unpacks(line)
        return is_name or value.op == "tuple" or _is_metadata(value)

    def _outlives(self, place: int, variables: frozenset[str]) -> bool:
        name = self._variable(place)
        return name in self.cells or (name in variables and self.setters[name] == place)

    def _group(self, inside: set[int], results: set[int]) -> set[int] | None:
        """Return the lines that the op replaces, or None if other code needs their values."""
        for place in range(min(inside, default=len(self.lines)), len(self.lines)):
            if self.reads[place] & inside and place not in inside | results:
                is_in_time = place < max(results) or self._variable(place)
                if not (self._is_idle(place) and is_in_time):
                    return None
                if self._outlives(place, self.live.read):
                    return None
                inside.add(place)
        return inside | results

    def _second_result(
        self, shared: int, end: int, group: set[int]
    ) -> tuple[list[int], bool] | None:
        """Return the lines that must move after the op because they read its second result, and
        whether other code gets hold of that result. Return None if they cannot move."""
        holders, waiting, is_shown = {shared}, [], False
        for place in range(shared + 1, len(self.lines)):
            if place in group or not self.reads[place] & holders:
                continue
            if name := self._variable(place):
                holders.add(place)
                waiting += [place] * (place < end)
                is_shown = is_shown or self._outlives(place, self.live.shown)
                if name in self.cells and place < end:
                    return None
            elif place < end:
                return None
            else:
                value = self.values[place]
                is_shown = is_shown or not (value.op in _ARITHMETIC or _is_metadata(value))
        return waiting, is_shown

    def _use(self, formula: Formula, root: Term, match: Match) -> Use | None:
        _, operands, shared = formula.pattern
        results = [root, *([match.met[shared]] if shared else [])]
        if match.computed or not all(value in self.places for value in results):
            return None
        ends, end = {self.places[value] for value in results}, self.places[root]
        covered = (value for value in match.covered if value in self.places)
        inside = {self.places[value] for value in covered if not _is_metadata(value)} - ends
        # A match that lies wholly inside a callee is handled when that callee is rewritten.
        is_elsewhere = root.op == "through" and not inside and not shared
        if is_elsewhere and not (formula.is_users and _is_torchs_layer(root.origin)):
            return None
        for place in range(min(ends) + 1, end):  # These ask for the second result's dtype or size.
            if min(ends) in self.reads[place] and _is_metadata(self.values[place]):
                inside.add(place)
        if (group := self._group(inside, ends)) is None:
            return None
        # The op skips a formula's assignments to variables, so its lines must not read those.
        if any(self._variable(read) for place in group for read in self.reads[place] & group):
            return None
        second = self._second_result(min(ends), end, group) if shared else ([], False)
        if second is None:
            return None
        facts = [fact for value in (*match.covered, *match.repeated) for fact in value.needs]
        given = []
        for value in (match.met[operand] for operand in operands.values()):
            if self.places.get(value, end) < end and self.places[value] not in group:
                given.append(self.names[value])
            elif path := value.path or (value.op == "known" and constant(value.value).path):
                given.append(path)
                facts += value.needs
            else:
                return None
        start = min(*group, *(self.places.get(value, end) for value in match.repeated), end)
        for place in set(range(start, end)) - group:
            between = [] if self._is_idle(place) else _facts_if_harmless(self.values[place])
            if between is None:
                return None
            facts += between
        names = [self.names[value] for value in results]
        is_written = not self.written.isdisjoint(match.met[each] for each in operands.values())
        paths = {name: match.met[operand].path for name, operand in operands.items()}
        settings = {name: path for name, path in paths.items() if path}
        return Use(
            formula,
            sorted(group),
            given,
            names,
            facts,
            settings,
            second[0],
            second[1] or is_written,
        )

    def uses(self, formulas: list[Formula]) -> Iterator[Use]:
        """Yield the matches, the last and largest first. No two share a line."""
        taken: set[int] = set()
        for root, end in reversed(self.places.items()):
            if end in taken or _is_metadata(root):
                continue
            found = (
                self._use(formula, root, match)
                for formula in formulas
                if terms.may_match(formula.pattern.root, root)
                for match in terms.matches(formula.pattern.root, root, Match({}))
            )
            if use := next((u for u in found if u and taken.isdisjoint(u.lines)), None):
                taken.update(use.lines)
                yield use

    def rewritten(self, uses: list[tuple[Use, str, str]]) -> list[ast.stmt]:
        """Return the rewritten run. Each use comes with the code of its check and its op's name."""
        slots: list[list[ast.stmt]] = [[line] for line in self.lines]
        for use, fails, fused in uses:
            self._write(slots, use, fails, fused)
        return _with_frees([line for slot in slots for line in slot], set())

    def _write(self, slots: list[list[ast.stmt]], use: Use, fails: str, fused: str) -> None:
        result, end = use.results[0], self.setters[use.results[0]]
        at, is_off = self.lines[end], f"_pypto_off{end}"
        own = [place for place in use.lines if place <= end and not self._variable(place)]
        others = (p for p in range(own[0], end) if p not in use.lines and not self._is_idle(p))
        # If a fact has failed, the formula's lines keep their order relative to the calls between.
        last_call = max(others, default=-1)
        early = [place for place in own if place < last_call]

        def block(test: str, lines: list[ast.stmt]) -> ast.If:
            return source.branch(test, lines, [], at)

        for place in (*use.lines, *use.waiting):
            slots[place] = [block(is_off, [self.lines[place]])] if place in early else []
        slots[own[0] if early else end].insert(0, source.statement(f"{is_off} = {fails}", at))
        call = f"{result} = None if {is_off} else {fused}({', '.join(use.operands)})"
        again = [trees.copied(self.lines[place]) for place in early]
        stock = [block(f"not {is_off}", again)] if early else []
        declined = block(f"{result} is None", stock + [self.lines[p] for p in own[len(early) :]])
        if len(use.results) > 1:
            declined.orelse = [source.statement(f"{', '.join(use.results)} = {result}", at)]
        slots[end] += [source.statement(call, at), declined]
        for place in use.waiting:
            later = (self._variable(p) for p in range(place + 1, end))
            slots[end] += [] if self._variable(place) in later else [self.lines[place]]


def _with_frees(lines: list[ast.stmt], needed: set[str]) -> list[ast.stmt]:
    """Drop each temporary after its last use, so a tensor is freed as early as in stock code."""
    result: list[ast.stmt] = []
    for line in reversed(lines):
        names = {node.id for node in trees.walk(line) if isinstance(node, ast.Name)}
        done = sorted(name for name in names - needed if name.startswith(_TEMPORARY))
        if isinstance(line, ast.If):
            line.body = _with_frees(line.body, needed)
        if done and not isinstance(line, ast.Return):
            result.append(source.statement(f"{' = '.join(done)} = None", line))
        result.append(line)
        needed = needed | names
    return result[::-1]
