"""Checks under the compiler and the exporter. `opcheck` misses wrong results, so they are
compared with eager's too."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pypto_ops.core.op import Args, Op, tensors_in, with_tensors
from pypto_ops.testing.compare import expect, same_bits
from pypto_ops.testing.gradients import differentiating, gradients, with_grad
from pypto_ops.testing.maker import copy_to, samples
from pypto_ops.testing.values import about, effects

_UNTRACEABLE = (
    "Its gradients come from its reference, so give it a backward or declare it with "
    "differentiable=False. "
)


class _OpModule(torch.nn.Module):
    """Calls the op on its tensors; twice if it mutates, since a compiler can lose one call."""

    def __init__(self, op: Op, args: Args) -> None:
        super().__init__()
        self.overload = op.overload
        self.times = 2 if op.mutated else 1
        self.fill_in = lambda tensors: with_tensors(tuple(args), tensors)

    def forward(self, *tensors: Tensor) -> Any:
        args = self.fill_in(tensors)
        return [self.overload(*args) for _ in range(self.times)][-1]


@contextmanager
def _compiling(advice: str = "") -> Iterator[None]:
    try:
        yield
    except torch._dynamo.exc.TorchDynamoException as error:
        reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        raise AssertionError(f"torch.compile cannot take it. {advice}{reason}") from error


def check_tracing(op: Op, device: torch.device | str) -> None:
    args = samples(op, op.dtypes[0])[0]
    module = _OpModule(op, args)

    def run(function: Any) -> tuple[Tensor, ...]:
        return effects(op, lambda *all_args: function(*tensors_in(all_args)), copy_to(args, device))

    def train(function: Any) -> tuple[Tensor, ...]:
        return gradients(
            op, lambda *all_args: function(*tensors_in(all_args)), copy_to(args, device)
        )

    with about(op, args), differentiating(op):
        moved = copy_to(args, device)
        tests = ["test_schema", "test_faketensor", "test_aot_dispatch_dynamic"]
        if torch.device(device).type == "cpu":  # torch refuses this one on an NPU.
            tests.append("test_autograd_registration")
        if op.differentiable and not op.mutated:
            with_grad(moved)
        torch.library.opcheck(op.inner, moved, test_utils=tests)
        eager = run(module)
        torch.compiler.reset()
        compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
        with _compiling():
            results = run(compiled)
        expect(all(map(same_bits, results, eager)), "compiled results differ from eager's")
        if op.dtypes[0].is_floating_point and op.differentiable:
            with _compiling("" if op.backward else _UNTRACEABLE):
                torch.testing.assert_close(train(compiled), train(module))
        program = torch.export.export(module, tensors_in(copy_to(args, device)))
        with warnings.catch_warnings():  # torch warns of its own use of `LeafSpec`.
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            decomposed = program.run_decompositions({})
        for exported in (program, decomposed):
            same = map(same_bits, run(exported.module()), eager)
            expect(all(same), "exported results differ from eager's")
