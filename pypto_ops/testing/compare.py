"""What it means for a result to be right."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache

import torch
from torch import Tensor

from pypto_ops.core.op import Args
from pypto_ops.testing.maker import copy_to, to_fp64
from pypto_ops.testing.rounding import RandomRounding

ULPS = 4
RERUNS = 8


def expect(condition: object, message: str) -> None:
    """An `assert` that `python -O` does not remove."""
    if not condition:
        raise AssertionError(message)


def same_bits(a: Tensor, b: Tensor) -> bool:
    def bits(tensor: Tensor) -> Tensor:
        flat = tensor.detach().cpu().resolve_conj().flatten()
        return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)

    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def assert_computes(
    actual: Sequence[Tensor],
    formula: Callable[..., Sequence[Tensor]],
    args: Args,
    names: Sequence[str] = (),
) -> None:
    """`actual` is `formula(*args)`, but for the rounding errors that the formula itself allows."""
    comparison_with(formula, args, names)(actual)


def comparison_with(
    formula: Callable[..., Sequence[Tensor]], args: Args, names: Sequence[str] = ()
) -> Callable[[Sequence[Tensor]], None]:
    """`assert_computes` for any number of candidates, with one set of runs of the formula."""

    @cache
    def rerun(seed: int) -> Sequence[Tensor]:
        copies = copy_to(args, "cpu")
        with RandomRounding(seed):
            return formula(*copies)

    eager, truth = formula(*copy_to(args, "cpu")), formula(*to_fp64(copy_to(args, "cpu")))

    def compare(actual: Sequence[Tensor]) -> None:
        expect(len(actual) == len(eager), f"there are {len(actual)} results, not {len(eager)}")
        for index, results in enumerate(zip(actual, eager, truth, strict=True)):
            reruns = (rerun(seed)[index] for seed in range(RERUNS))
            assert_accurate(*results, names[index] if names else f"result {index}", reruns=reruns)

    return compare


def assert_accurate(
    actual: Tensor,
    eager: Tensor,
    truth: Tensor,
    what: str = "result",
    *,
    reruns: Iterable[Tensor] = (),
) -> None:
    """Holds `actual` to the fp64 `truth`, in its worst element and in norm. Integers must be equal.

    It may err twice as much as the worst of `eager` and its `reruns`, plus four ulps of the largest
    value; in norm, plus one ulp of the norm too. Without reruns, the room for long sums and for
    cancellation depends on how eager happened to round. Prefer `assert_computes`, which has them.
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
    eps, underflow = torch.finfo(eager.dtype).eps, _underflow(eager.dtype)
    actual, eager, truth = (t.detach().cpu().double() for t in (actual, eager, truth))
    finite = eager.isfinite() & truth.isfinite()
    agrees = _equal(actual, truth) | (~finite & _equal(actual, eager))
    errors = (actual - truth).abs().nan_to_num(torch.inf, torch.inf).masked_fill(agrees, 0)
    error, error_norm = _sizes(errors)
    largest, norm = _sizes(truth.where(finite, 0))
    bound = slack = ULPS * eps * largest + underflow
    norm_bound = norm_slack = slack + eps * norm + underflow * math.sqrt(truth.numel())
    # The bounds only grow, so most reruns need never be computed.
    for run in itertools.chain([eager], reruns):
        moved = (run.detach().cpu() - truth).nan_to_num(0, 0, 0).where(finite, 0)
        spread, spread_norm = _sizes(moved)
        bound = max(bound, 2 * spread + slack)
        norm_bound = max(norm_bound, 2 * spread_norm + norm_slack)
        if error <= bound and error_norm <= norm_bound:
            return
    worst = tuple(int(i) for i in torch.unravel_index(errors.argmax(), errors.shape))
    found = f"{what}{list(worst)} is {actual[worst].item():.9g}, not {truth[worst].item():.9g}"
    expect(
        error <= bound,
        f"{found} within {bound:.3g}; "
        f"{int((errors > bound).sum())} of {errors.numel()} elements are wrong",
    )
    raise AssertionError(
        f"{found}, and too many others are off: the errors have a norm of {error_norm:.3g}, "
        f"where values of norm {norm:.3g} allow {norm_bound:.3g}"
    )


def _equal(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _sizes(values: Tensor) -> tuple[float, float]:
    """The largest magnitude, and the Euclidean norm, whose squares must not leave fp64's range."""
    largest = values.abs().max().item()
    if not 0 < largest < math.inf:
        return largest, largest
    return largest, largest * (values / largest).norm().item()


def _underflow(dtype: torch.dtype) -> float:
    """The dtype's finest step, or what a kernel may flush to zero while it computes."""
    info, working = torch.finfo(dtype), torch.float64 if dtype == torch.float64 else torch.float32
    return max(info.tiny * info.eps, torch.finfo(working).tiny)
