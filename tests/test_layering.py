"""The lower layers of the package import only what lies below them."""

import ast
from pathlib import Path

import pytest

import pypto_ops

PACKAGE = Path(pypto_ops.__file__).parent
# Private top-level modules, such as `_imports`, lie below all of these.
MAY_IMPORT = {
    "core": set(),
    "batching": {"core"},
    "npu": {"core"},
    "ops": {"core", "npu"},
    "onnx": {"core", "ops"},
    "kernels": {"core", "npu", "ops"},
}


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *parts = (prefix + alias.name).split(".")
                if package == "pypto_ops":
                    yield parts[0] if parts else package


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    files = list((PACKAGE / layer).resolve().rglob("*.py"))
    assert files
    upward = [
        (file.name, part)
        for file in files
        for part in imported_parts(file)
        if part not in {layer, *MAY_IMPORT[layer]} and not part.startswith("_")
    ]
    assert not upward
