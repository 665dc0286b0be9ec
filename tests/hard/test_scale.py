"""More than 2^31 elements, many threads, forks and long runs."""

import gc
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from pypto_ops.core.op import map_tensors
from pypto_ops.testing.compare import same_bits
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.gradients import pure, with_grad
from pypto_ops.testing.maker import copy_to, samples
from pypto_ops.testing.values import assert_matches_reference, effects

ops = torch.ops.pypto
every_op = pytest.mark.parametrize("op", library_ops(), ids=lambda op: op.name)
HUGE = 2**31 + 16


def first_sample(op, dtype=torch.float32):
    return samples(op, dtype)[0]


@pytest.mark.slow
def test_huge_pointwise():
    x, mask = torch.zeros(HUGE, dtype=torch.uint8), torch.zeros(HUGE, dtype=torch.bool)
    mask[-1] = True
    ops.masked_fill_(x, mask, 7)
    ops.axpy_(x, mask.view(torch.uint8), 2)
    assert x[-2:].tolist() == [0, 9]
    ops.masked_fill_gt_(x, 8, 3)
    assert x[-1] == 3
    assert x[:-1].max() == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "call"),
    [
        ((4, 4), lambda x: ops.sinkhorn(x, 1)),
        ((4096,), lambda x: ops.rms_norm(x)),
        ((4096,), lambda x: ops.swiglu(x, x)),
    ],
    ids=["sinkhorn", "rms_norm", "swiglu"],
)
def test_huge_rows(shape, call):
    ends = torch.randn(2, *shape, dtype=torch.bfloat16)
    x = ends.new_zeros(HUGE // ends[0].numel() + 1, *shape)
    x[[0, -1]] = ends
    assert torch.equal(call(x)[[0, -1]], call(ends))


def far_apart(tensor):
    """The same values, with the last slice more than 2^31 elements after the first."""
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1]
    if not axes:
        return tensor.clone()
    strides = list(tensor.contiguous().stride())
    strides[axes[0]] = HUGE // (tensor.shape[axes[0]] - 1) + 1
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)


@every_op
def test_offsets_beyond_32_bits(op):
    args = first_sample(op, torch.bfloat16)
    assert_matches_reference(op, args, effects(op, op, map_tensors(far_apart, args)))


def results_of_every_op(device="cpu", some=slice(None)):
    chosen = library_ops()[some]
    return [t.cpu() for op in chosen for t in pure(op, op, *copy_to(first_sample(op), device))]


def test_eight_threads_at_once(device):
    some = slice(None) if device == "cpu" else slice(None, None, 5)
    expected = results_of_every_op(device, some)
    with ThreadPoolExecutor(8) as pool:
        for actual in pool.map(lambda _: results_of_every_op(device, some), range(8)):
            assert all(map(same_bits, actual, expected))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_data_loader_worker():
    x = torch.randn(4096, 4, 4)

    def work(_):
        return [ops.sinkhorn(x), *results_of_every_op()]

    expected = work(None)  # Starts the parent's thread pool.
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=work, multiprocessing_context="fork", timeout=300
    )
    torch.testing.assert_close(next(iter(loader)), expected)


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.slow_unless(op=library_ops()[::4])
@every_op
def test_memory_stays_flat(op):
    args = first_sample(op)
    leaves = with_grad(copy_to(args, "cpu"))

    def run(calls):
        for _ in range(calls):
            pure(op, op, *args)
        for _ in range(0 if op.name == "top_keys" else calls // 20):  # Indices have no gradient.
            pure(op, op, *leaves)[0].sum().backward()

    run(200)
    before = resident_bytes()
    run(10_000)
    assert resident_bytes() - before < 2**20
