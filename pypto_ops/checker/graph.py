"""Models the effect of PyPTO's calls on the traced graph, and applies the rules on that graph."""

import ast
import math
from collections.abc import Iterator
from contextlib import contextmanager

from pypto_ops.checker.extents import Extents
from pypto_ops.checker.findings import Findings, Rule
from pypto_ops.checker.source import Place
from pypto_ops.checker.values import (
    UNKNOWN,
    Arguments,
    Constant,
    Counter,
    Imported,
    Items,
    Loop,
    Slice,
    Symbolic,
    Tensor,
    Value,
    combine,
    flatten,
    graph_tensors,
    lose_track,
)

_DYNAMIC = (Imported("pypto.DYNAMIC"), Imported("pypto.DYN"))
_TRUE = Constant(True)


class Trace:
    """One entry's graphs. PyPTO starts a new graph on entering and on leaving a pypto.loop."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.parameters: dict[Tensor, Place] = {}
        self.branch_depth = 0
        self.has_unseen_code = False
        self.may_have_more_tensors = False  # an annotation could not be evaluated
        self._extents = Extents(findings)
        self._graph = 0
        self._loops: list[Loop] = []
        self._open_loops: list[Loop] = []
        self._early_reads: list[tuple[Tensor, Place]] = []
        self._rebound: list[tuple[Tensor, Place, str, bool]] = []

    @property
    def in_loop(self) -> bool:
        return bool(self._open_loops)

    def add_parameter(self, annotation: Tensor, place: Place) -> Tensor:
        shape = annotation.shape
        if isinstance(shape, Items):
            known = [size for size in shape.items if size != Constant(...)]
            shape = Items(
                [Symbolic() if size in _DYNAMIC else size for size in known],
                complete=shape.complete and 0 < len(known) == len(shape.items),
            )
        tensor = Tensor(shape)
        self.parameters[tensor] = place
        return tensor

    def call(self, name: str, arguments: Arguments, place: Place) -> Value:
        """The result of ``pypto.<name>(...)``."""
        first = arguments.get(0, "input")
        match name:
            case "Tensor" | "tensor":
                return self.declare(arguments.get(0, "shape"), arguments.get(1, "dtype"))
            # PyPTO's `with pypto.function(...)` form, which takes the kernel's tensors.
            case "function":
                lose_track(arguments.all())
                return UNKNOWN
            case "frontend.dynamic":
                return Symbolic()
            case "loop" | "loop_unroll":
                return _loop(name, arguments, place)
            case "is_loop_begin" | "is_loop_end":
                self._check_loop_index(name, arguments.get(0, "scalar"), place)
                return Symbolic()
            case "min" | "max" | "ceildiv":
                return combine(arguments.all())
            case "set_vec_tile_shapes" | "set_cube_tile_shapes":
                self._check_static(arguments.all(), "a tile shape", place)
                return UNKNOWN
            case "assemble":
                *sources, target = arguments.positional or [UNKNOWN]
                self._assemble(target, sources, place)
                return UNKNOWN
            case "reshape" if arguments.keywords.get("inplace") == _TRUE:
                for loop in self._open_loops[-1:]:
                    loop.needs_own_graph = True
                lose_track([first])
                return Tensor(reshaped_from=first if isinstance(first, Tensor) else None)
            case "view":
                self._check_static([arguments.get(1, "shape")], "the shape of a view", place)
            case "add" | "sub" | "mul" | "div":
                self.check_finite(arguments.all(), place)
            case "experimental.set_operation_options":
                self._extents.set_options(arguments)
            case "zeros" | "ones" | "full" | "arange":
                return self._extents.of_call(name, Tensor(), arguments, place)
        if name.endswith("_") or name == "scatter_update" or "." in name:
            lose_track(arguments.all())
        return self._extents.of_call(name, self.compute(arguments.all(), place), arguments, place)

    def call_method(self, tensor: Tensor, name: str, arguments: Arguments, place: Place) -> Value:
        if name == "move":
            self._move(tensor, arguments.all(), place)
        elif name == "assemble":
            self._assemble(tensor, arguments.all(), place)
        elif not name.endswith("_cache_policy"):
            with_self = [tensor, *arguments.positional]
            return self.call(name, Arguments(with_self, arguments.keywords), place)
        return UNKNOWN

    def declare(self, shape: Value | None, dtype: Value | None) -> Tensor:
        missing = tuple(name for name, v in (("shape", shape), ("dtype", dtype)) if v is None)
        return Tensor(shape or UNKNOWN, missing, declared=True, branch_depth=self.branch_depth)

    def compute(self, operands: list[Value], place: Place) -> Value:
        """The result of an operation that reads `operands`."""
        inputs: set[Tensor] = set()
        for tensor in graph_tensors(operands):
            if tensor.declared and not tensor.written:
                # Inside a branch, an earlier loop iteration may have written it.
                if self.branch_depth > tensor.branch_depth:
                    self._early_reads.append((tensor, place))
                else:
                    self._report_uninitialised(place)
            tensor.read = True
            inputs |= {tensor, *(tensor.inputs if tensor.graph == self._graph else ())}
        result = Tensor(graph=self._graph, inputs=frozenset(inputs))
        self._extents.inherit(result, graph_tensors(operands))
        return result if inputs else UNKNOWN

    def get_item(self, tensor: Tensor, keys: list[Value], place: Place) -> Value:
        result = self.compute([tensor, *keys], place)
        if isinstance(result, Tensor):
            result.on_chip = tensor.on_chip
        if any(isinstance(key, Slice) for key in keys):
            return result
        shape = tensor.shape
        if not isinstance(shape, Items) or not shape.complete:
            return UNKNOWN
        if len(keys) < len(shape.items):
            return result
        return UNKNOWN if UNKNOWN in keys else Symbolic()

    def set_item(self, target: Value, keys: list[Value], value: Value, place: Place) -> None:
        if not isinstance(target, Tensor) or UNKNOWN in keys:
            lose_track([target, value])
        elif all(key == Slice(whole=True) for key in keys):
            self._move(target, [value], place)
        else:
            self._assemble(target, [value], place)

    def rebind(self, tensor: Tensor, name: str, place: Place, *, result_is_used: bool) -> None:
        self._rebound.append((tensor, place, name, result_is_used))

    @contextmanager
    def inside(self, loop: Loop) -> Iterator[None]:
        for outer in self._open_loops:
            outer.holds_loop = True
        # Inside another loop, pypto.loop(1) is the way to split a body into two graphs.
        loop.needs_own_graph |= self.in_loop
        self._loops.append(loop)
        self._open_loops.append(loop)
        self._graph += 1
        combine_axis = self._extents.combine_axis
        yield
        self._extents.combine_axis = combine_axis
        self._open_loops.pop()
        self._graph += 1

    @contextmanager
    def branch(self) -> Iterator[None]:
        self.branch_depth += 1
        yield
        self.branch_depth -= 1

    def check_finite(self, operands: list[Value], place: Place) -> None:
        for operand in operands:
            match operand:
                case Constant(float(number)) if not math.isfinite(number):
                    problem = f"arithmetic on the NPU does not support the scalar {number}"
                    self.findings.add(place, Rule.FINITE_SCALAR, problem)

    def finish(self, entry: Place) -> None:
        """Applies the rules that need the whole entry."""
        for tensor, place in self._early_reads:
            if not tensor.written:
                self._report_uninitialised(place)
        self._check_outputs(entry)
        self._check_loops()

    def _check_outputs(self, entry: Place) -> None:
        explained = self.may_have_more_tensors
        for tensor, place, name, result_is_used in self._rebound:
            if not result_is_used or not (tensor.read or tensor.written):
                problem = f"assigning to '{name}' leaves the caller's tensor as it was"
                self.findings.add(place, Rule.WRITE_OUTPUT, problem)
                explained = True
        if self.parameters and not explained and not any(t.written for t in self.parameters):
            self.findings.add(entry, Rule.WRITE_OUTPUT, "the kernel writes none of its tensors")

    def _check_loops(self) -> None:
        has_real_loop = any(not loop.single for loop in self._loops)
        # Several such loops cut the kernel into stages, which would merge without them.
        has_stages = sum(loop.single and not loop.holds_loop for loop in self._loops) > 1
        for loop in self._loops:
            has_purpose = not loop.holds_loop and (loop.needs_own_graph or has_stages)
            if loop.single and has_real_loop and not has_purpose:
                problem = "pypto.loop(1) is not needed in a kernel that has another loop"
                self.findings.add(loop.place, Rule.SINGLE_LOOP, problem)
            if loop.unrolled and loop.holds_loop:
                problem = "this loop is unrolled, but contains another loop"
                self.findings.add(loop.place, Rule.INNER_UNROLL, problem)
        if has_real_loop or self.has_unseen_code:
            return
        for tensor, place in self.parameters.items():
            if any(isinstance(size, Symbolic) for size in flatten([tensor.shape])):
                assert isinstance(place.node, ast.arg)
                problem = f"'{place.node.arg}' has a dynamic axis, but no pypto.loop runs over it"
                self.findings.add(place, Rule.DYNAMIC_LOOP, problem)
                return

    def _move(self, target: Tensor, sources: list[Value], place: Place) -> None:
        is_output = target in self.parameters
        if is_output:
            self._extents.check_stored(sources)
        # Moving an unwritten pypto.tensor is an error only if the target is an output.
        self.compute([t for t in graph_tensors(sources) if not t.declared or is_output], place)
        target.written = True
        if is_output and any(t.reshaped_from for t in graph_tensors(sources)):
            problem = "an output is set to the result of reshape(..., inplace=True)"
            self.findings.add(place, Rule.INPLACE_OUTPUT, problem)

    def _assemble(self, target: Value, sources: list[Value], place: Place) -> None:
        tile = self.compute(sources, place)
        if not isinstance(target, Tensor):
            return
        if target in self.parameters:
            self._extents.check_stored(sources)
        target.written = True
        if isinstance(tile, Tensor) and target in tile.inputs:
            problem = "this writes into a tensor that the same graph reads to compute the value"
            self.findings.add(place, Rule.READ_AND_ASSEMBLE, problem)
        if target.reshaped_from in self.parameters:
            problem = "an output is written through reshape(..., inplace=True)"
            self.findings.add(place, Rule.INPLACE_OUTPUT, problem)

    def _check_static(self, sizes: list[Value] | list[Value | None], what: str, at: Place) -> None:
        if any(isinstance(size, Symbolic) for size in flatten(sizes)):
            self.findings.add(at, Rule.STATIC_SHAPE, f"{what} is known only at run time")

    def _check_loop_index(self, name: str, index: Value | None, place: Place) -> None:
        is_derived = isinstance(index, Symbolic) and not index.is_loop_index
        if is_derived or isinstance(index, Constant | Counter):
            self.findings.add(place, Rule.LOOP_INDEX, f"{name} is not given a pypto.loop's index")

    def _report_uninitialised(self, place: Place) -> None:
        self.findings.add(place, Rule.UNINITIALISED, "this reads a pypto.tensor before any write")


def _loop(name: str, arguments: Arguments, place: Place) -> Loop:
    index = Symbolic(is_loop_index=True)
    # Only a literal 1 counts: a variable that is 1 here may be larger in another configuration.
    assert isinstance(place.node, ast.Call)
    bounds = [ast.unparse(bound) for bound in place.node.args]
    factors = flatten([arguments.keywords.get("unroll_list")])
    return Loop(
        place,
        item=index if name == "loop" else Items([index, UNKNOWN]),
        single=bounds in (["1"], ["0", "1"], ["0", "1", "1"]),
        unrolled=any(isinstance(f, Constant) and f.value != 1 for f in factors),
        needs_own_graph="submit_before_loop" in arguments.keywords,
    )
