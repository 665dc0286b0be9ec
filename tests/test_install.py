"""What setup.py tells an installer, before anything is compiled. scripts/check-installs goes on."""

import os
import subprocess
import venv
from importlib import metadata, util
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from pypto_ops._versions import NEWEST_TORCH, SUPPORTED_TORCH

ROOT = Path(__file__).parents[1]


class Environment:
    """An empty one. As under pip, the build's tools come through PYTHONPATH."""

    def __init__(self, folder):
        venv.create(folder / "venv", symlinks=True)
        self.folder, self.tools = folder, folder / "tools"
        (self.site,) = folder.glob("venv/lib/*/site-packages")
        self.tools.mkdir()
        for name in "setuptools", "_distutils_hack", "pybind11":
            (self.tools / name).symlink_to(Path(util.find_spec(name).origin).parent)
        (info,) = metadata.distribution("setuptools").locate_file("").glob("setuptools-*-info")
        (self.tools / info.name).symlink_to(info)
        for name in "cmake", "ninja":
            (self.tools / name).touch(0o755)

    def add_torch(self, version):
        (self.site / "torch.py").write_text("raise ImportError('the build must not import torch')")
        info = self.site / f"torch-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: torch\nVersion: {version}\n")

    def isolate(self):
        code = f"import sys; sys.path.remove({str(self.site)!r})"
        (self.tools / "sitecustomize.py").write_text(code)

    def setup(self, *command, **variables):
        path = f"{self.tools}:{os.environ['PATH']}"
        env = {**os.environ, "PYTHONPATH": str(self.tools), "PATH": path, **variables}
        argv = [self.folder / "venv/bin/python", "setup.py", "-q", *command, self.folder]
        return subprocess.run(argv, cwd=ROOT, env=env, capture_output=True, text=True)

    def refusal(self, **variables):
        result = self.setup("dist_info", "--output-dir", **variables)
        assert result.returncode == 1
        assert "Traceback" not in result.stderr
        return result.stderr

    def requirements(self, *command):
        result = self.setup(*command)
        assert (result.returncode, result.stderr) == (0, "")
        (info,) = self.folder.glob("pypto_ops*-info")
        return [line.replace(" ", "") for line in metadata.PathDistribution(info).requires]


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.mark.parametrize(
    ("version", "pinned", "paired", "isolated"),
    [
        ("2.10.0", "2.10.0", "2.10.0", False),
        ("2.13.0+cpu", "2.13.0", "2.13.0", True),
        ("2.16.0a0+git1a2b3c", "2.16.0a0", "2.16.0", True),
    ],
)
def test_a_build_requires_the_installed_torch(version, pinned, paired, isolated, environment):
    environment.add_torch(version)
    if isolated:
        environment.isolate()
    required = environment.requirements("dist_info", "--output-dir")
    torch, torch_npu, for_npu = (line for line in required if line.startswith("torch"))
    assert (torch, torch_npu) == (f"torch=={pinned}", f'torch_npu=={paired}.*;extra=="npu"')
    builds = {version, f"{pinned}+cpu"}
    assert list(Requirement(for_npu).specifier.filter(builds, prereleases=True)) == [version]
    assert "===" not in for_npu  # pip 23 reads the `;` after it as part of the version.


def test_the_source_is_described_without_torch(environment):
    first, *_ = environment.requirements("egg_info", "--egg-base")
    assert set(first.removeprefix("torch").split(",")) == set(SUPPORTED_TORCH[5:].split(","))


def test_without_torch_it_names_the_installers_own_commands(environment):
    assert f"    pip install '{SUPPORTED_TORCH}'" in environment.refusal()
    with (environment.folder / "venv/pyvenv.cfg").open("a") as settings:
        settings.write("uv = 0.9.0\n")
    assert "    uv pip install --no-build-isolation ." in environment.refusal()


@pytest.mark.parametrize("version", ["2.9.1", f"2.{NEWEST_TORCH[1] + 1}.0.dev20270101+cpu"])
def test_an_unsupported_torch_is_refused(version, environment):
    environment.add_torch(version)
    assert f"needs {SUPPORTED_TORCH}, and you have {version}" in environment.refusal()


def test_missing_tools_are_named(environment):
    environment.add_torch("2.13.0")
    assert "apt install g++" in environment.refusal(CXX="no-such-compiler -O2")
    (environment.tools / "pybind11").unlink()
    assert "pip install 'setuptools>=77' cmake ninja pybind11" in environment.refusal()
