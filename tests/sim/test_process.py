"""What the simulator does to the process and the machine, seen from a fresh interpreter."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pypto_ops.sim import _host_build

SESSION = """
import logging, os, sys, torch, pypto_ops
assert "pypto" not in sys.modules
torch.ones(1, requires_grad=True).exp().backward()  # Autograd counts its devices here.
pypto_ops.sim.enable("code")
pypto_ops.sim.enable()
assert (logging.root.handlers, logging.root.level) == ([], logging.WARNING)
assert torch.empty(3, device="npu").isnan().all()

def check():
    x = torch.ones(3, device="npu", requires_grad=True)
    mask = torch.tensor([True, False, True], device="npu")
    torch.ops.pypto.masked_fill(x, mask, 0).sum().backward()
    assert x.grad.tolist() == [0, 1, 0]

check()
if (child := os.fork()) == 0:  # It must neither share the parent's worker nor stop it.
    check()
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
check()
"""


def test_a_session_prints_nothing_and_leaves_no_files(tmp_path):
    cache = _host_build.runner().parents[2]
    folders = {"HOME": tmp_path, "TMPDIR": tmp_path, "XDG_CACHE_HOME": cache}
    result = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", SESSION],
        cwd=tmp_path,
        env={**os.environ, **folders, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    (file,) = (path for path in tmp_path.rglob("*") if path.is_file())
    assert file.match(".pypto/run/*/rundata.json")  # `import pypto` itself writes it, in HOME.
    assert not list(tmp_path.glob("pypto_ops-*"))


@pytest.mark.slow
def test_two_processes_fill_the_cache_once(tmp_path):
    """The compiler is a script that writes half of its output, waits, and writes the rest."""
    compiler = tmp_path / "slow-compiler"
    compiler.write_text(
        '#!/bin/sh\nfor last; do :; done\necho run >> "$0.log"\n'
        'printf first > "$last"\nsleep 2\nprintf second >> "$last"\n'
    )
    compiler.chmod(0o755)
    code = "from pypto_ops.sim import _calculator; print(_calculator.build().read_text(), end='')"
    env = {**os.environ, "CXX": str(compiler), "XDG_CACHE_HOME": str(tmp_path)}
    with ThreadPoolExecutor() as pool:
        seen = pool.map(
            lambda _: subprocess.check_output([sys.executable, "-c", code], env=env), "ab"
        )
        assert list(seen) == [b"firstsecond"] * 2
    assert Path(f"{compiler}.log").read_text() == "run\n"
