"""Writes are known by what a call does, whatever its name."""

import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from .tracing import Rewriting, check


@torch.compiler.allow_in_graph
def innocent(x):
    return x.data.mul_(2).sum()


@torch.compiler.allow_in_graph
def fill_(x):
    return x + 1


@torch.compiler.allow_in_graph
def doubles_bf16(x):
    return x.bfloat16().mul_(2).sum()


def autocast_product(x, y):
    with torch.autocast("cpu"):
        return F.linear(y.bfloat16(), x)


WRITERS = {
    "to a view": lambda x, y: x[0].zero_(),
    "by flag": lambda x, y: F.relu(x, True),
    "by out": lambda x, y: torch.sin(y, out=x),
    "by our op": lambda x, y: torch.ops.pypto.axpy_(x, y),
    "by index": lambda x, y: x.__setitem__(0, y[0]),
    "to a list": lambda x, y: torch._foreach_add_([x], [y]),
    "running statistics": lambda x, y: F.batch_norm(y, x[0], x[1], training=True),
    "instance statistics": lambda x, y: F.instance_norm(y[None], x[0], x[1]),
    "renormalised rows": lambda x, y: F.embedding(y.argmax(0), x, max_norm=0.5),
    "an opaque function": lambda x, y: innocent(x),
}
READERS = {
    "a name that ends in _": lambda x, y: fill_(x),
    "an embedding": lambda x, y: F.embedding(y.argmax(0), x),
    "a private copy": lambda x, y: F.normalize(x),
    "a new tensor": lambda x, y: torch.ones(3),
    "several results": lambda x, y: x.max(0),
}


@pytest.mark.parametrize("name", [*WRITERS, *READERS])
def test_only_a_write_interrupts_a_formula(name):
    step = (WRITERS | READERS)[name]

    def fn(x, y):
        scaled = 2 * x
        step(x, y)
        return y + scaled

    backend, x, y = Rewriting(), torch.randn(8, 8), torch.randn(8, 8)
    torch.testing.assert_close(backend.compile(fn)(x.clone(), y), fn(x, y))
    assert backend.applied == ([] if name in WRITERS else ["axpy"])


@pytest.mark.parametrize(
    ("later", "applied"),
    [(autocast_product, ["axpy"]), (lambda x, y: y.add_(x), []), (lambda x, y: x.detach_(), [])],
)
def test_later_calls_count_only_if_they_change_an_operand(later, applied):
    def fn(x, y):
        x, y = x.sin(), y.sin()
        return y + 2 * x, later(x, y)

    backend = Rewriting()
    torch.compile(fn, backend=backend)(*torch.randn(2, 8, 8, requires_grad=True))
    assert [op for op in backend.applied if op != "linear"] == applied


@pytest.mark.parametrize(("dtype", "applied"), [(torch.bfloat16, []), (torch.float32, ["axpy"])])
def test_a_write_that_depends_on_the_dtype(dtype, applied):
    def fn(x, y):
        scaled = 2 * x
        doubles_bf16(x)
        return y + scaled

    assert check(fn, *torch.randn(2, 8, dtype=dtype)).applied == applied


def test_a_call_that_needs_autocast_is_observed_quietly(caplog):
    def fn(x, y):
        with torch.autocast("cpu"):
            scaled = 2 * x
            product = torch.bmm(x.bfloat16(), y)
            return y + scaled, product

    backend, logger = Rewriting(), logging.getLogger("torch._subclasses.fake_tensor")
    with mock.patch.object(logger, "handlers", [caplog.handler]):
        backend.compile(fn)(*torch.randn(2, 1, 8, 8))
    assert (backend.applied, caplog.records, logger.disabled) == (["axpy"], [], False)
