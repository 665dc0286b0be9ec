"""The run-time half of the fused loss. `loss_proof.py` inserts these calls into a model's forward.

Instead of calling the LM head, the forward makes a `Logits`, which records any scaling and capping
until the loss is computed. Each function here also accepts real logits, for calls that are not
fused. A head that FSDP2 shards is still called, with the op in place of its forward, so that its
hooks gather the weight.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from pypto_ops.formulas.operands import PLAIN_TENSORS, takes
from pypto_ops.patching import guards

OP = "linear_cross_entropy"

ops, F = torch.ops.pypto, nn.functional


def _is_factor(number: object) -> TypeGuard[float]:
    return (type(number) is int or type(number) is float) and 0 < number < math.inf


class Logits:
    """Deferred logits: `z = head(hidden) * times / over`, or if capped, `cap * tanh(z / cap)`."""

    def __init__(
        self,
        head: nn.Linear,
        hidden: Tensor,
        times: float = 1,
        over: float = 1,
        cap: float | None = None,
    ) -> None:
        # The factor and the divisor are kept separate, so that equal ones cancel exactly.
        self.head, self.hidden, self.times, self.over, self.cap = head, hidden, times, over, cap

    def computed(self) -> Tensor:
        logits = self.head(self.hidden).float() * (self.times / self.over)
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap

    def _scaled(self, times: float, over: float) -> Logits:
        cap = None if self.cap is None else self.cap * times / over
        return Logits(self.head, self.hidden, self.times * times, self.over * over, cap)

    def __mul__(self, other: Any) -> Logits | Tensor:
        return self._scaled(other, 1) if _is_factor(other) else self.computed() * other

    def __truediv__(self, other: Any) -> Logits | Tensor:
        return self._scaled(1, other) if _is_factor(other) else self.computed() / other

    def tanh(self) -> Logits | Tensor:
        if self.cap is not None:
            return self.computed().tanh()
        return Logits(self.head, self.hidden, self.times, self.over, 1.0)

    def contiguous(self) -> Logits:
        return self

    __rmul__ = __mul__
    float = contiguous


def _is_sharded(head: nn.Module) -> bool:
    return type(head).__name__ == "FSDPLinear" and "forward" not in head.__dict__


def _is_fsdps(hook: object) -> bool:
    return bool(getattr(hook, "__module__", "").startswith("torch.distributed.fsdp."))


def why_head_is_called(model: nn.Module, name: str) -> str | None:
    """Return why the model's head of this name must be called, if it must."""
    head = getattr(model, name)
    if not isinstance(head, nn.Linear):
        kind = "has an adapter" if hasattr(head, "active_adapter") else "is not an nn.Linear"
        return f"its {name} {kind}"
    if type(head) is not nn.Linear and not _is_sharded(head):
        return f"its {name} is not a plain nn.Linear"
    why = guards.why_called(head, type(head), _is_fsdps)
    return why and f"its {name} {why}"


def fits(head: nn.Linear, hidden: Tensor) -> bool:
    """Tell whether the op takes these operands. FSDP2 gathers and casts only when the head is
    called, so a sharded head's dtype is not checked."""
    if type(hidden) not in PLAIN_TENSORS or not takes(hidden, head.weight):
        return False
    is_alike = hidden.dtype == head.weight.dtype or torch.is_autocast_enabled(hidden.device.type)
    return _is_sharded(head) or (type(head.weight) in PLAIN_TENSORS and is_alike)


def _between_hooks(head: nn.Linear, hidden: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `function(hidden)`, run instead of the forward of a head that FSDP2 shards."""
    results = []

    def forward(hidden: Tensor) -> Tensor:
        results.append(function(hidden))
        # FSDP2 may cast what we return, so return an empty tensor instead of the loss. Its gradient
        # arrives before the op's backward, and makes FSDP2 gather the weight again.
        return results[0][None][:0].clone()

    vars(head)["forward"] = forward
    try:
        nothing = head(hidden)
    finally:
        del vars(head)["forward"]
    return results[0] + nothing.sum()


def _cross_entropy(logits: Logits, target: Tensor, reduction: str, ignore_index: int) -> Tensor:
    head, scale = logits.head, logits.times / logits.over

    def fused(hidden: Tensor) -> Tensor:
        hidden = hidden.flatten(0, -2).to(head.weight.device)
        bias: Tensor | None = head.bias
        if scale != 1:
            hidden, bias = hidden * scale, None if bias is None else bias * scale
        options = reduction, ignore_index, 0.0, logits.cap
        targets = target.flatten().to(hidden.device)
        return ops.linear_cross_entropy(hidden, head.weight, targets, bias, *options).float()

    if not _is_sharded(head):
        return fused(logits.hidden)
    run = (
        torch.compiler.disable(_between_hooks) if torch.compiler.is_compiling() else _between_hooks
    )
    return run(head, logits.hidden, fused)


def _causal_loss(
    logits: Logits, labels: Tensor, vocab_size: int, num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100, shift_labels: Tensor | None = None, **_: object,
) -> Tensor | None:  # fmt: skip
    """Take the arguments of `ForCausalLMLoss`. Return None to fall back to that function."""
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    if vocab_size != logits.head.weight.shape[0] or shift_labels.dtype != torch.int64:
        return None
    if num_items_in_batch is None:
        return _cross_entropy(logits, shift_labels, "mean", ignore_index)
    total, count = _cross_entropy(logits, shift_labels, "sum", ignore_index), num_items_in_batch
    return total / (count.to(total.device) if torch.is_tensor(count) else count)


def compute(
    stock: Callable[..., Tensor], /, logits: Logits | Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Replace the call of the model's `loss_function`."""
    if isinstance(logits, Logits):
        if (loss := _causal_loss(logits, *args, **kwargs)) is not None:
            return loss
        logits = logits.computed()
    return stock(logits, *args, **kwargs)


def returned(logits: Logits | Tensor) -> Tensor | None:
    return None if isinstance(logits, Logits) else logits
