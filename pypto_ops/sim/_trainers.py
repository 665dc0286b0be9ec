"""Makes transformers' ``Trainer`` and accelerate choose the simulated device, like a real NPU.

Both check whether ``torch_npu`` is installed. Overriding that check everywhere would make other
code import the package, so only the functions that choose a device are replaced.
"""

import sys

import torch

from pypto_ops._imports import after_import
from pypto_ops.sim import _torch_npu


def _serve_training_arguments() -> None:
    vars(sys.modules["transformers.training_args"]).update(
        is_torch_npu_available=_torch_npu.is_available,
        is_torch_bf16_gpu_available=_torch_npu.is_bf16_supported,
    )


def _serve_accelerate() -> None:
    state = sys.modules["accelerate.state"].PartialState
    state.default_device = property(lambda _: torch.device("npu"))


def register() -> None:
    after_import("transformers.training_args", _serve_training_arguments)
    after_import("accelerate.state", _serve_accelerate)
