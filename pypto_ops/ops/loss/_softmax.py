"""The references of the ops on a linear layer's logits. They hold all the logits at once."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto_ops.ops.shared.common import check, widen

# The columns of a token's statistics. The last three are its details, which come only on request.
TOP, LOG_TOTAL, ENTROPY, MEAN_LOGIT, IS_ARGMAX = range(5)
# A finite log of a probability of 0.
LEAST_LOG = -1e4


class Head(NamedTuple):
    """The logits are `cap(scale * linear(input, weight, bias))`."""

    input: Tensor
    weight: Tensor
    target: Tensor
    bias: Tensor | None
    ignore_index: int
    label_smoothing: float
    softcap: float | None


def check_targets(target: Tensor, vocab: int, ignore_index: int) -> None:
    outside = target[((target < 0) | (target >= vocab)) & (target != ignore_index)]
    check(
        not len(outside),
        lambda: (
            f"target must be from 0 to {vocab - 1} or the ignore_index of {ignore_index}, "
            f"got {int(outside[0])}"
        ),
    )


class Softmax:
    """The logits of an ignored token come from a row of zeros, and its results are zeros."""

    def __init__(self, head: Head, scale: float = 1.0) -> None:
        input, self.weight, target, bias, ignore_index, self.smoothing, self.softcap = head
        self.vocab, self.scale = self.weight.shape[0], scale
        # A transform or the ONNX exporter hides the values. There `gather` refuses a bad target.
        if type(target) is Tensor and not torch._C._are_functorch_transforms_active():
            check_targets(target, self.vocab, ignore_index)
        self.kept = (target != ignore_index)[..., None]
        self.input = input.where(self.kept, 0)
        self.target = target[..., None].where(self.kept, 0)
        self.logits = widen(F.linear(self.input, self.weight, bias))
        if scale != 1:
            self.logits = self.logits * scale
        if self.softcap is not None:
            self.logits = (self.logits / self.softcap).tanh() * self.softcap

    def losses(self) -> Tensor:
        surprises = -self.logits.log_softmax(-1)
        losses = surprises.gather(-1, self.target)
        if self.smoothing:
            losses = (1 - self.smoothing) * losses + self.smoothing * surprises.mean(-1, True)
        return losses.where(self.kept, 0).squeeze(-1)

    def statistics(self, with_details: bool = False) -> Tensor:
        """TOP is the largest logit, and LOG_TOTAL the log of the sum of exp(logit - TOP)."""
        top = self.logits.amax(-1, keepdim=True)
        columns = [top, (self.logits - top).logsumexp(-1, keepdim=True)]
        if with_details:
            logs = _finite(self.logits.log_softmax(-1))
            columns += [
                -(logs.exp() * logs).sum(-1, keepdim=True),
                self.logits.mean(-1, keepdim=True),
                (self.logits.argmax(-1, keepdim=True) == self.target).to(top.dtype),
            ]
        return torch.cat(columns, -1).where(self.kept, 0)

    def grad_logits(
        self, grad: Tensor | float, statistics: Tensor, grad_details: Tensor | None = None
    ) -> Tensor:
        """The gradient with respect to the logits before their scale and cap. `grad` is that of the
        losses, and `grad_details` has those of ENTROPY and MEAN_LOGIT."""
        logs = self.logits - statistics[..., TOP, None] - statistics[..., LOG_TOTAL, None]
        shares = logs.exp()
        is_target = torch.arange(self.vocab, device=self.target.device) == self.target
        wanted = is_target.to(logs.dtype) * (1 - self.smoothing) + self.smoothing / self.vocab
        grads = (shares - wanted) * grad
        if grad_details is not None:
            by_entropy = -shares * (_finite(logs) + statistics[..., ENTROPY, None])
            grads = grads + by_entropy * grad_details[..., :1] + grad_details[..., 1:] / self.vocab
        grads = grads.where(self.kept, 0) * self.scale
        return grads if self.softcap is None else grads * (1 - (self.logits / self.softcap) ** 2)

    def grad_input(self, grad_logits: Tensor) -> Tensor:
        return grad_logits @ widen(self.weight)


def _finite(logs: Tensor) -> Tensor:
    """A logit whose probability is 0 adds nothing to the entropy."""
    return logs.masked_fill(logs == -torch.inf, LEAST_LOG)
