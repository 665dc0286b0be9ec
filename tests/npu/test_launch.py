"""The hardware path of the launcher: on an NPU, and against a stand-in for torch_npu."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import pypto_ops
from pypto_ops._extras import require
from pypto_ops.npu import launch as launcher
from pypto_ops.npu.call import KernelCall
from pypto_ops.sim._interpreter import device_queue

pypto = require("pypto")
ops = torch.ops.pypto
ND, NZ = 2, 29


class Hardware:
    launches = 1000

    def enqueue(self, work):
        work()

    def to_nz(self, tensor):
        torch.npu.config.allow_internal_format = True
        return require("torch_npu").npu_format_cast(tensor, NZ)


class StandIn:
    """torch_npu's task queue, streams and formats, on the simulated device.

    The launcher and PyPTO's Python side run as on hardware, up to PyPTO's native launch.
    """

    launches = 10  # The queue holds everything back, so a fault shows at once.

    def __init__(self):
        self.queue = []
        self.formats = {}

    def enqueue(self, work):
        self.queue.append(work)

    def to_nz(self, tensor):
        self.formats[tensor.data_ptr()] = NZ
        return tensor

    def get_npu_format(self, tensor):
        return self.formats.get(tensor.data_ptr(), ND)

    @property
    def npu_stream(self):
        while self.queue:
            self.queue.pop(0)()
        return 100 + torch.npu.current_device()

    def native_launch(self, kernel, stream, tensors, parameters):
        assert stream == 100 + tensors[0].device.index, "launched on another device's stream"
        assert NZ not in map(self.get_npu_format, tensors)
        workspace = kernel.alloc(4096)
        others = [torch.empty(4096, dtype=torch.int8, device="npu") for _ in range(64)]
        assert workspace not in map(torch.Tensor.data_ptr, others), "the workspace was freed"
        device_queue.launch(KernelCall(kernel, tensors, kernel.kwargs))


@pytest.fixture(params=["stand-in", pytest.param("hardware", marks=pytest.mark.hardware)])
def backend(request, npu, monkeypatch):
    if request.param == "hardware" or not launcher.is_simulated():
        return Hardware()
    stand_in = StandIn()
    monkeypatch.setattr(launcher, "_simulator", None)
    monkeypatch.setitem(
        sys.modules, "torch_npu", SimpleNamespace(get_npu_format=stand_in.get_npu_format)
    )
    monkeypatch.setattr(torch.npu, "current_stream", lambda: stand_in)
    monkeypatch.setattr(pypto.pypto_impl, "LaunchKernelTorch", stand_in.native_launch)
    return stand_in


def test_a_launch_comes_after_queued_ops(backend):
    y, ones = torch.empty(64, device="npu"), torch.ones(64, device="npu")
    seen = torch.empty(backend.launches, 64, device="npu")
    for row in seen:
        backend.enqueue(y.zero_)
        backend.enqueue(lambda: y.add_(1))
        ops.axpy_(y, ones)
        row.copy_(y)
    assert seen.unique().tolist() == [2]


def test_inputs_on_another_device(backend):
    y = torch.ones(64, device="npu:1")
    with pypto_ops.record() as calls:
        result = ops.axpy(y, y, 2)
    assert (result.device, result.tolist()) == (y.device, [3] * 64)
    assert [call.fallback for call in calls] == [None]
    assert torch.npu.current_device() == 0


def test_a_private_format_gives_the_plain_result(backend):
    x = torch.arange(1024.0).view(32, 32).half()
    with pypto_ops.record() as calls:
        result = ops.axpy(torch.zeros_like(x, device="npu"), backend.to_nz(x.to("npu")))
    assert torch.equal(result.cpu(), x)
    assert "private format 29" in calls[0].fallback


@pytest.mark.parametrize("error", ["ImportError", "OSError"])
def test_cpu_ops_work_beside_a_broken_torch_npu(error, tmp_path):
    (tmp_path / "torch_npu.py").write_text(f"raise {error}('libhccl.so: cannot open')")
    code = (
        "import torch, pypto_ops; print(torch.ops.pypto.axpy(torch.ones(1), torch.ones(1)).item())"
    )
    # torch itself imports an installed torch_npu, and fails with it, unless told not to.
    env = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env) == b"2.0\n"


def copy_kernel(mode):
    @pypto.frontend.jit(runtime_options={"run_mode": mode})
    def copy(x: pypto.Tensor([8, 8], pypto.DT_FP32), out: pypto.Tensor([8, 8], pypto.DT_FP32)):
        pypto.set_vec_tile_shapes(8, 8)
        out[:] = x + 0.0

    return copy


def test_what_hardware_would_get_wrong_is_refused(npu):
    x, kernel = torch.ones(8, 8, device=npu), copy_kernel(pypto.RunMode.NPU)
    for message, args in [
        ("would compute nothing", (copy_kernel(pypto.RunMode.SIM), x, x)),
        ("must be on an NPU", (kernel, x.cpu(), x.cpu())),
        ("'out' is on npu:1", (kernel, x, x.to("npu:1"))),
        ("'x' must be contiguous", (kernel, x.t(), x)),
    ]:
        with pytest.raises(ValueError, match=message):
            launcher.launch(*args)
