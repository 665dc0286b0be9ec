"""The hooks with which transformers collects the outputs of a model's parts."""

import sys
from typing import Any

_CAPTURING = "transformers.utils.output_capturing"


def is_capturing(hook: Any) -> bool:
    """transformers leaves such hooks on layers once any output has been asked for."""
    return getattr(hook, "__module__", None) == _CAPTURING


def why_captured(module: Any, but: frozenset[str]) -> str | None:
    """Return a reason if this call collects any outputs `but` these."""
    collected = _CAPTURING in sys.modules and sys.modules[_CAPTURING]._active_collector.get()
    is_wanted = collected and any([name not in but for name in collected])
    return "its outputs are being collected" if is_wanted else None
