"""Checks three ops against PyTorch, on the CPU and as PyPTO kernels on the simulated NPU."""

import importlib.util
import timeit
from collections.abc import Callable
from functools import partial

import torch

import pypto_ops


def plain_sinkhorn(x: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    c = x.softmax(-1) + eps
    for axis in [-2] + [-1, -2] * 19:
        c = c / (c.sum(axis, keepdim=True) + eps)
    return c


# Each op's name, its PyTorch equivalent, and a function from a batch size to its arguments.
CASES: list[tuple[str, Callable[..., torch.Tensor], Callable[[int], tuple]]] = [
    (
        "masked_fill_",
        torch.Tensor.masked_fill_,
        lambda n: (torch.randn(n, 1024), torch.rand(n, 1024) < 0.5, -1.0),
    ),
    (
        "axpy_",
        lambda y, x, alpha: y.add_(x, alpha=alpha),
        lambda n: (torch.randn(n, 1024), torch.randn(n, 1024), 0.5),
    ),
    ("sinkhorn", plain_sinkhorn, lambda n: (torch.randn(n, 4, 4),)),
]


def check(name: str, plain: Callable[..., torch.Tensor], args: tuple, device: str) -> None:
    def copies(to: str) -> list[object]:
        return [arg.to(to, copy=True) if torch.is_tensor(arg) else arg for arg in args]

    ours = getattr(torch.ops.pypto, name)(*copies(device))
    torch.testing.assert_close(ours.cpu(), plain(*copies("cpu")))


def on_the_cpu() -> None:
    print(f"CPU, {torch.get_num_threads()} threads, measured against eager PyTorch")
    for name, plain, make in CASES:
        args = make(8192)
        check(name, plain, args, "cpu")
        runs = [partial(function, *args) for function in (getattr(torch.ops.pypto, name), plain)]
        rounds = [[timeit.timeit(run, number=1) for run in runs] for _ in range(9)]
        ours, theirs = (min(times) * 1e3 for times in zip(*rounds, strict=True))
        print(
            f"  {name:13} matches  {ours:6.2f} ms against {theirs:6.2f} ms  {theirs / ours:5.1f}x"
        )


def on_the_simulated_npu() -> None:
    print("Simulated NPU: the kernels' generated code runs on the host, so it is not timed")
    pypto_ops.sim.enable(engine="code")
    for name, plain, make in CASES:
        with pypto_ops.record() as calls:
            check(name, plain, make(20), "npu")
        print(f"  {name:13} matches  {calls[0].fallback or 'ran as a PyPTO kernel'}")


if __name__ == "__main__":
    on_the_cpu()
    if importlib.util.find_spec("pypto"):
        on_the_simulated_npu()
    else:
        print("Install the `sim` extra to run the PyPTO kernels too.")
