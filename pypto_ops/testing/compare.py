"""What it means for a result to be right."""

import torch
from torch import Tensor

ULPS = 4


def expect(condition: object, message: str) -> None:
    """An `assert` that `python -O` does not remove."""
    if not condition:
        raise AssertionError(message)


def same_bits(a: Tensor, b: Tensor) -> bool:
    def bits(tensor: Tensor) -> Tensor:
        flat = tensor.detach().cpu().resolve_conj().flatten()
        return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)

    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def assert_accurate(actual: Tensor, eager: Tensor, truth: Tensor, what: str = "result") -> None:
    """Against the fp64 `truth`, `actual` errs at most twice as much as `eager`, plus four ulps.

    Errors are the largest over the tensor. An ulp is taken at its largest value, or at 1, the scale
    of the samples, where cancellation leaves less. Integers must be equal.
    """
    expect(
        actual.shape == eager.shape and actual.dtype == eager.dtype,
        f"{what} is {actual.dtype} {list(actual.shape)}, not {eager.dtype} {list(eager.shape)}",
    )
    if not eager.is_floating_point():
        expect(same_bits(actual, eager), f"{what} differs from the reference")
        return
    if eager.numel() == 0:
        return
    eps = torch.finfo(eager.dtype).eps
    actual, eager, truth = (t.detach().cpu().double() for t in (actual, eager, truth))
    finite = eager.isfinite() & truth.isfinite()
    eager_error = torch.where(finite, eager - truth, 0).abs().max().item()
    scale = max(torch.where(finite, truth, 0).abs().max().item(), 1.0)
    bound = 2 * eager_error + ULPS * eps * scale
    right = torch.isclose(actual, truth, rtol=0, atol=bound, equal_nan=True)
    right |= ~finite & torch.isclose(actual, eager, rtol=0, atol=0, equal_nan=True)
    if not right.all():
        errors = torch.where(right, -1, (actual - truth).abs().nan_to_num(torch.inf))
        worst = tuple(int(i) for i in torch.unravel_index(errors.argmax(), errors.shape))
        raise AssertionError(
            f"{what}{list(worst)} is {actual[worst].item():.9g}, not {truth[worst].item():.9g} "
            f"within {bound:.3g} (eager's largest error is {eager_error:.3g}); "
            f"{int((~right).sum())} of {right.numel()} elements are wrong"
        )
