"""On DTensors every op gives what it gives on whole tensors."""

import contextlib
import itertools

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import implicit_replication

import pypto_ops
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import map_tensors
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.gradients import pure, with_grad
from pypto_ops.testing.maker import samples
from pypto_ops.testing.values import about

ops = torch.ops.pypto
OPS = {op.name: op for op in library_ops()}
# They have no batch axis, and no gradients on DTensors.
PAGED = {name: OPS.pop(name) for name in list(OPS) if "paged" in name}
LAYERS = OPS.pop("decoder_layers")  # Every rank needs all of its operands.


def spread(tensor, mesh, *placements):
    return distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)


def assert_whole(actual, expected):
    torch.testing.assert_close(actual.full_tensor(), expected)


@contextlib.contextmanager
def no_communication():
    with CommDebugMode() as mode:
        yield
    assert mode.get_total_counts() == 0


def layouts(sample):
    """Each axis of each argument sharded alone, then the same axis of all arguments."""
    ranks = {i: arg.dim() for i, arg in enumerate(sample) if isinstance(arg, torch.Tensor)}
    yield from ({i: axis} for i, rank in ranks.items() for axis in range(rank))
    for axis in range(max(ranks.values())):
        yield {i: axis for i, rank in ranks.items() if axis < rank}


def shard(sample, mesh, layout):
    return tuple(
        spread(arg, mesh, Shard(layout[i]) if i in layout else Replicate())
        if isinstance(arg, torch.Tensor)
        else arg
        for i, arg in enumerate(sample)
    )


def results_and_gradients(op, args, place):
    leaves = [arg for arg in with_grad(args) if getattr(arg, "requires_grad", False)]
    results = pure(op, op, *args)
    make = Maker(torch.float64)
    live = [result for result in results if result.requires_grad]
    seeds = [place(make(*result.shape, dtype=result.dtype)) for result in live]
    grads = torch.autograd.grad(live, leaves, seeds, allow_unused=True)
    return *results, *(grad for grad in grads if grad is not None)


def aten_refuses_backward(name, sample, layout):
    """These gradients are made of ATen's views, which do not redistribute."""
    if name in ("linear", "lora_linear"):
        return 0 in layout and sample[0].shape[layout[0]] == 1
    return name == "rope" and layout.get(0) == sample[0].dim() - 1


def assert_infers_under_any_sharding(mesh, op):
    """A block's gradients are those of its reference, whose views do not redistribute."""
    sample = samples(op, torch.float64)[0]
    expected = pure(op, op, *sample)
    for layout in layouts(sample):
        with about(op, (*sample, layout)):
            # What is written must be whole, or all of it sharded by the batch.
            if {layout.get(i) for i in op.mutated} not in (set(), {None}, {0}):
                with pytest.raises(RuntimeError, match="cannot be written in place"):
                    op(*shard(sample, mesh, layout))
                continue
            for pair in zip(pure(op, op, *shard(sample, mesh, layout)), expected, strict=True):
                assert_whole(*pair)


@pytest.mark.slow_when(name=["attention", "causal_conv1d_update"])
@pytest.mark.parametrize("name", OPS)
def test_results_and_gradients_under_any_sharding(mesh, name):
    op = OPS[name]
    if name.endswith("_block") or name in ("gated_residual", "latent_attention", "top_keys"):
        return assert_infers_under_any_sharding(mesh, op)
    for sample in samples(op, torch.float64)[:2]:
        expected = results_and_gradients(op, map_tensors(torch.clone, sample), lambda t: t)
        for layout in layouts(sample):
            args = shard(sample, mesh, layout)
            with about(op, (*sample, layout)):
                if aten_refuses_backward(name, sample, layout):
                    assert_whole(op(*args), expected[0])
                    continue
                actual = results_and_gradients(op, args, lambda t: spread(t, mesh, Replicate()))
                for pair in zip(actual, expected, strict=True):
                    assert_whole(*pair)


