"""Rules on valid shapes that PyPTO's passes drop or change. A ragged tile is only partly valid."""

from pypto_ops.checker.findings import Findings, Rule
from pypto_ops.checker.source import Place
from pypto_ops.checker.values import (
    Arguments,
    Constant,
    Items,
    Symbolic,
    Tensor,
    Value,
    flatten,
    graph_tensors,
)

_ONE = Constant(1)


class Extents:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.combine_axis = False

    def set_options(self, arguments: Arguments) -> None:
        if "combine_axis" in arguments.keywords:
            self.combine_axis = arguments.keywords["combine_axis"] == Constant(True)

    def inherit(self, result: Tensor, operands: list[Tensor]) -> None:
        """A vector operation's result has the valid shape of its first operand."""
        result.on_chip = True
        result.ragged = tuple({id(size): size for t in operands for size in t.ragged}.values())
        result.padded_by = operands[0].padded_by if operands else None

    def of_call(self, name: str, result: Value, arguments: Arguments, place: Place) -> Value:
        """``result``, corrected for the calls that `inherit` does not describe."""
        if not isinstance(result, Tensor):
            return result
        source = arguments.get(0, "input")
        valid_shape = arguments.keywords.get("valid_shape")
        ragged = tuple(size for size in flatten([valid_shape]) if isinstance(size, Symbolic))
        if valid_shape is not None:
            result.ragged = ragged
        match name, source:
            case "view", Tensor():
                # A value from an earlier graph is loaded from device memory.
                result.on_chip = source.on_chip and source.graph in (-1, result.graph)
                result.is_loaded_column = not result.on_chip and _is_column(arguments)
                # Repeating the sizes that the source was loaded with does no harm.
                if result.on_chip and {*map(id, ragged)} - {*map(id, source.ragged)}:
                    problem = "valid_shape is lost on a view of a computed value"
                    self.findings.add(place, Rule.COMPUTED_VIEW, problem)
            case "view" | "matmul", _:
                result.on_chip, result.padded_by = False, None
            case "reshape" | "unsqueeze" | "expand_clone", _:
                # These keep a valid_shape. PyPTO decides whether a reshaped tensor is on chip.
                result.on_chip = name == "expand_clone"
                if valid_shape is not None:
                    result.padded_by = None
            case "zeros" | "ones" | "full" | "arange", _:
                result.on_chip = True
            case "concat", _ if result.ragged:
                result.padded_by = place
            case "cast", Tensor(is_loaded_column=True) if self.combine_axis:
                problem = "combine_axis may load this column as a row, but the cast reads a column"
                self.findings.add(place, Rule.COMBINED_CAST, problem)
        return result

    def check_stored(self, sources: list[Value]) -> None:
        for tensor in graph_tensors(sources):
            if tensor.padded_by:
                problem = "concat drops its inputs' valid shapes, so the whole tile is written"
                self.findings.add(tensor.padded_by, Rule.RAGGED_CONCAT, problem)


def _is_column(view: Arguments) -> bool:
    match view.get(1, "shape"):
        case Items([*_, rows, columns], complete=True):
            return columns == _ONE and rows != _ONE
    return False
