"""Seeded chains of in-place ops, views and overlapping arguments, compiled and compared with eager.

Every value is a small multiple of a power of two, so results must be equal, not close.
"""

import random

import pytest
import torch

from .tracing import Rewriting

N = 18  # More than one vector, with a tail.
VIEWS = (
    ("", ".t()"),
    ("[:9]", "[9:]", "[4:13]", "[::2]", ".t()[:9]", ".reshape(9, 36)[:, 5:23]"),
    ("[3]", "[:, 3]", ".diagonal()"),
)
FRESH = (
    "{a} * 2 + 1",
    "{a}.clone()",
    "{a}.t()",
    "{a} @ mix",
    "{a} + 0.5 * {b}",
    "torch.cat([{a}, {b}])[9:27]",
    "{a}.masked_fill({mask}, 3)",
    "{a}.masked_fill({a} > 1, -2)",
    "ops.masked_fill({a}, {mask}, -1)",
    "ops.axpy({a}, {b}, -1)",
    "ops.axpy({a}, {b}[2], 2, {mask})",
)
IN_PLACE = (
    "ops.axpy_({a}, {b}, 2)",
    "ops.axpy_({a}, {b}.clone())",
    "ops.axpy_({a}, -{b}, 0.5, {mask})",
    "ops.masked_fill_({a}, {mask}, 5)",
    "ops.masked_fill_gt_({a}, 1, -3)",
    "{a}.add_(2 * {b})",
    "{a}.masked_fill_({mask}, 4)",
    "{a}.mul_(-1)",
)


def program(seed, steps=6):
    """The source of `run(t0, t1, mask, mix)`."""
    rng = random.Random(seed)
    names, lines = ["t0", "t1"], []
    for _ in range(steps):
        in_place = rng.random() < 0.6
        views = rng.choices(VIEWS, (3, 2, 1))[0] if in_place else ("",)
        a, b, c = (rng.choice(names + names[-1:]) + rng.choice(views) for _ in range(3))
        mask = rng.choice([f"mask{rng.choice(views)}", f"({c} > 0)"])
        line = rng.choice(IN_PLACE if in_place else FRESH).format(a=a, b=b, mask=mask)
        if not in_place:
            names.append(f"t{len(names)}")
            line = f"{names[-1]} = {line}"
        lines.append(line)
    kept = [name + rng.choice(("", " + 1")) for name in rng.sample(names, 2)]
    return "\n    ".join(["def run(t0, t1, mask, mix):", *lines, f"return {', '.join(kept)}"])


def observe(run, seed, train):
    """Everything that a caller can see: results, the arguments afterwards, and gradients."""
    generator = torch.Generator().manual_seed(seed)
    t0, t1, mask, mix, weight = torch.randint(-2, 3, (5, N, N), generator=generator).double()
    leaves = [t.clone().requires_grad_(train) for t in (t0, t1)]
    inputs = [leaf.clone() for leaf in leaves]
    seen = [*run(*inputs, mask > 0, mix), *inputs]
    if train:
        loss = sum(((i + 1) * weight * t).sum() for i, t in enumerate(seen))
        seen += torch.autograd.grad(loss, leaves)
    return seen


def check(seed, backend, train):
    source, scope = program(seed), {"torch": torch, "ops": torch.ops.pypto}
    exec(source, scope)
    compiled = torch.compile(scope["run"], backend=backend, fullgraph=True)
    actual, expected = (observe(run, seed, train) for run in (compiled, scope["run"]))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda text: source + text)


@pytest.mark.slow_unless(seed=list(range(10)))
@pytest.mark.parametrize("seed", range(40))
def test_rewritten(seed):
    check(seed, Rewriting(autograd=True), train=seed % 2 == 1)


@pytest.mark.slow_unless(seed=[100, 103])
@pytest.mark.parametrize("seed", range(100, 108))
def test_inductor(seed):
    check(seed, ("inductor", "pypto")[seed % 2], train=seed % 4 == 3)
