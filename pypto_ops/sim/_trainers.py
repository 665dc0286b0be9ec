"""Makes transformers' ``Trainer`` and accelerate choose the simulated device, as they would a card.

Both look for the ``torch_npu`` package. Told that it is there, other parts of them would import it,
so only the places that choose a device are changed.
"""

import sys
from typing import Any

import torch

from pypto_ops._imports import after_import
from pypto_ops.sim import _torch_npu


def _serve_training_arguments() -> None:
    module: Any = sys.modules["transformers.training_args"]
    module.is_torch_npu_available = _torch_npu.is_available
    module.is_torch_bf16_gpu_available = _torch_npu.is_bf16_supported


def _serve_accelerate() -> None:
    state = sys.modules["accelerate.state"].PartialState
    state.default_device = property(lambda _: torch.device("npu"))


def register() -> None:
    after_import("transformers.training_args", _serve_training_arguments)
    after_import("accelerate.state", _serve_accelerate)