@pytest.mark.parametrize("name", OPS)
def test_a_sharded_batch_stays_where_it_is(mesh, name):
    op = OPS[name]
    sample = samples(op, torch.float32)[0]
    arguments = op.axes.arguments
    batched = [i for i, axes in arguments.items() if axes.has_batch and sample[i] is not None]
    first = sample[batched[0]]
    # Twice the batch, so that it splits whatever its size was.
    layout = {i: 0 for i in batched if len(sample[i]) == len(first)}
    sample = tuple(torch.cat([a, a]) if i in layout else a for i, a in enumerate(sample))
    args = shard(sample, mesh, layout)
    with no_communication():
        results = pure(op, op, *args)
    for actual, expected in zip(results, pure(op, op, *sample), strict=True):
        assert actual.placements == (Shard(0),)
        assert_whole(actual, expected)


@pytest.mark.parametrize("name", PAGED)
def test_a_paged_cache_may_be_sharded_by_heads(mesh, name):
    op = PAGED[name]
    sample = samples(op, torch.float32)[0]
    heads = {i: x.dim() - 2 for i, x in enumerate(sample[:4]) if x.dim() > 2}
    args = shard(sample, mesh, {0: 1, 3: 0} if "latent" in name else heads)
    with no_communication():
        results = pure(op, op, *args)
    for pair in zip(results, pure(op, op, *sample), strict=True):
        assert_whole(*pair)


def test_layers_gather_their_weights_but_not_their_caches(mesh):
    sample = samples(LAYERS, torch.float64)[0]
    args = list(map_tensors(lambda t: spread(t, mesh, Replicate()), sample))
    args[1] = [spread(weight, mesh, Shard(0)) for weight in sample[1]]
    for pair in zip(pure(LAYERS, LAYERS, *args), pure(LAYERS, LAYERS, *sample), strict=True):
        assert_whole(*pair)
    args[3][2] = spread(sample[3][2], mesh, Shard(1))
    with pytest.raises(RuntimeError, match=r"caches\[2\] cannot be written in place"):
        LAYERS(*args)


def test_each_rank_runs_its_rows_of_every_tensor_in_a_list(mesh):
    def reference(totals, parts):
        torch._foreach_add_(totals, parts)

    op = pypto_ops.define_op(
        "sharded::accumulate(Tensor(a!)[] totals, Tensor[] parts) -> ()",
        reference=reference,
        axes="b _, b _ ->",
    )
    whole = [torch.randn(4, 3), torch.randn(6, 5)]
    totals, parts = map_tensors(lambda t: spread(t, mesh, Shard(0)), (whole, whole))
    with no_communication():
        op(totals, parts)
    for total, part in zip(totals, whole, strict=True):
        assert_whole(total, 2 * part)
    with pytest.raises(RuntimeError, match=r"parts\[1\] must be a DTensor"):
        op(totals, [parts[0], whole[1]])


def test_column_then_row_parallel_products_add_the_bias_once(mesh):
    x, up, down, bias = torch.randn(3, 8), torch.randn(7, 8), torch.randn(8, 7), torch.randn(8)

    def block(x, up, down, bias):
        hidden = ops.linear(x, up)
        return ops.linear(ops.swiglu(hidden, hidden), down, bias)

    args = shard((x, up, down, bias), mesh, {1: 0, 2: 1})
    with no_communication():
        result = block(*args)
    assert result.placements == (Partial(),)
    assert_whole(result, block(x, up, down, bias))
    assert_whole(ops.rms_norm(result), ops.rms_norm(block(x, up, down, bias)))


@pytest.mark.parametrize(("key_heads", "placement"), [(2, Shard(1)), (3, Replicate())])
def test_heads_split_only_into_whole_groups(mesh, key_heads, placement):
    args = torch.randn(1, 6, 3, 8), *torch.randn(2, 1, key_heads, 5, 8)
    result = ops.attention(*shard(args, mesh, {0: 1, 1: 1, 2: 1}))
    assert result.placements == (placement,)
    assert_whole(result, ops.attention(*args))


