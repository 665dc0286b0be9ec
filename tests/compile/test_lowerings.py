"""Our ops under plain `torch.compile`, with the real Inductor."""

from unittest import mock

import pytest
import torch
from torch._inductor.scheduler import Scheduler
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_leaves

from pypto_ops.testing.maker import copy_to

from .tracing import kernel_calls

ops = torch.ops.pypto


def compile_and_compare(fn, *args, exact=True, dynamic=False):
    """Checks results, strides and the arguments afterwards. Returns the generated code."""
    ours, theirs = copy_to(args, "cpu"), copy_to(args, "cpu")
    actual, (code,) = run_and_get_code(torch.compile(fn, fullgraph=True, dynamic=dynamic), *ours)
    torch.testing.assert_close(
        tree_leaves((actual, ours)),
        tree_leaves((fn(*theirs), theirs)),
        check_stride=True,
        equal_nan=True,
        **({"rtol": 0, "atol": 0} if exact else {}),
    )
    return code


def loops(code):
    return code.count("for(int64_t x0=")


def allocations(code):
    return code.count("= empty_strided_cpu(")


def inputs(dtype=torch.float32):
    y, x = torch.randint(-8, 8, (2, 32, 32)).to(dtype)
    return y.clone(), x.clone(), torch.randn(32, 32) > 0


@pytest.mark.parametrize(
    "fn",
    [
        lambda y, x, mask: ops.axpy(y.sin(), x, 0.5).cos(),
        lambda y, x, mask: ops.axpy_(y.sin(), x, 0.5, mask).cos(),
        lambda y, x, mask: ops.masked_fill(y.sin(), mask, 2).cos(),
        lambda y, x, mask: ops.masked_fill_(y.sin(), mask, x[0, 0]).cos(),
    ],
    ids=["axpy", "axpy_", "masked_fill", "masked_fill_"],
)
def test_fuses_with_its_neighbours(fn):
    code = compile_and_compare(fn, *inputs(), exact=False)
    assert (kernel_calls(code), loops(code), allocations(code)) == ([], 1, 1)


def test_alone_it_stays_a_call():
    code = compile_and_compare(
        lambda y, x, mask: (ops.axpy(y, x, 2), ops.masked_fill(y, mask, 1)), *inputs()
    )
    assert (sorted(kernel_calls(code)), loops(code)) == (["axpy", "masked_fill"], 0)


@pytest.mark.parametrize(("batch", "calls"), [(4, ["masked_fill"]), (600, [])])
def test_mask_in_memory_goes_to_the_kernel_while_the_data_fits_the_cache(batch, calls):
    def fn(y, mask):
        result = ops.masked_fill(y * 2, mask, 1) + 1
        mask.zero_()
        return result

    code = compile_and_compare(fn, torch.randn(batch, 64, 64), torch.randn(64, 64) > 0)
    assert kernel_calls(code) == calls


def test_in_place_calls_copy_nothing():
    def fn(y, x, mask):
        ops.axpy_(ops.axpy_(y, x), x)
        ops.masked_fill_(y.t(), mask, -1)
        ops.masked_fill_gt_(y[:, ::2], 3, 0)
        ops.axpy_(y[1:], y[:-1])

    code = compile_and_compare(fn, *inputs())
    assert (len(kernel_calls(code)), loops(code), allocations(code)) == (5, 0, 0)


def test_in_place_loops_copy_nothing():
    def fn(y, x, mask):
        ops.axpy_(y[8:], x[8:] * 2)
        ops.masked_fill_(x, x > 0, -1)

    code = compile_and_compare(fn, *inputs())
    assert (kernel_calls(code), allocations(code)) == ([], 0)


def test_chained_calls_both_apply_and_return_their_argument():
    y = torch.ones(4)
    result = torch.compile(lambda y, x: ops.axpy_(ops.axpy_(y, x), x), fullgraph=True)(y, y.clone())
    assert y.tolist() == [3] * 4
    assert result.data_ptr() == y.data_ptr()


@pytest.mark.parametrize("operand", [lambda y: y.clone().t(), lambda y: y.t().abs()])
def test_operand_made_from_the_target(operand):
    y = torch.arange(4.0).view(2, 2)
    torch.compile(lambda y: ops.axpy_(y, operand(y)), fullgraph=True)(y)
    assert y.tolist() == [[0, 3], [3, 6]]


