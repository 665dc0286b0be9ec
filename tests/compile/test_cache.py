"""Compiled code is reused by the same library, and never by a changed one."""

import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

import pypto_ops
from pypto_ops.compile.cache import fingerprint

PROGRAM = """
import torch, pypto_ops
from torch._dynamo.utils import counters

y, x = torch.ones(8), torch.ones(8)
result = torch.compile(lambda y, x: torch.ops.pypto.axpy(y, x, 2), backend="{backend}")(y, x)
print(result[0].item(), counters["inductor"]["fxgraph_cache_hit"])
"""


def test_changed_lowering_meets_no_stale_code(tmp_path):
    """The graph is one call, so Inductor has no C++ to compile."""
    package = shutil.copytree(Path(pypto_ops.__file__).parent, tmp_path / "pypto_ops")
    # Makes the copy new to the cache. An empty cache would cost Inductor's probes of the compiler.
    (package / "unique.py").write_text(f"# {uuid.uuid4()}")

    def run(backend):
        command = [sys.executable, "-c", PROGRAM.format(backend=backend)]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split()

    assert run("inductor") == ["3.0", "0"]
    assert run("pypto") == ["3.0", "1"]
    with (package / "compile" / "lowerings.py").open("a") as source:
        source.write(
            "def _lower(op, body, y, x, alpha):\n"
            "    return kernel_calls.call_kernel(op, y, x, -alpha)\n"
        )
    assert run("inductor") == ["-1.0", "0"]


@pytest.mark.parametrize("name", ["compile/rules/norm.py", "ops/new.py", "libpypto_ops.so"])
def test_key_follows_every_source_and_library(name, tmp_path):
    for old in ("compile/rules/norm.py", "ops/axpy.py", "libpypto_ops.so"):
        (tmp_path / old).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / old).write_text("old")
    before = fingerprint(tmp_path)
    (tmp_path / name).write_text("new")
    assert fingerprint(tmp_path) != before
