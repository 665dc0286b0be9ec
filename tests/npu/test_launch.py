"""The hardware path of the launcher: on an NPU, and against a stand-in for torch_npu."""

import os
import subprocess
import sys

import pytest
import torch

import pypto_ops
from pypto_ops._extras import require
from pypto_ops.npu import launch as launcher

pypto = require("pypto")
ops = torch.ops.pypto


def test_a_launch_comes_after_queued_ops(backend):
    y, ones = torch.empty(64, device="npu"), torch.ones(64, device="npu")
    seen = torch.empty(backend.launches, 64, device="npu")
    for row in seen:
        backend.enqueue(y.zero_)
        backend.enqueue(lambda: y.add_(1))
        ops.axpy_(y, ones)
        row.copy_(y)
    assert seen.unique().tolist() == [2]


ANOTHER_DEVICE = """
import torch, pypto_ops

for device, fallback in ("npu:1", "None"), ("npu:0", "bound to npu:1"), ("npu:1", "None"):
    y = torch.ones(64, device=device)
    with pypto_ops.record() as calls:
        result = torch.ops.pypto.axpy(y, y, 2)
    assert (result.device, result.tolist()) == (y.device, [3] * 64)
    assert fallback in str(calls[0].fallback)
    assert torch.npu.current_device() == 0
"""


def test_the_first_device_gets_kernels_and_another_falls_back(stand_in):
    exec(ANOTHER_DEVICE)


@pytest.mark.hardware
def test_the_same_in_a_fresh_process_on_two_cards():
    if torch.npu.device_count() < 2:
        pytest.skip("needs two NPUs")
    subprocess.run([sys.executable, "-c", ANOTHER_DEVICE], check=True)


def test_a_private_format_gives_the_plain_result(backend):
    x = torch.arange(1024.0).view(32, 32).half()
    with pypto_ops.record() as calls:
        result = ops.axpy(torch.zeros_like(x, device="npu"), backend.to_nz(x.to("npu")))
    assert torch.equal(result.cpu(), x)
    assert "private format 29" in calls[0].fallback


@pytest.mark.slow_when(error="ImportError")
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
