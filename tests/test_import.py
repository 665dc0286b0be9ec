"""What `import pypto_ops` does, and does not do."""

import ast
import importlib.util
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import pypto_ops
from pypto_ops._extras import require
from pypto_ops._imports import after_import
from pypto_ops.core.native import build


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_ops_work_quietly_without_extras_or_the_compiler():
    result = python(
        "import sys, torch, pypto_ops\n"
        "torch.ops.pypto.sinkhorn(torch.zeros(2, 2))\n"
        "heavy = 'pypto torch_npu transformers sympy torch._dynamo torch._inductor'.split()\n"
        "heavy.append('torch.distributed.tensor')\n"
        "print([name for name in heavy if name in sys.modules])"
    )
    assert (result.stdout, result.stderr) == ("[]\n", "")


def test_another_torch_version_says_to_rebuild():
    result = python("import torch; torch.__version__ = '2.0.1'; import pypto_ops")
    assert f"built for torch {build.torch_version}, but torch 2.0.1" in result.stderr
    assert "Rebuild" in result.stderr


def test_build_information():
    assert build.torch_version == torch.__version__
    assert build.instruction_sets[0] == "baseline"


@pytest.mark.parametrize(
    ("module", "extra"), [("pypto", "sim"), ("torch_npu", "npu"), ("transformers", "models")]
)
def test_missing_extra_is_named(module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=f"`{extra}` extra"):
        require(module)


def test_callback_runs_once_the_module_is_complete(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    for _ in range(2):
        after_import("late_module", lambda: seen.append(sys.modules["late_module"].answer))
    assert seen == []
    __import__("late_module")
    after_import("late_module", lambda: seen.append("now"))
    assert seen == [42, 42, "now"]


@pytest.mark.filterwarnings("error")
def test_failing_callback_is_logged_and_breaks_no_import(tmp_path, monkeypatch, caplog):
    """A zip file's modules share one loader."""
    with zipfile.ZipFile(tmp_path / "modules.zip", "w") as archive:
        for name in ("watched_module", "its_neighbour"):
            archive.writestr(f"{name}.py", "answer = 42")
    monkeypatch.syspath_prepend(tmp_path / "modules.zip")
    after_import("watched_module", lambda: 1 / 0)
    assert importlib.util.find_spec("watched_module").loader.get_source("watched_module")
    neighbour = importlib.import_module("its_neighbour")
    assert not caplog.records
    module = importlib.import_module("watched_module")
    assert (module.answer, module.__loader__, module.__spec__.loader) == (
        42,
        *[neighbour.__loader__] * 2,
    )
    after_import("watched_module", lambda: 1 / 0)
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError] * 2


@pytest.mark.slow
def test_torch_imports_and_compiles_when_every_hook_fails():
    result = python(
        "import sys, torch, pypto_ops\n"
        "for name in 'compile.lowerings compile.cache batching.dtensor'.split():\n"
        "    sys.modules[f'pypto_ops.{name}'] = None\n"
        "pypto_ops.core.flops._register = None\n"
        "import torch._inductor.compile_fx, torch.distributed.tensor, torch.utils.flop_counter\n"
        "pypto_ops.define_op('late::twice(Tensor x) -> Tensor', reference=lambda x: 2 * x)\n"
        "print(torch.compile(lambda x: torch.ops.pypto.axpy(x, x))(torch.ones(1)).item())"
    )
    assert result.stdout == "2.0\n", result.stderr
    assert result.stderr.count("pypto_ops could not register with torch.") == 4


@pytest.mark.slow
def test_pypto_imports_without_a_writable_home(tmp_path):
    (tmp_path / "file").touch()  # Permissions would not stop root, but nobody can write below this.
    env = {**os.environ, "HOME": str(tmp_path / "file" / "home"), "TMPDIR": str(tmp_path)}
    env.pop("PYPTO_HOME", None)
    code = "from pypto_ops._extras import require; require('pypto')"
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert not list(tmp_path.glob("pypto-*"))


@pytest.mark.parametrize("package", ["npu", "kernels", "core"])
def test_the_hardware_path_does_not_import_the_simulator(package):
    files = list((Path(pypto_ops.__file__).parent / package).rglob("*.py"))
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
                assert "sim" not in ".".join(names).split("."), f"{file}:{node.lineno}"


@pytest.mark.slow_unless(level="WARNING")
@pytest.mark.parametrize(
    ("program", "level"),
    [
        ("import pypto_ops, pypto", "WARNING"),
        ("import pypto, pypto_ops; logging.basicConfig(level=logging.INFO)", "INFO"),
        ("logging.basicConfig(level=logging.DEBUG); import pypto, pypto_ops", "DEBUG"),
    ],
)
def test_only_the_program_chooses_how_much_is_logged(program, level):
    source = f"import logging; {program}; print(logging.getLevelName(logging.root.level))"
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert result.stdout == f"{level}\n", result.stderr
