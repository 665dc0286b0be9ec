"""`torch.func.functionalize` over every op that writes."""

import pytest
import torch
from torch.func import functionalize, grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx

import pypto_ops
from pypto_ops.core.op import map_tensors
from pypto_ops.testing.compare import same_bits
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.maker import copy_to, samples
from pypto_ops.testing.values import effects

ops = torch.ops.pypto
WRITERS = [op for op in library_ops() if op.mutated]


def writes(module):
    schemas = (getattr(node.target, "_schema", None) for node in module.graph.nodes)
    return [schema.name for schema in schemas if schema and schema.is_mutable]


@pytest.mark.parametrize("op", WRITERS, ids=lambda op: op.name)
@pytest.mark.parametrize("remove", ["mutations", "mutations_and_views"])
def test_gives_eagers_bits_and_a_graph_without_writes(op, remove):
    def twice(*args):
        op(*args)
        return op(*args)

    for args in samples(op, op.dtypes[0]):
        expected = effects(op, twice, copy_to(args, "cpu"))
        actual = effects(op, functionalize(twice, remove=remove), copy_to(args, "cpu"))
        assert list(map(same_bits, actual, expected)) == [True] * len(expected)

    def on_copies(*written):
        copies = dict(zip(op.mutated, map_tensors(torch.clone, written), strict=True))
        return effects(op, twice, [copies.get(i, arg) for i, arg in enumerate(args)])

    written = [args[i] for i in op.mutated]
    graph = make_fx(functionalize(on_copies, remove=remove))(*written)
    assert writes(graph) == []
    assert all(map(same_bits, graph(*written), expected))


def through_views(y, x):
    y = y.clone()
    row = y[0]
    assert ops.axpy_(y, y.t()) is y
    ops.masked_fill_gt_(y[:, ::2], 0.5, -1)
    ops.axpy_(row, x[1], 3)
    return y * row


def test_views_and_overlapping_operands():
    y, x = torch.randn(2, 4, 4)
    assert torch.equal(functionalize(through_views)(y, x), through_views(y, x))


def backward(fn):
    return lambda y, x: torch.autograd.grad(fn(y := y.clone().requires_grad_(), x).sum(), y)


TRANSFORMS = {
    "vmap": lambda fn: lambda y, x: vmap(fn)(torch.stack([y, x]), torch.stack([x, y])),
    "grad": lambda fn: grad(lambda y, x: fn(y, x).sum()),
    "jvp": lambda fn: lambda y, x: jvp(fn, (y, x), (x, y)),
    "backward": backward,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_composes_with_other_transforms(name):
    def fn(y, x):
        return ops.masked_fill_gt_(ops.masked_fill_(y * x, x > 0, 2), 0.5, -1) * y

    transform, (y, x) = TRANSFORMS[name], torch.randn(2, 4, 4)
    expected = transform(fn)(y, x)
    torch.testing.assert_close(transform(functionalize(fn))(y, x), expected)
    if name != "backward":
        torch.testing.assert_close(functionalize(transform(fn))(y, x), expected)


def test_tensors_from_outside_are_written_as_aten_writes_them():
    counter = torch.zeros(2)
    functionalize(lambda: ops.axpy_(counter, counter + 1))()
    assert counter.tolist() == [1, 1]


def test_runs_the_npu_kernel(npu):
    y = torch.ones(4, 4, device=npu)
    with pypto_ops.record() as calls:
        functionalize(lambda y: ops.axpy_(y, y))(y)
    assert [(call.op, call.fallback) for call in calls] == [("axpy_", None)]
    assert y.cpu().unique().tolist() == [2]
