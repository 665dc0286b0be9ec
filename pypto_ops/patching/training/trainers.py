"""The models that a trainer holds."""

import sys
from typing import Any

from torch import nn


def models_of(holder: Any) -> dict[str, nn.Module]:
    """Return a model, or those of a trainer, each by what its names begin with in a report."""
    if isinstance(holder, nn.Module):
        return {"": holder}
    trainer: Any = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    if not isinstance(holder, trainer):
        raise TypeError(
            f"model must be a torch.nn.Module or a Trainer, not {type(holder).__name__}"
        )
    found = {"": holder.model, "ref_model": getattr(holder, "ref_model", None)}
    return {name: model for name, model in found.items() if isinstance(model, nn.Module)}
