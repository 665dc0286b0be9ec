"""Every op of the library meets the contract, on each device and instruction set."""

import pytest
import torch

import pypto_ops
from pypto_ops.testing.contract import checks, library_ops
from pypto_ops.testing.maker import samples
from pypto_ops.testing.values import check_call

# These stand for the kinds of op on an NPU: a plain op, one that saves results for backward, a
# composite, and one that writes.
TRACED_ON_NPU = {"rms_norm", "attention", "linear_cross_entropy", "axpy_"}
# Their gradients come from long references. `paged_attention` and `qkv_block` stand for them.
SLOW_TO_TRACE = {"latent_attention", "paged_latent_attention", "gated_residual", "delta_block"}
# Each dtype compiles every kernel again. The quick tests run only the first sample in bf16.
RARE_ON_NPU = {"values-bfloat16", "values-float16", "gradients-float16"}


def marks(op, device, name):
    if name == "tracing":
        is_slow = op.name not in TRACED_ON_NPU if device == "npu" else op.name in SLOW_TO_TRACE
    else:
        is_slow = device == "npu" and name in RARE_ON_NPU
    return [pytest.mark.slow] if is_slow else []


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


@pytest.mark.parametrize("op", library_ops(), ids=lambda op: op.name)
def test_npu_takes_the_first_sample_in_bf16(op, npu):
    with pypto_ops.record() as calls:
        check_call(op, samples(op, torch.bfloat16)[0], npu)
    assert not [call.fallback for call in calls if call.fallback]
