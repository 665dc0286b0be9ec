"""The choice of the opt-in kernel. The kernel itself runs only on an Ascend 950."""

import importlib

import pytest
import torch

import pypto_ops
from pypto_ops.core.op import OPS
from pypto_ops.testing import check_op
from pypto_ops.testing.values import check_call

SWITCH = "PYPTO_OPS_ASCEND950"


@pytest.fixture
def choice(npu):
    return importlib.import_module("pypto_ops.kernels.pointwise._ascend950")


@pytest.fixture
def machine(choice, monkeypatch):
    def describe(chip, has_pypto_pro):
        monkeypatch.setattr(torch.npu, "get_device_name", lambda device: chip)
        monkeypatch.setattr(choice, "_has_pypto_pro", lambda: has_pypto_pro)

    return describe


@pytest.mark.parametrize("setting", ["", "0"])
def test_is_off_unless_asked_for_even_on_a_950(setting, machine, monkeypatch, npu):
    machine("Ascend950PR", has_pypto_pro=True)
    monkeypatch.setenv(SWITCH, setting)
    y = torch.ones(3, device=npu)
    with pypto_ops.record() as calls:
        assert torch.ops.pypto.axpy(y, y, 2).tolist() == [3, 3, 3]
    assert [call.fallback for call in calls] == [None]


@pytest.mark.parametrize(
    ("chip", "has_pypto_pro", "error"),
    [
        ("Ascend950PR", False, r"needs pypto_pro \([^)]*\)\. Unset"),
        ("Ascend910B2", True, r"needs an Ascend 950 \(npu:0 is 'Ascend910B2'\)\. Unset"),
        ("simulated NPU", False, r"needs an Ascend 950 .* and pypto_pro"),
    ],
)
def test_asking_for_it_names_what_is_missing(chip, has_pypto_pro, error, machine, monkeypatch, npu):
    machine(chip, has_pypto_pro)
    monkeypatch.setenv(SWITCH, "1")
    y = torch.ones(3, device=npu)
    for op in (torch.ops.pypto.axpy, torch.ops.pypto.axpy_):
        with pytest.raises(RuntimeError, match=error):
            op(y, y.clone())
    assert y.tolist() == [1, 1, 1]
    assert torch.ops.pypto.axpy(y.cpu(), y.cpu()).tolist() == [2, 2, 2]


def test_a_mistyped_setting_is_refused(monkeypatch, npu):
    monkeypatch.setenv(SWITCH, "yes")
    with pytest.raises(ValueError, match=f"{SWITCH} must be 0 or 1"):
        torch.ops.pypto.axpy(torch.ones(3, device=npu), torch.ones(3, device=npu))


@pytest.mark.parametrize(
    ("dtype", "alpha", "served"),
    [
        (torch.float32, 0.1, True),
        (torch.float16, -0.5, True),
        (torch.float16, 0.1, False),
        (torch.float16, 1e9, False),
        (torch.bfloat16, 1, False),
        (torch.int64, 1, False),
    ],
)
def test_serves_what_the_instruction_takes(dtype, alpha, served, choice, machine, monkeypatch, npu):
    machine("Ascend950PR", has_pypto_pro=True)
    monkeypatch.setenv(SWITCH, "1")
    assert choice.serves(torch.ones(3, dtype=dtype, device=npu), alpha) == served


@pytest.mark.hardware
@pytest.mark.parametrize("name", ["axpy", "axpy_"])
def test_on_a_950(name, monkeypatch, npu):
    if "950" not in torch.npu.get_device_name(0):
        pytest.skip("needs an Ascend 950")
    monkeypatch.setenv(SWITCH, "1")
    op = OPS[getattr(torch.ops.pypto, name).default]
    check_op(op, npu)
    for dtype in (torch.float32, torch.float16):
        y, x = torch.randn(2, 1_000_003).to(dtype)  # Several tiles a core, and a ragged end.
        check_call(op, (y, x, 0.5, None), npu)
        check_call(op, (y, x, 0.5, x > 0), npu)
