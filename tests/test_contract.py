"""Every op of the library meets the contract, on each device and instruction set."""

import pytest

from pypto_ops.testing.contract import checks, library_ops

# Every op is traced on the CPU. These stand for the kinds on an NPU: a plain op, one that saves
# results for backward, a composite, one that writes, and one that takes lists.
TRACED_ON_NPU = {"rms_norm", "attention", "linear_cross_entropy", "axpy_", "decoder_layers"}


def marks(op, device, name):
    is_rare = name.endswith("-float16") or (name == "tracing" and op.name not in TRACED_ON_NPU)
    return [pytest.mark.slow] if device == "npu" and is_rare else []


def cases(device, *kinds):
    return [
        pytest.param(check, id=f"{op.name}-{name}", marks=marks(op, device, name))
        for op in library_ops()
        for name, check in checks(op, device)
        if name.startswith(kinds)
    ]


@pytest.mark.parametrize("check", cases("cpu", "values", "gradients"))
def test_cpu_kernels(check, isa):
    check()


@pytest.mark.parametrize("check", cases("cpu", "errors", "derivatives", "tracing"))
def test_cpu(check):
    check()


@pytest.mark.parametrize("check", cases("npu", ""))
def test_npu(check, npu):
    check()
