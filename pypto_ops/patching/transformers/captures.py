"""Recognises the hooks with which transformers collects outputs such as `hidden_states`.

They stay on a layer once installed, so rules ask whether this call is collecting anything.
"""

import sys

from torch import nn

_CAPTURING = "transformers.utils.output_capturing"


def is_capturing(hook: object) -> bool:
    """Tell whether this is one of transformers' hooks for collecting outputs."""
    return getattr(hook, "__module__", None) == _CAPTURING


def why_captured(module: nn.Module, but: frozenset[str]) -> str | None:
    """Return a reason if the current call collects any output that is not in `but`."""
    collected = _CAPTURING in sys.modules and sys.modules[_CAPTURING]._active_collector.get()
    is_wanted = collected and any([name not in but for name in collected])
    return "its outputs are being collected" if is_wanted else None
