"""Under vmap every op gives what a loop gives, without being looped over."""

import contextlib
import random

import pytest
import torch

import pypto_ops
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import OPS, has_real_values
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.gradients import pure
from pypto_ops.testing.maker import copy_to, samples

ops = torch.ops.pypto
# The paged ops have no batch axis to join. Their own tests map them.
BATCHED = [op for op in library_ops() if any(x.has_batch for x in op.axes.arguments.values())]
every_op = pytest.mark.parametrize("op", BATCHED, ids=lambda op: op.name)
SIZE = 3


@contextlib.contextmanager
def no_looping():
    torch._C._functorch._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(True)


def stacked(op, args, mapped, size=SIZE):
    """Gives the mapped arguments different samples, along an axis that differs between them."""
    make, args, in_dims = Maker(torch.float64), list(args), [None] * len(args)
    for i in mapped:
        arg, in_dims[i] = args[i], (i + 1) % (args[i].dim() + 1)
        noise = make(size, *arg.shape, dtype=arg.dtype)
        if i in op.read_on_host:  # Offsets must still rise to the number of tokens.
            noise = arg.where(
                arg == arg.max(), arg // torch.arange(1, size + 1).view(-1, *[1] * arg.dim())
            )
        elif arg.numel() and (arg.dtype == torch.int64 or op.argument_names[i] == "indices"):
            noise = arg.take(noise.long() % arg.numel())  # Indices must stay valid.
        stack = arg * (1 + noise / 8) if has_real_values(arg) else noise
        args[i] = stack.movedim(0, in_dims[i]).contiguous()
    return tuple(args), tuple(in_dims)


def looped(function, args, in_dims):
    pairs = list(zip(args, in_dims, strict=True))
    size = next(arg.shape[dim] for arg, dim in pairs if dim is not None)
    runs = [function(*(a if d is None else a.select(d, n) for a, d in pairs)) for n in range(size)]
    return tuple(map(torch.stack, zip(*runs, strict=True)))


def tensor_positions(args):
    return [i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)]


def batch_positions(op, args):
    return [i for i in tensor_positions(args) if op.axes.arguments[i].has_batch]


@every_op
def test_matches_a_loop_whichever_arguments_are_mapped(op):
    def call(*args):
        return pure(op, op, *args)

    for sample in samples(op, torch.float64):
        positions = tensor_positions(sample)
        for mapped in [*([i] for i in positions), batch_positions(op, sample), positions]:
            args, in_dims = stacked(op, sample, {*mapped, *op.mutated})
            with no_looping():
                actual = torch.vmap(call, in_dims)(*args)
            torch.testing.assert_close(actual, looped(call, args, in_dims))


@every_op
def test_runs_one_kernel_for_the_whole_batch(op, npu):
    sample = samples(op, torch.float32)[0]
    args, in_dims = stacked(op, sample, batch_positions(op, sample), size=2)
    with pypto_ops.record() as calls:
        actual = torch.vmap(lambda *a: pure(op, op, *a), in_dims)(*copy_to(args, npu))
    inner = "linear_cross_entropy" if op.name == "linear_log_probs" else op.name
    assert [call.op.lstrip("_") for call in calls] == [inner]
    expected = looped(lambda *a: pure(op, op, *a), args, in_dims)
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-4, atol=1e-4)


@every_op
def test_nests_and_takes_an_empty_batch(op):
    def call(*args):
        return pure(op, op, *args)

    sample = samples(op, torch.float64)[0]
    inner_args, inner = stacked(op, sample, batch_positions(op, sample))
    for mapped in (batch_positions(op, sample), tensor_positions(sample)):
        args, outer = stacked(op, inner_args, mapped, size=2)
        with no_looping():
            actual = torch.vmap(torch.vmap(call, inner), outer)(*args)
        torch.testing.assert_close(actual, looped(lambda *a: looped(call, a, inner), args, outer))
    args, in_dims = stacked(op, sample, batch_positions(op, sample), size=0)
    shapes = [result.shape for result in torch.vmap(call, in_dims)(*args)]
    assert shapes == [(0, *result.shape) for result in call(*sample)]