def test_second_write_waits_for_reads_of_other_elements():
    def fn(y, x, z, mask):
        ops.axpy_(y, x)
        ops.axpy_(y[1:], y[:-1] * 2)
        ops.masked_fill_(z, mask, 1)
        z[1:] = z[:-1] * 2

    y, x, mask = inputs()
    compile_and_compare(fn, y, x, x + y, mask)


def test_other_graphs_get_inductors_own_scheduler():
    def scheduler_of(fn):
        with mock.patch.object(Scheduler, "codegen", autospec=True, side_effect=EOFError) as stop:
            with pytest.raises(Exception, match="EOFError"):
                torch.compile(fn, options={"fx_graph_cache": False})(*inputs())
            return type(stop.call_args.args[0])

    for writes in (
        lambda y, x, _: ops.axpy_(y, x),
        lambda y, x, _: ops.causal_conv1d_update(x[None], y[None], x[:, :2]),
    ):
        assert (scheduler_of(writes) is Scheduler) == (torch.__version__ >= "2.15")
    assert scheduler_of(lambda y, x, _: y.add_(ops.axpy(y, x))) is Scheduler
    assert Scheduler.fusable_weak_dep.__module__ == Scheduler.__module__


def test_writes_do_not_leak_through_a_concatenation():
    """Inductor builds the pieces of a `cat` inside its result."""

    def fn(y, x, mask):
        piece, other = y + 1, x * 2
        kept, joined = torch.cat([piece, x]), torch.cat([other, x])
        ops.axpy_(piece, kept[8:40] @ x)
        ops.masked_fill_gt_(joined, 0, -1)
        return kept @ x, piece @ x, joined @ x, joined[:32] @ other

    compile_and_compare(fn, *inputs())


def test_mask_that_is_overwritten_afterwards():
    def fn(y, x, mask):
        result = ops.masked_fill(y * 2, mask, 1) + 1
        mask.zero_()
        return result

    compile_and_compare(fn, *inputs())


def test_fused_values_are_exact():
    def fn(whole, half, brain, mask):
        return (
            [ops.masked_fill(-whole, mask, value) for value in (2**63 - 1, 2**53 + 1, -(2**63))],
            [ops.masked_fill(-half, mask, value) for value in (-65504, -torch.inf, torch.nan)],
            ops.masked_fill(-brain, mask, 0.1).float(),
            -ops.masked_fill_gt_(-brain, 0.999, 7),
            ops.axpy(-whole, whole, 2**53 + 1, mask),
            ops.masked_fill(half / 0, mask, 1),
        )

    y, _, mask = inputs()
    code = compile_and_compare(fn, y.long(), y.half(), y.bfloat16(), mask)
    assert kernel_calls(code) == []


def test_shapes_and_scalars_that_need_care():
    def fn(y, x, mask):
        return (
            ops.masked_fill(-y[:, :1].expand(32, 32), mask, 7),
            ops.masked_fill(-y, mask[None], 7),
            ops.masked_fill(-y.t(), mask[0], 7),
            ops.masked_fill(-y[0, 0], mask[0, 0], x[0, 0]),
            ops.masked_fill(-y[:0], mask[0], 7),
            ops.axpy(-y.t(), x, 2).t().view(-1),
            ops.masked_fill(y.int(), mask, 2.9),
            ops.masked_fill_gt_(y.int(), -0.5, 9),
            ops.axpy(y.to(torch.uint8), x.to(torch.uint8), 200),
        )

    compile_and_compare(fn, *inputs())


@pytest.mark.slow
def test_dynamic_sizes_and_scalars():
    def fn(y, x, mask, alpha):
        return ops.masked_fill_(ops.axpy(-y, x, alpha), mask, y.shape[0]) + ops.axpy(-y, x, 2, mask)

    compiled = torch.compile(fn, fullgraph=True, dynamic=True)
    for rows, alpha in ((30, 0.5), (7, 0.5), (7, 0.25)):
        args = [tensor[:rows].clone() for tensor in inputs()]
        assert torch.equal(compiled(*args, alpha), fn(*args, alpha))


@pytest.mark.parametrize("value", [-1e9, torch.tensor(-1e9)], ids=["number", "tensor"])
def test_overflow_raises(value):
    y, _, mask = inputs(torch.float16)
    with pytest.raises(RuntimeError, match="overflow"):
        torch.compile(lambda y, mask: ops.masked_fill(y, mask, value) * 2)(y, mask)


def test_backward_sees_a_later_write():
    weight, x = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (weight * x).sum()
    torch.compile(lambda y, x: ops.axpy_(y, x), fullgraph=True)(x, torch.ones(4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
