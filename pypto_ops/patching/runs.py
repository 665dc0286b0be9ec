"""Puts formulas into a run: a sequence of statements without a branch.

The run is first written out with one operation a line, each in a variable of its own and in the
same order. A formula then replaces the line of its result, and the lines that it leaves unused go.
"""

import ast
import copy
from collections.abc import Callable, Iterator
from typing import Any

from pypto_ops.patching import patterns, source
from pypto_ops.patching.formulas import Formula
from pypto_ops.patching.graph import Reader, Term, is_method

# Operations that do nothing but give their result.
_FREE = ("known", "attribute", "tuple", "slice")
# Operations whose result may share the memory of their first operand.
_VIEWS = {"attribute", "subscript", "through", "chunk", "split", "transpose", "unsqueeze"}
_VIEWS |= {"flatten", "float", "to", "type", "type_as"}


def _flatten(run: list[Any], scope: dict[str, Any]) -> list[Any]:
    lines: list[ast.stmt] = []

    def hoist(node: Any) -> ast.expr:
        """Add the lines that compute `node`, and return the variable that then holds it."""
        if isinstance(node, ast.Constant) or getattr(node, "id", None) == "self":
            return node
        parts = [] if source.root(node) in scope else source.evaluated_parts(node)
        # The memo makes deepcopy put each operand's variable in its place.
        value = copy.deepcopy(node, {id(part): hoist(part) for part in parts})
        name = f"_pypto_{len(lines)}"
        lines.append(ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), node))
        return ast.Name(name, ast.Load())

    for line in run:
        lines.append(copy.deepcopy(line, {id(line.value): hoist(line.value)}))
    return lines


class Run:
    """The lines of a run, and the line that first holds each value."""

    def __init__(self, run: list[ast.stmt], reader: Reader) -> None:
        self.lines, self.places = _flatten(run, reader.scope), dict[Term, int]()
        self.unneeded, self.replaced, self.reads = set[int](), set[int](), list[set[Term]]()
        # For the result of a method, the tensor whose method it is.
        self.receivers: dict[Term, Term] = {}
        for place, line in enumerate(self.lines):
            loads = source.loads(line)
            self.reads.append({v for k, v in reader.variables.items() if k in loads})
            if names := source.targets(line):
                reader.assign(line)
                value = reader.variables[names[0]]
                if names[0].startswith("_pypto_"):
                    self.places.setdefault(value, place)
                if isinstance(line.value, ast.Call) and value.op == "unknown":
                    callee = reader.read(line.value.func)
                    self.receivers |= {value: callee.args[0]} if is_method(callee) else {}
                if isinstance(line.value, ast.Name) or value.op in _FREE:
                    self.unneeded.add(place)

    def _bases(self, value: Term) -> list[Term]:
        """Return `value`, and those that it may be a view of."""
        base = value.args[0] if value.op in _VIEWS else self.receivers.get(value)
        return [value, *(self._bases(base) if base else ())]

    def _may_change(self, values: set[Term], start: int, end: int) -> bool:
        """Tell whether unknown code between two lines gets `values` or their views, to write to."""
        values = {base for value in values for base in self._bases(value) if base.op != "known"}
        paths = {value.path for value in values} - {None}
        for value, place in self.places.items():
            is_metadata = value.op == "attribute" and value.fact in ("shape", "dtype", "device")
            if value.path in paths or (values & self.reads[place] and not is_metadata):
                # A tensor's own methods that write are known by their names, and end the run.
                is_own = self.receivers.get(value) in values
                if start < place < end and value.op == "unknown" and not is_own:
                    return True
                values.add(value)
        return False

    def _uses(self, formula: Formula, root: Term) -> Iterator[tuple[int, list[Term], Any]]:
        """Yield the line, the operands and the covered values of each safe use of `formula`."""
        graph, operands = patterns.pattern(formula)
        wanted, shared = graph.args if ":=" in formula.maths else (graph, graph)
        for met, covered in patterns.matches(wanted, root, ({}, ())):
            given = [met[operand] for operand in operands.values()]
            own = [v for v in covered if v in self.places and v.op not in _FREE]
            start, end = min(map(self.places.__getitem__, own)), self.places[root]
            at = next((v for v in own if any(patterns.matches(shared, v, (met, ())))), None)
            # What lies wholly in another function is put in when that function is rewritten.
            if at is None or (root.op == "through" and start == end):
                continue
            # Two norms of one sum cannot both take its line.
            if self.places[at] in self.replaced:
                continue
            is_at_hand = all(v.path or self.places.get(v, end) < self.places[at] for v in given)
            if is_at_hand and not self._may_change({*own, *given}, start, end):
                yield self.places[at], given, covered

    def use_formulas(self, formulas: list[Formula], name_of: Callable[[Formula, Any], str]) -> bool:
        """Use `formulas`, each by `name_of` it and the values that it relies on, if any fits."""
        taken: set[Term] = set()
        for root, end in reversed(self.places.items()):
            uses = ((formula, *use) for formula in formulas for use in self._uses(formula, root))
            if root in taken or root.op in _FREE or not (use := next(uses, None)):
                continue
            formula, place, given, covered = use
            near = {v: f"_pypto_{self.places[v]}" for v in given if self.places.get(v, end) < place}
            name = name_of(formula, [*covered, *(v for v in given if v not in near)])
            results = ", ".join(f"_pypto_{line}" for line in dict.fromkeys((end, place)))
            call = f"{results} = {name}({', '.join(near.get(v) or str(v.path) for v in given)})"
            taken.update(covered)
            self.replaced.add(place)
            self.unneeded.update(self.places.get(value, end) for value in covered)
            self.lines[end] = source.statement("pass", self.lines[end])
            self.lines[place] = source.statement(call, self.lines[place])
        return bool(taken)

    def trimmed(self, live: set[str], always: set[str]) -> list[ast.stmt]:
        """Return the lines that matter, if later code reads the variables `live`."""
        lines: list[ast.stmt] = []
        for place, line in reversed(list(enumerate(self.lines))):
            names, reads = set(source.targets(line)), source.loads(line)
            if place not in self.unneeded or names & (live | always):
                # A tensor is freed as early as in the stock code.
                done = (name for name in (reads | names) - live if name.startswith("_pypto_"))
                freed = [f"del {name}" for name in sorted(done) if name[7:].isdigit()]
                lines[:0] = [line, *(source.statement(text, line) for text in freed)]
                live = live - names | reads
        return lines
