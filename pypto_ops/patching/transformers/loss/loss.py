"""What a model with a fused loss runs. `loss_proof` puts these calls into its forward.

The head is not called, and `Logits` stands for its result until the loss is due. Each step also
takes real logits, which is what it gets in every call that is not fused.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pypto_ops.formulas.operands import PLAIN_TENSORS, takes
from pypto_ops.patching import guards

OP = "linear_cross_entropy"

ops, F = torch.ops.pypto, nn.functional


def _is_factor(number: Any) -> bool:
    return type(number) in (int, float) and 0 < number < math.inf


class Logits:
    """`head(hidden) * times / over`; with a `cap`, that times the tanh of its part of them."""

    def __init__(
        self, head: Any, hidden: Tensor, times: float = 1, over: float = 1, cap: float | None = None
    ) -> None:
        # Kept apart, a factor and the same divisor cancel exactly.
        self.head, self.hidden, self.times, self.over, self.cap = head, hidden, times, over, cap

    def computed(self) -> Tensor:
        logits = self.head(self.hidden).float() * (self.times / self.over)
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap

    def _scaled(self, times: float, over: float) -> "Logits":
        cap = None if self.cap is None else self.cap * times / over
        return Logits(self.head, self.hidden, self.times * times, self.over * over, cap)

    def __mul__(self, other: Any) -> Any:
        return self._scaled(other, 1) if _is_factor(other) else self.computed() * other

    def __truediv__(self, other: Any) -> Any:
        return self._scaled(1, other) if _is_factor(other) else self.computed() / other

    def tanh(self) -> Any:
        if self.cap is not None:
            return self.computed().tanh()
        return Logits(self.head, self.hidden, self.times, self.over, 1.0)

    def contiguous(self) -> "Logits":
        return self

    __rmul__ = __mul__
    float = contiguous


def _is_sharded(head: Any) -> bool:
    return type(head).__name__ == "FSDPLinear" and "forward" not in head.__dict__


def _is_fsdps(hook: Any) -> bool:
    return bool(getattr(hook, "__module__", "").startswith("torch.distributed.fsdp."))


def why_head_is_called(model: Any, name: str) -> str | None:
    """Return why the model's head of this name must be called, if it must."""
    head = getattr(model, name)
    if not isinstance(head, nn.Linear):
        kind = "has an adapter" if hasattr(head, "active_adapter") else "is not an nn.Linear"
        return f"its {name} {kind}"
    if type(head) is not nn.Linear and not _is_sharded(head):
        return f"its {name} is not a plain nn.Linear"
    why = guards.why_called(head, type(head), _is_fsdps)
    return why and f"its {name} {why}"


def fits(head: Any, hidden: Any) -> bool:
    """FSDP2 gathers the weight, and may cast both, only when the head is called."""
    if type(hidden) not in PLAIN_TENSORS or not takes(hidden, head.weight):
        return False
    is_alike = hidden.dtype == head.weight.dtype or torch.is_autocast_enabled(hidden.device.type)
    return _is_sharded(head) or (type(head.weight) in PLAIN_TENSORS and is_alike)


def _between_hooks(head: Any, hidden: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `function(hidden)`, run in the place of the forward of a head that FSDP2 shards."""
    results = []

    def forward(hidden: Tensor) -> Tensor:
        results.append(function(hidden))
        # FSDP2 may round what we return, so that is empty. Its gradient still arrives before the
        # op's, which is when FSDP2 gathers the weight again.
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
        hidden, bias = hidden.flatten(0, -2).to(head.weight.device), head.bias
        if scale != 1:
            hidden, bias = hidden * scale, None if bias is None else bias * scale
        options = reduction, ignore_index, 0.0, logits.cap
        words = target.flatten().to(hidden.device)
        return ops.linear_cross_entropy(hidden, head.weight, words, bias, *options).float()

    if not _is_sharded(head):
        return fused(logits.hidden)
    run = (
        torch.compiler.disable(_between_hooks) if torch.compiler.is_compiling() else _between_hooks
    )
    return run(head, logits.hidden, fused)


def _causal_loss(
    logits: Logits, labels: Tensor, vocab_size: int, num_items_in_batch: Any = None,
    ignore_index: int = -100, shift_labels: Tensor | None = None, **_: Any,
) -> Tensor | None:  # fmt: skip
    """Takes the arguments of `ForCausalLMLoss`. None leaves the call to that."""
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    if vocab_size != logits.head.weight.shape[0] or shift_labels.dtype != torch.int64:
        return None
    if num_items_in_batch is None:
        return _cross_entropy(logits, shift_labels, "mean", ignore_index)
    total, count = _cross_entropy(logits, shift_labels, "sum", ignore_index), num_items_in_batch
    return total / (count.to(total.device) if torch.is_tensor(count) else count)


def compute(stock: Any, /, logits: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for the call of the model's `loss_function`."""
    if isinstance(logits, Logits):
        if (loss := _causal_loss(logits, *args, **kwargs)) is not None:
            return loss
        logits = logits.computed()
    return stock(logits, *args, **kwargs)


def returned(logits: Any) -> Any:
    return None if isinstance(logits, Logits) else logits
