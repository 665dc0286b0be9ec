import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pypto_ops
from pypto_ops.cli import main
from pypto_ops.cli.doctor import diagnose
from pypto_ops.cli.machine import FITTING_HEADERS, Machine, survey
from pypto_ops.core.native import native

PACKAGES = {"torch": "2.13.0+cpu", "torch_npu": "2.13.0.post1", "pypto": "0.2.0"}
SERVER = Machine(
    "3.11.2",
    "Linux",
    PACKAGES,
    compiler="/usr/bin/c++",
    cann="/opt/cann",
    cann_version="9.0.0.2.220",
    headers="/opt/cann/include/pto",
    headers_state=FITTING_HEADERS,
    driver="25.3.rc1",
    devices=["cpu", "npu:0"],
)


def command(*argv, cwd):
    """Runs the command line with `cwd` first on Python's path."""
    path = os.pathsep.join([str(cwd), str(Path(pypto_ops.__file__).parents[1])])
    env = {**os.environ, "PYTHONPATH": path, "ASCEND_HOME_PATH": ""}
    env.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)
    argv = [sys.executable, "-m", "pypto_ops", *argv]
    return subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True, check=False)


def test_reports_a_healthy_installation(capsys, monkeypatch):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert f"instruction set  {native.isa()}\n" in printed
    assert f"built for        torch {torch.__version__.partition('+')[0]}" in printed
    assert "devices          cpu" in printed


@pytest.mark.parametrize(
    ("change", "cures"),
    [
        ({}, []),
        ({"compiler": None}, ["install g++"]),
        ({"cann": None}, ["TORCH_DEVICE_BACKEND_AUTOLOAD=0"]),
        ({"cann_version": "8.2.RC1"}, ["install CANN 9.0"]),
        ({"cann_version": "8.5.0", "headers_state": "too old"}, ["PTO_TILE_LIB_CODE_PATH"]),
        ({"cann_version": "8.5.0"}, []),
        ({"headers_state": "missing"}, ["pto-isa v9.0.0 or later"]),
        ({"cann_version": "9.1.0"}, ["pip uninstall pypto"]),
        ({"cann_version": "10.0.0", "packages": {**PACKAGES, "pypto": "0.2.1"}}, []),
        ({"packages": {**PACKAGES, "pypto": "0.2.1"}}, ["pypto==0.2.0"]),
        ({"packages": {**PACKAGES, "pypto": "0.1.2"}}, ["0.2.1 for CANN 9.1"]),
        (
            {"packages": {"torch_npu": None, "pypto": "0.2.1"}, "cann": None, "driver": None},
            ["pypto==0.2.0"],
        ),
        ({"packages": {**PACKAGES, "torch_npu": "2.7.1rc1"}}, ["'torch_npu==2.13.0.*'"]),
        ({"packages": {**PACKAGES, "pypto": None}}, ["[npu]"]),
        ({"packages": {**PACKAGES, "torch_npu": None}, "cann": None}, ["set_env.sh", "[npu]"]),
        ({"packages": {**PACKAGES, "torch_npu": None}, "cann": None, "driver": None}, []),
        ({"devices": ["cpu"]}, ["npu-smi"]),
    ],
)
def test_names_the_cure(change, cures):
    found = [cure for _, cure in diagnose(dataclasses.replace(SERVER, **change))]
    assert len(found) == len(cures), found
    assert all(wanted in cure for wanted, cure in zip(cures, found, strict=True)), found


def test_reads_cann_and_the_compiler_from_the_environment(tmp_path, monkeypatch):
    (tmp_path / "opp").mkdir()
    (tmp_path / "opp" / "version.info").write_text("Version=8.5.0.2\nversion_dir=8.5.0\n")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler -O2")
    machine = survey()
    assert (machine.cann_version, machine.compiler) == ("8.5.0.2", None)


def test_looks_for_the_headers_where_pypto_does(tmp_path, monkeypatch):
    for name, text in ("cann", "TADD"), ("clone", "TADD TSUBVIEW"):
        (tmp_path / name / "include/pto/common").mkdir(parents=True)
        (tmp_path / name / "include/pto/common/pto_instr.hpp").write_text(text)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    monkeypatch.delenv("PTO_TILE_LIB_CODE_PATH", raising=False)
    assert survey().headers_state == "too old"
    monkeypatch.setenv("PTO_TILE_LIB_CODE_PATH", str(tmp_path / "clone"))
    assert survey().headers_state == FITTING_HEADERS
    # PyPTO does not go on to CANN's copy when the variable names a wrong folder.
    monkeypatch.setenv("PTO_TILE_LIB_CODE_PATH", str(tmp_path))
    assert (survey().headers, survey().headers_state) == (f"{tmp_path}/include/pto", "missing")


def test_runs_when_nothing_else_does(tmp_path):
    """The library is built for another torch, and a torch_npu without CANN breaks this one."""
    skipped = shutil.ignore_patterns("*.so", "__pycache__", "kernels")
    shutil.copytree(Path(pypto_ops.__file__).parent, tmp_path / "pypto_ops", ignore=skipped)
    (tmp_path / "pypto_ops" / "_build.py").write_text("torch_version = '2.4.0'; compiler = 'GNU'")
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: no such file')")
    info = tmp_path / "torch_npu-2.4.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: torch_npu\nVersion: 2.4.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:load\n")
    result = command("doctor", cwd=tmp_path)
    assert result.returncode == 1, result.stderr
    for text in ("built for torch 2.4.0", "--force-reinstall", "CANN is missing", "does not match"):
        assert text in result.stdout


def test_check_and_doctor_need_no_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libtorch.so: no such file')")
    assert command("check", "torch.py", cwd=tmp_path).stdout == "0 findings in 1 file\n"
    assert "torch does not import: libtorch.so" in command("doctor", cwd=tmp_path).stdout