def test_a_rank_without_rows(mesh):
    args = torch.randn(1, 8), torch.randn(8)
    assert_whole(ops.rms_norm(*shard(args, mesh, {0: 0})), ops.rms_norm(*args))


def test_a_mesh_of_two_dimensions(mesh):
    args = torch.randn(3, 5, 6), torch.randn(4, 6), torch.randn(4)
    choices = [(Shard(0), Shard(1)), (Shard(2), Shard(2)), (Replicate(), Shard(2))]
    for shape in ((1, 2), (2, 1)):
        grid = DeviceMesh("cpu", mesh.mesh.view(shape))
        for placements, other in itertools.product(choices, (Replicate(), Shard(0))):
            x = spread(args[0], grid, *placements)
            rest = (spread(arg, grid, other, other) for arg in args[1:])
            assert_whole(ops.linear(x, *rest), ops.linear(*args))


def test_writes_reach_the_callers_shard(mesh):
    y, x = shard((torch.ones(3, 4), torch.arange(12.0).view(3, 4)), mesh, {0: 0, 1: 1})
    version = y._version
    assert ops.axpy_(y, x, 2) is y
    assert y._version > version
    assert y.placements == (Shard(0),)
    assert_whole(y, 1 + 2 * torch.arange(12.0).view(3, 4))


def test_a_write_that_would_be_lost_is_refused(mesh):
    y = DTensor.from_local(torch.ones(4), mesh, [Partial()])
    with pytest.raises(RuntimeError, match="self cannot be written in place"):
        ops.masked_fill_gt_(y, 0, 5)
    assert y.to_local().tolist() == [1] * 4


def test_bad_arguments_are_refused_on_every_rank(mesh):
    x = spread(torch.ones(4, 8), mesh, Shard(0))
    with pytest.raises(RuntimeError, match="weight must be a DTensor"):
        ops.rms_norm(x, torch.ones(8))
    with pytest.raises(RuntimeError, match=r"up of shape \[2, 8\]"):  # It would fit each shard.
        ops.swiglu(x, spread(torch.ones(2, 8), mesh, Replicate()))
    with implicit_replication():
        assert_whole(ops.axpy(x, torch.ones(8)), torch.full((4, 8), 2.0))


def test_a_users_op_is_split_along_its_free_axes_only(mesh):
    op = pypto_ops.define_op(
        "unlisted::total(Tensor x) -> Tensor", reference=lambda x: x.cumsum(0), axes="_ c -> _ c"
    )
    for axis, placement in (0, Replicate()), (1, Shard(1)):
        total = op(spread(torch.ones(4, 2), mesh, Shard(axis)))
        assert total.placements == (placement,)
        assert_whole(total, torch.ones(4, 2).cumsum(0))


def test_compiles(mesh):
    def function(x, weight):
        return ops.axpy_(ops.rms_norm(x, weight), x, 2)

    sample = with_grad((torch.randn(4, 8), torch.randn(8)))
    args = with_grad(shard(sample, mesh, {0: 0}))
    actual = torch.compile(function, backend="aot_eager", fullgraph=True)(*args)
    expected = function(*sample)
    assert_whole(actual, expected)
    for result in (actual, expected):
        result.square().sum().backward()
    for arg, whole in zip(args, sample, strict=True):
        assert_whole(arg.grad, whole.grad)


@pytest.mark.parametrize("batch", [2, 3])
def test_the_states_of_documents_stay_with_their_rows(mesh, batch):
    q, k, v = torch.randn(3, batch, 4, 1, 8)
    args = q, k, v, -torch.rand(batch, 4, 1), torch.rand(batch, 4, 1)
    rest = None, True, torch.tensor([0, 1, 4])
    actual = ops.gated_delta_rule(*(spread(x, mesh, Shard(0)) for x in args), *rest)
    for pair in zip(actual, ops.gated_delta_rule(*args, *rest), strict=True):
        assert_whole(*pair)
