"""Compiled code is reused by the same library, and never by a changed one."""

import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

import pypto_ops
from pypto_ops.compile.cache import package_hash

# Each run is a process of its own, forked after the import of Inductor, which takes seconds.
PROGRAM = """
import multiprocessing, torch, torch._inductor.compile_fx
from torch._dynamo.utils import counters

def compile_and_call(backend):
    import pypto_ops
    y, x = torch.ones(8), torch.ones(8)
    result = torch.compile(lambda y, x: torch.ops.pypto.axpy(y, x, 2), backend=backend)(y, x)
    print(result[0].item(), counters["inductor"]["fxgraph_cache_hit"], flush=True)

def run(backend):
    process = multiprocessing.get_context("fork").Process(target=compile_and_call, args=[backend])
    process.start()
    process.join()

run("inductor")
run("pypto")
with open("pypto_ops/compile/lowerings.py", "a") as source:
    source.write("_lower = lambda op, _, y, x, alpha: kernel_calls.call_kernel(op, y, x, -alpha)")
run("inductor")
"""


@pytest.mark.slow
def test_changed_lowering_meets_no_stale_code(tmp_path):
    """The graph is one call, so Inductor has no C++ to compile."""
    package = shutil.copytree(Path(pypto_ops.__file__).parent, tmp_path / "pypto_ops")
    # Makes the copy new to the cache. An empty cache would cost Inductor's probes of the compiler.
    (package / "unique.py").write_text(f"# {uuid.uuid4()}")
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, text=True)
    assert output.splitlines() == ["3.0 0", "3.0 1", "-1.0 0"]


@pytest.mark.parametrize("name", ["compile/finders/loss.py", "ops/new.py", "libpypto_ops.so"])
def test_key_follows_every_source_and_library(name, tmp_path):
    for old in ("compile/finders/loss.py", "ops/pointwise/axpy.py", "libpypto_ops.so"):
        (tmp_path / old).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / old).write_text("old")
    before = package_hash(tmp_path)
    (tmp_path / name).write_text("new")
    assert package_hash(tmp_path) != before
