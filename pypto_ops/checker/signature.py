"""Rules on the form of a function that PyPTO parses: its parameters and its statements."""

import ast

from pypto_ops.checker.findings import Findings, Rule
from pypto_ops.checker.source import Place, Source, own_nodes, parameters
from pypto_ops.checker.values import Closure, Constant, Imported, Items, Tensor, Value, is_builtin

TENSOR_TYPES = (Imported("pypto.Tensor"), Imported("pypto.tensor"))

_UNSUPPORTED = {
    ast.While: "a while loop",
    ast.With: "a with block",
    ast.Try: "a try block",
    ast.Break: "break",
    ast.Continue: "continue",
    ast.Match: "a match statement",
    ast.AnnAssign: "an annotated assignment",
    ast.Import: "an import",
    ast.ImportFrom: "an import",
    ast.Global: "global",
    ast.Nonlocal: "nonlocal",
}


def check_parsed_form(function: Closure, findings: Findings) -> None:
    """Checks the syntax of an entry or a @pypto.frontend.function."""
    node, source = function.node, function.closure.source
    if node.returns:
        problem = f"PyPTO refuses a return annotation on '{node.name}', even '-> None'"
        findings.add(Place(source, node.returns), Rule.NO_RETURN, problem)
    for parameter in parameters(node):
        if parameter not in node.args.args:
            problem = f"PyPTO cannot parse '{parameter.arg}', which is not a plain parameter"
            findings.add(Place(source, parameter), Rule.SYNTAX, problem)
    for statement in own_nodes(node):
        if isinstance(statement, ast.Return):
            findings.add(
                Place(source, statement), Rule.NO_RETURN, f"'{node.name}' has a return statement"
            )
        elif isinstance(statement, ast.stmt) and type(statement) in _UNSUPPORTED:
            problem = f"PyPTO cannot parse {_UNSUPPORTED[type(statement)]} in '{node.name}'"
            findings.add(Place(source, statement), Rule.SYNTAX, problem)


def check_parameters(entry: Closure, annotations: dict[str, Value], findings: Findings) -> None:
    node, source = entry.node, entry.closure.source
    if _postpones_annotations(source):
        problem = f"the annotations of '{node.name}' reach PyPTO as strings, so it finds no tensor"
        findings.add(Place(source, node), Rule.POSTPONED_ANNOTATIONS, problem)
    first_scalar = None
    first_user: dict[Tensor, str] = {}
    for parameter in node.args.args:
        name, place = parameter.arg, Place(source, parameter)
        annotation = annotations.get(name)
        if isinstance(annotation, Tensor):
            _check_tensor_annotation(name, annotation, place, findings)
            if first_user.setdefault(annotation, name) != name and not annotation.is_template:
                problem = f"'{name}' and '{first_user[annotation]}' share one pypto.Tensor object"
                findings.add(place, Rule.SHARED_ANNOTATION, problem)
            if first_scalar:
                problem = f"tensor '{name}' comes after '{first_scalar}', which is not a tensor"
                findings.add(place, Rule.PARAMETER_ORDER, problem)
        elif annotation in TENSOR_TYPES or annotation == Imported("torch.Tensor"):
            findings.add(place, Rule.ANNOTATION, f"'{name}' has no shape and dtype")
        elif isinstance(annotation, Constant) and "tensor" in str(annotation.value).lower():
            findings.add(place, Rule.POSTPONED_ANNOTATIONS, f"'{name}' is annotated with a string")
        elif annotation is None and (not annotations or _is_used_as_tensor(name, node)):
            findings.add(place, Rule.ANNOTATION, f"'{name}' has no annotation")
        elif annotation is None or is_builtin(annotation):
            first_scalar = first_scalar or name


def _check_tensor_annotation(name: str, tensor: Tensor, place: Place, findings: Findings) -> None:
    if isinstance(tensor.shape, Items) and Constant(-1) in tensor.shape.items:
        findings.add(place, Rule.ANNOTATION, f"'{name}' marks an axis with -1, not pypto.DYNAMIC")
    elif tensor.missing:
        problem = f"'{name}' has no {' and '.join(tensor.missing)}"
        findings.add(place, Rule.ANNOTATION, problem, is_note=True)


def _postpones_annotations(source: Source) -> bool:
    return any(
        isinstance(statement, ast.ImportFrom)
        and statement.module == "__future__"
        and any(alias.name == "annotations" for alias in statement.names)
        for statement in source.tree.body
    )


def _is_used_as_tensor(name: str, function: ast.FunctionDef) -> bool:
    def is_it(node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == name

    for node in ast.walk(function):
        match node:
            case ast.Attribute(owner, "move" | "assemble" | "view" | "reshape") if is_it(owner):
                return True
            case ast.Subscript(owner, _, ast.Store()) if is_it(owner):
                return True
            case ast.Call(ast.Attribute(attr="view" | "cast"), [first, _, *_]) if is_it(first):
                return True
            case ast.Call(ast.Attribute(attr="assemble"), [_, _, last]) if is_it(last):
                return True
    return False
