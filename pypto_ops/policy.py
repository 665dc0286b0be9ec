"""Which ops run on an NPU unasked. `patch` and the compile backend both ask here.

An op is a default where it replaces several launches. Whoever names it gets it everywhere.
"""

from typing import Any

from torch import Tensor

# From this many keys on, decoding beats separate launches on the cost model.
LONG_DECODING_KEYS = 8192

_ONE_LAUNCH = "it is already one launch on the NPU"


def why_off_on_npu(
    op: str,
    *,
    rows: int = 1,
    keys: int = 0,
    trains: bool = False,
    is_packed: bool = False,
    is_plain: bool = True,
    layers: int = 1,
    launches: int | None = None,
) -> str | None:
    """Return why `op` is not a default for this work, or None if it is.

    Args:
        rows: a block's tokens, or attention's queries in each sequence.
        keys: attention's keys in each sequence.
        trains: whether gradients are recorded.
        is_packed: whether a row holds several documents, for which the vendor needs a square mask.
        is_plain: whether a block is part of an attention layer whose weights are not quantised.
        layers: how many decoder layers one call of the blocks would run.
        launches: how many the op would replace, if the caller has counted them.
    """
    match op:
        case "linear" | "filter_logits":
            return _ONE_LAUNCH
        case "attention":
            decodes_long = not trains and rows == 1 and keys >= LONG_DECODING_KEYS
            return None if is_packed or decodes_long else _ONE_LAUNCH
        case "growing_cache":
            return "only our attention reads a growing cache in place"
        case "blocks":
            return (
                None if rows == 1 and is_plain else "the single ops are as fast for this many rows"
            )
    return _ONE_LAUNCH if launches == 1 else None


def uses(op: str, x: Tensor, is_named: bool, **work: Any) -> bool:
    """Tell whether a patched model runs `op` on `x`. On the CPU every op is a default."""
    return is_named or x.is_cpu or why_off_on_npu(op, **work) is None
