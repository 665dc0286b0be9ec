"""What the fakes of the ops that work along the last axis share. Mirrors csrc/ops/norms/rows.h."""

import torch
from torch import Tensor

from pypto_ops.ops.shared.common import check, check_broadcasts_to, check_float


def check_rows(x: Tensor, name: str) -> None:
    check_float(x, name)
    check(x.dim() >= 1, lambda: f"{name} must have at least one axis")


def check_operand(operand: Tensor, name: str, x: Tensor) -> None:
    check_float(operand, name)
    check_broadcasts_to(operand, name, x.shape)


def empty_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """An empty result in x's memory order, or contiguous if that order would scatter its rows."""
    result = torch.empty_like(x, dtype=dtype)
    if result.stride(-1) == 1 or x.shape[-1] == 1:
        return result
    return x.new_empty(x.shape, dtype=dtype)
