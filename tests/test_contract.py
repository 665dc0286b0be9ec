"""Every op of the library meets the contract, on each device and instruction set."""

import pytest

from pypto_ops.testing.contract import checks, library_ops


def marks(device, name):
    return [pytest.mark.slow] if device == "npu" and name.endswith("-float16") else []


def cases(device, *kinds):
    return [
        pytest.param(check, id=f"{op.name}-{name}", marks=marks(device, name))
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
