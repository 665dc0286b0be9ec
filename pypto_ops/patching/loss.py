"""What a model with a fused loss runs. `loss_proof` puts these calls into its forward.

The head is not called, and `Logits` stands for its result until the loss is due. Each step also
takes real logits, which is what it gets in every call that is not fused.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pypto_ops.patching import guards

OP = "linear_cross_entropy"

ops, F, builtin = torch.ops.pypto, nn.functional, torch._C._nn


class Known(NamedTuple):
    """transformers' module of losses, and the functions that were read when a model was patched."""

    losses: Any
    causal_loss: Any
    fixed_cross_entropy: Any
    cross_entropy: Any
    linear: tuple[Any, Any]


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


def _without_fsdp(head: Any) -> Any:
    """Return a likeness of `head` that lacks FSDP2's class and hooks."""
    bare: Any = object.__new__(type(head).__bases__[-1])
    vars(bare).update(vars(head))
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        vars(bare)[name] = [
            hook
            for hook in vars(head)[name].values()
            if not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp.")
        ]
    return bare


def why_not(known: Known, model: Any, name: str) -> str | None:
    """Return why the model's head `name` and its loss function must be called, if they must."""
    head = getattr(model, name)
    if not isinstance(head, nn.Linear):
        kind = "has an adapter" if hasattr(head, "active_adapter") else "is not an nn.Linear"
        return f"its {name} {kind}"
    if why := guards.why_call(_without_fsdp(head) if _is_sharded(head) else head, known.linear):
        return f"its {name} {'is not a plain nn.Linear' if why == 'was replaced' else why}"
    if model.loss_function is not known.causal_loss:
        return "its loss_function is not transformers' ForCausalLMLoss"
    is_same = known.losses.fixed_cross_entropy is known.fixed_cross_entropy
    is_same = is_same and F.cross_entropy is known.cross_entropy and F.linear is builtin.linear
    return None if is_same else "a function that its loss calls was replaced"


def _fits(head: Any, hidden: Any) -> bool:
    """FSDP2 gathers the weight, and may cast both, only when the head is called."""
    if type(hidden) not in guards.PLAIN_TENSORS or not guards.takes(hidden, head.weight):
        return False
    is_alike = hidden.dtype == head.weight.dtype or torch.is_autocast_enabled(hidden.device.type)
    return _is_sharded(head) or (type(head.weight) in guards.PLAIN_TENSORS and is_alike)


def put_off(known: Known, model: Any, name: str, labels: Any, hidden: Any) -> Any:
    """Stand in for the call of the model's head."""
    head = getattr(model, name)
    is_due = model.training and labels is not None and not why_not(known, model, name)
    return Logits(head, hidden) if is_due and _fits(head, hidden) else head(hidden)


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
