"""The launcher under the PyPTO that CANN 9.1 bundles and under master, which both say 0.2.1.

The stand-ins differ from the installed 0.2.0 in what the launcher touches, as their source does.
"""

import ast
import importlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import pypto_ops
from pypto_ops import _versions
from pypto_ops._extras import require

pypto = require("pypto")
Wrapper = pypto.frontend.parser.entry.JitCallableWrapper
installed_jit = pypto.frontend.jit


class NewerKernel(Wrapper):
    """Has renamed `status_dtype`, and lists several packed dtypes. It runs on a 0.2.0 twin."""

    def __init__(self, twin, new_ir):
        vars(self).update(vars(twin), twin=twin, new_ir=new_ir)
        self._special_dtype_dict = {"torch.uint8": [pypto.DT_HF8, pypto.DT_INT4]}
        tensors, constants = twin._cached_signature
        renamed = [
            SimpleNamespace(
                name=t.name, shape=t.shape, dtype=t.dtype, explicit_dtype=t.status_dtype
            )
            for t in tensors
        ]
        self._cached_signature = renamed, constants

    def __call__(self, *tensors):
        assert not self.new_ir, "the new front end was left on"
        assert torch.npu.current_device() == tensors[0].device.index, "Device mismatch"
        assert self.alloc(64)
        self.twin(*tensors)


def tagged_jit(*, runtime_options):
    return lambda body: NewerKernel(installed_jit(runtime_options=runtime_options)(body), False)


def master_jit(*, runtime_options, new_ir=True):
    return lambda body: NewerKernel(installed_jit(runtime_options=runtime_options)(body), new_ir)


@pytest.fixture(params=[tagged_jit, master_jit], ids=["v9.1.0", "master"])
def jit_options(request, stand_in, monkeypatch):
    common = importlib.import_module("pypto_ops.kernels.shared.common")
    monkeypatch.setattr(pypto.frontend, "jit", request.param)
    monkeypatch.setattr(common, "pypto_version", lambda: "0.2.1")
    return common.jit_options


def doubling(dtype, options):
    @pypto.frontend.jit(**options)
    def double(x: pypto.Tensor([8, 8], dtype), out: pypto.Tensor([8, 8], dtype)):
        pypto.set_vec_tile_shapes(8, 8)
        out[:] = x + x

    return double


def test_a_kernel_reaches_the_native_launch(jit_options, monkeypatch):
    seen = []
    monkeypatch.setattr(pypto.pypto_impl, "LaunchKernelTorch", lambda *args: seen.append(args))
    x, out = torch.ones(2, 8, 8, device="npu:1")
    pypto_ops.launch(doubling(pypto.DT_FP32, jit_options()), x, out)
    ((_, stream, tensors, _),) = seen
    assert (stream, [t.data_ptr() for t in tensors]) == (101, [x.data_ptr(), out.data_ptr()])


def test_dtypes_are_still_checked(jit_options):
    x = torch.ones(8, 8, dtype=torch.uint8, device="npu")
    with pytest.raises(TypeError, match="'x' must have dtype DT_FP32"):
        pypto_ops.launch(doubling(pypto.DT_FP32, jit_options()), x, x)
    with pypto_ops.npu.launch.capture() as calls:
        pypto_ops.launch(doubling(pypto.DT_INT4, jit_options()), x, x)
    assert len(calls) == 1


def test_the_workspace_does_not_grow_with_the_newer_default(jit_options):
    assert jit_options()["runtime_options"]["stitch_function_max_num"] == 10
    assert jit_options(96)["runtime_options"]["stitch_function_max_num"] == 64
    assert jit_options(1)["runtime_options"]["stitch_function_max_num"] == 1


def test_the_simulator_refuses_another_release(monkeypatch):
    x = torch.ones(8, 8)
    kernel = doubling(pypto.DT_FP32, {"runtime_options": {"run_mode": pypto.RunMode.NPU}})
    monkeypatch.setattr(_versions, "pypto_version", lambda: "0.2.1")
    monkeypatch.setattr(pypto_ops.npu.launch, "_simulator", None)
    sim = pypto_ops.sim
    for use in (sim.enable, lambda: sim.run(kernel, x, x), lambda: sim.profile(kernel, x, x)):
        with pytest.raises(RuntimeError, match=r"needs pypto 0\.2\.0, but Python finds 0\.2\.1"):
            use()


def test_no_kernel_takes_the_default_of_combine_axis():
    """It is off in 0.2.0 and on in 0.2.1. Each of these helpers sets it."""
    setters = r"combine_axis|(chunk|stream)_options|tiling\.blocks|pointwise\.tasks|\.begin\("
    setters += r"|write_(norm|mix|injection)"
    entries = {
        node.name: ast.unparse(node)
        for file in (Path(pypto_ops.__file__).parent / "kernels").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.FunctionDef)
        and any("frontend.jit" in ast.unparse(each) for each in node.decorator_list)
    }
    assert entries
    assert [name for name, source in entries.items() if not re.search(setters, source)] == []
