"""Runs the rewrites without Inductor, which takes seconds a graph."""

import re

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from pypto_ops.compile.backend import finders_for
from pypto_ops.compile.rewrite import rewrite
from pypto_ops.testing.compare import assert_accurate
from pypto_ops.testing.maker import copy_to, to_fp64


class Rewriting:
    """A backend that applies the rewrites whatever their speed, and keeps what it did."""

    def __init__(self, *, autograd=False, rewrites="all"):
        self.rewrites = finders_for(rewrites)
        self.autograd = autograd
        self.modules = []
        self.decisions = []

    def __call__(self, module, example_inputs):
        decisions = rewrite(module, self.rewrites)
        # AOTAutograd may ask Dynamo to trace again, and then this attempt does not count.
        compiled = aot_eager(module, example_inputs) if self.autograd else module.forward
        self.modules.append(module)
        self.decisions += decisions
        return compiled

    def compile(self, fn, **options):
        return torch.compile(fn, backend=self, fullgraph=True, **options)

    @property
    def applied(self):
        return [decision.op for decision in self.decisions if decision.reason is None]

    @property
    def reasons(self):
        return {decision.op: decision.reason for decision in self.decisions if decision.reason}

    def listing(self):
        """The last graph's calls, under names that do not vary between torch releases."""
        names, lines = {}, []
        for node in self.modules[-1].graph.nodes:
            if node.op == "placeholder":
                names[node] = node.name.removeprefix("l_").rstrip("_")
            elif node.op != "output":
                names[node] = f"t{len(lines)}"
                target = node.target
                if not isinstance(target, str | torch._ops.OpOverload):
                    target = target.__name__
                args = [names[arg] if isinstance(arg, Node) else repr(arg) for arg in node.args]
                lines.append(f"{names[node]} = {target}({', '.join(args)})")
        return "\n".join(lines)


def check(fn, *args, dynamic=False, rewrites="all"):
    """Compares results, their strides and the arguments afterwards with eager's."""
    backend = Rewriting(rewrites=rewrites)
    ours, theirs, wide = copy_to(args, "cpu"), copy_to(args, "cpu"), to_fp64(args)
    actual = tree_leaves((backend.compile(fn, dynamic=dynamic)(*ours), ours))
    eager = tree_leaves((fn(*theirs), theirs))
    truth = tree_leaves((fn(*wide), wide))
    for result, expected, exact in zip(actual, eager, truth, strict=True):
        if isinstance(expected, torch.Tensor):
            if not torch.equal(result, expected):
                assert_accurate(result, expected, exact)
            assert result.dtype == expected.dtype
            assert result.squeeze().stride() == expected.squeeze().stride()
    return backend


def cases(table):
    return pytest.mark.parametrize(("fn", "expected"), table.values(), ids=table)


def assert_trains_like_eager(compiled, fn, *args):
    tensors = [
        arg.requires_grad_() for arg in args if torch.is_tensor(arg) and arg.is_floating_point()
    ]
    actual, expected = compiled(*args), fn(*args)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, tensors, grad) for y in (actual, expected)))


def kernel_calls(code):
    return re.findall(r"^\s*(?:\w+ = )?torch\.ops\.pypto\.(\w+)", code, re.MULTILINE)