@pytest.mark.parametrize(
    "op", [op for op in BATCHED if op.name != "top_keys"], ids=lambda op: op.name
)
def test_gradients_outside_and_inside(op):
    def loss(*args):
        return sum(result.sin().sum() for result in pure(op, op, *args))

    sample = samples(op, torch.float64, random.Random(1))[0]
    floats = tuple(i for i in tensor_positions(sample) if sample[i].is_floating_point())
    args, in_dims = stacked(op, sample, batch_positions(op, sample))
    expected = looped(torch.func.grad(loss, floats), args, in_dims)
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss, floats), in_dims)(*args), expected)
    leaves = [args[i].requires_grad_() for i in floats]
    actual = torch.autograd.grad(torch.vmap(loss, in_dims)(*args).sum(), leaves)
    for i, grad, each in zip(floats, actual, expected, strict=True):
        total = each.sum(0) if in_dims[i] is None else each.movedim(0, in_dims[i])
        torch.testing.assert_close(grad, total)


@pytest.mark.parametrize("op", [op for op in BATCHED if op.mutated], ids=lambda op: op.name)
def test_writes_reach_the_callers_tensor(op):
    sample = samples(op, torch.float64)[0]
    target = op.mutated[-1]
    for mapped in (batch_positions(op, sample), tensor_positions(sample)):
        args, in_dims = stacked(op, sample, mapped)
        expected = looped(lambda *a: pure(op, op, *a), args, in_dims)[-1]
        version = args[target]._version
        torch.vmap(op, in_dims)(*args)
        torch.testing.assert_close(args[target].movedim(in_dims[target], 0), expected)
        assert args[target]._version > version


def test_every_op_of_the_library_declares_its_axes():
    assert not [op.name for op in OPS.values() if op.overload.namespace == "pypto" and not op.axes]


def test_each_sample_keeps_its_own_gradient_of_a_weight():
    weight, grads = torch.randn(8, requires_grad=True), torch.randn(SIZE, 2, 8)
    out = ops.rms_norm(torch.randn(2, 8), weight)

    def pull(grad):
        return torch.autograd.grad(out, weight, grad, retain_graph=True)

    torch.testing.assert_close(torch.vmap(pull)(grads), looped(pull, (grads,), (0,)))


def test_an_op_without_free_axes_batches_its_reference():
    op = pypto_ops.define_op(
        "unlisted::running_sum_(Tensor(a!) x, Tensor start) -> Tensor(a!)",
        reference=lambda x, start: x.copy_(x.cumsum(0) + start),
        axes="*, * ->",
    )
    x = torch.ones(2, 3)
    with no_looping():
        torch.vmap(op)(x, torch.tensor([0.0, 10.0]))
    assert x.tolist() == [[1, 2, 3], [11, 12, 13]]


def test_the_written_tensor_must_be_mapped():
    y = torch.zeros(3)
    with pytest.raises(RuntimeError, match="y must be mapped"):
        torch.vmap(ops.axpy_, (None, 0))(y, torch.ones(3, 3))
    assert not y.any()


def test_shapes_are_checked_for_one_sample():
    with pytest.raises(RuntimeError, match="x must"):
        torch.vmap(ops.sinkhorn)(torch.ones(4, 4))
    with pytest.raises(RuntimeError, match="mask of shape"):
        torch.vmap(ops.masked_fill_, (0, None, None))(torch.ones(2, 3), torch.ones(2, 3) > 0, 0)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_mapped_fill_value_overflows_as_in_aten():
    """torch 2.13 refuses it, and 2.14 does not."""
    args = torch.ones(2, 3, dtype=torch.float16), torch.ones(3) > 0, torch.tensor([1.0, -1e9])
    ours, aten = (torch.vmap(f, (0, None, 0)) for f in (ops.masked_fill, torch.masked_fill))
    try:
        expected = aten(*args)
    except RuntimeError:
        with pytest.raises(RuntimeError, match="overflow"):
            ours(*args)
    else:
        assert torch.equal(ours(*args), expected)


def test_compiles():
    def function(y, x):
        return ops.sinkhorn(ops.axpy_(y.clone(), x, 2), 3)

    args = torch.randn(3, 2, 4, 4), torch.randn(3, 4)
    compiled = torch.compile(torch.vmap(function), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*args), torch.stack(list(map(function, *args))))
