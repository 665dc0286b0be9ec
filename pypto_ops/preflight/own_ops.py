"""Preflight for a user's ops: inside the model where `patch` finds them, and each on its own."""

from collections.abc import Sequence
from functools import partial

import torch

from pypto_ops.core.op import Op
from pypto_ops.formulas.custom import formulas_of
from pypto_ops.preflight.workloads import EndPhase, Workload
from pypto_ops.testing.gradients import pure, with_grad
from pypto_ops.testing.maker import copy_to, workload


def has_arguments(op: Op) -> bool:
    """Whether the op has samples or a workload. A backward op, for example, has neither."""
    return bool(op.samples or op.workload)


def for_patch(ops: Sequence[Op], not_run: dict[str, str]) -> list[Op]:
    """The ops that `patch` can look for. Adds the reason for each of the others to `not_run`."""
    taken = []
    for op in ops:
        try:
            formulas_of(op)
        except ValueError as reason:
            if has_arguments(op):
                not_run[f"{op.name} in the model"] = f"patch cannot look for it, because {reason}"
        else:
            taken.append(op)
    return taken


def workloads(ops: Sequence[Op], train: bool) -> list[Workload]:
    names = {op: f"{op.name} by itself" for op in ops if has_arguments(op)}
    return [Workload(name, partial(_call, op, train, name)) for op, name in names.items()]


def _call(op: Op, train: bool, phase: str, _: torch.nn.Module, end_phase: EndPhase) -> None:
    args = copy_to(workload(op)[0], "npu")
    if train and op.differentiable:
        results = [t for t in pure(op, op, *with_grad(args)) if t.requires_grad]
        torch.autograd.backward(results, [torch.ones_like(t) for t in results])
    else:
        op(*args)
    end_phase(phase)
