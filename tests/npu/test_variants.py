"""Each kernel variant passes PyPTO's full compile, and new sizes or scalars make no new one."""

import re
from pathlib import Path

import pytest
import torch

from pypto_ops.core.op import map_tensors, tensors_in
from pypto_ops.npu.launch import capture
from pypto_ops.sim._program import program_for
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.gradients import pure, with_grad
from pypto_ops.testing.maker import LAYOUTS, copy_to, samples_for

ops = torch.ops.pypto


def launch_samples(op, dtype, device, only_the_first):
    first, *others = samples_for(op, dtype, device)
    layouts = [map_tensors(layout, first) for layout in LAYOUTS]
    for args in [first] if only_the_first else [first, *layouts, *others]:
        op(*copy_to(args, device))  # An op can take another path when no gradient is wanted.
        moved = with_grad(copy_to(args, device))
        outputs = [t for t in pure(op, op, *moved) if t.requires_grad]
        if outputs:
            leaves = [t for t in tensors_in(moved) if t.requires_grad]
            grads = list(map(torch.zeros_like, outputs))
            torch.autograd.grad(outputs, leaves, grads, allow_unused=True)


@pytest.fixture(scope="module")
def variants(npu, npu_dtypes):
    """One call of each variant that the ops' samples launch, forward or backward. None is run.

    Without `--all`, bf16 gets only an op's first sample, as it does in test_contract.py.
    """
    with capture() as calls:
        for op in library_ops():
            for dtype in npu_dtypes:
                if dtype in op.dtypes:
                    launch_samples(op, dtype, npu, only_the_first=False)
            launch_samples(op, torch.bfloat16, npu, only_the_first=True)
    return list({call.variant: call for call in calls}.values())


def source_of(call):
    return Path(call.kernel._original_func.__code__.co_filename).stem


KERNEL_FILES = {
    path.stem: entries
    for path in sorted((Path(__file__).parents[2] / "kernels").rglob("*.py"))
    if (entries := re.findall(r"@pypto\.frontend\.jit.*?def (\w+)", path.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("file", KERNEL_FILES)
def test_every_variant_fits_a_card(file, variants, fits_a_card):
    calls = [call for call in variants if source_of(call) == file]
    unlaunched = set(KERNEL_FILES[file]) - {call.kernel.__name__ for call in calls}
    assert not unlaunched, "no op has a sample that launches these kernels"
    for call in calls:
        try:
            fits_a_card(call)
        except RuntimeError as error:
            pytest.fail(f"{call.variant[1:]}: {error}", pytrace=False)


def test_a_card_would_not_take_one_variant_for_another(variants):
    """On hardware PyPTO shares a compile between kernels by their code and their locals' text."""
    kernels = {}
    for call in variants:
        key = call.kernel._get_compilation_cache_key(call.constants), call.variant[1:]
        first = kernels.setdefault(key, call)
        assert first is call or program_for(first).source == program_for(call).source


@pytest.mark.parametrize(
    "call",
    [
        lambda x, value: ops.masked_fill_(x, x > 0, value),
        lambda x, value: ops.masked_fill(x, x[0] > 0, x.new_tensor(value)),
        lambda x, value: ops.masked_fill_gt_(x, value, -value),
        lambda x, value: ops.axpy_(x, x.clone(), value),
        lambda x, value: ops.axpy(x, x[0], value, x[:, :1] > 0),
        lambda x, value: ops.sinkhorn(x.view(-1, 4, 4)),
        lambda x, value: ops._sinkhorn_backward(x.view(-1, 4, 4), x.view(-1, 4, 4), 20, 1e-6),
    ],
)
def test_new_sizes_and_scalars_need_no_new_compile(call, npu):
    with capture() as calls:
        for shape, value in [((2, 64), 1.0), ((7, 64), 1.0), ((900, 4000), 1.0), ((2, 64), 0.25)]:
            call(torch.zeros(shape, device=npu), value)
    assert len(calls) == 4
    assert len({call.variant for call in calls}) == 1


def test_a_new_dtype_or_matrix_size_is_a_new_variant(npu):
    with capture() as calls:
        for size, dtype in [(4, torch.float32), (4, torch.float16), (2, torch.float32)]:
            ops.sinkhorn(torch.zeros(3, size, size, dtype=dtype, device=npu))
    assert len({call.variant for call in calls}) == 3
