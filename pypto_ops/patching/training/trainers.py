"""Finds the models that a trainer holds, so that `patch` can be given either."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from transformers import Trainer


def models_of(holder: nn.Module | Trainer) -> dict[str, nn.Module]:
    """Return a model, or those of a trainer, keyed by the prefix of their rows in a report."""
    if isinstance(holder, nn.Module):
        return {"": holder}
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    if not isinstance(holder, trainer):
        raise TypeError(
            f"model must be a torch.nn.Module or a Trainer, not {type(holder).__name__}"
        )
    found = {"": holder.model, "ref_model": getattr(holder, "ref_model", None)}
    return {name: model for name, model in found.items() if isinstance(model, nn.Module)}
