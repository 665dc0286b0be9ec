"""Decides whether ``axpy`` takes its opt-in Ascend 950 form. It imports nothing that needs one."""

import importlib.util
import os

import torch

from pypto_ops.npu.dispatch import host_wrapper

SWITCH = "PYPTO_OPS_ASCEND950"

axpy = host_wrapper("pointwise.axpy_950", "axpy")


def serves(y: torch.Tensor, alpha: float) -> bool:
    """Whether this call goes to ``vf.axpy``. Raises if it is requested but unavailable."""
    setting = os.environ.get(SWITCH) or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"{SWITCH} must be 0 or 1, got '{setting}'")
    if setting == "0":
        return False
    missing = []
    if "950" not in (chip := torch.get_device_module("npu").get_device_name(y.device)):
        missing.append(f"an Ascend 950 ({y.device} is '{chip}')")
    if not _has_pypto_pro():
        missing.append("pypto_pro (build PyPTO's master branch against CANN; PyPI has none)")
    if missing:
        raise RuntimeError(
            f"{SWITCH}=1 asks for the vf.axpy kernel, which needs {' and '.join(missing)}. "
            f"Unset {SWITCH} to use the kernel that runs on every chip."
        )
    return _instruction_suits(y.dtype, alpha)


def _instruction_suits(dtype: torch.dtype, alpha: float) -> bool:
    """The instruction holds ``alpha`` in the tensors' dtype, where the op promises fp32."""
    if dtype == torch.float16:
        return bool(torch.tensor(alpha, dtype=torch.float64).half().item() == alpha)
    return dtype == torch.float32


def _has_pypto_pro() -> bool:
    return importlib.util.find_spec("pypto_pro") is not None
