"""What the delta rule's kernels ask of a card, and the ways in which they share out heads."""

import re

import pytest
import torch

import pypto_ops
from pypto_ops.core.op import OPS
from pypto_ops.kernels.linear_attention import _delta_plan
from pypto_ops.npu.launch import capture
from pypto_ops.ops.linear_attention.gated_delta_rule import LARGEST_HEAD
from pypto_ops.sim._program import program_for
from pypto_ops.testing.gradients import check_backward
from pypto_ops.testing.maker import copy_to
from pypto_ops.testing.values import check_call

OP = OPS[torch.ops.pypto.gated_delta_rule.default]
BACKWARD = OPS[torch.ops.pypto._gated_delta_rule_backward.default]


def inputs(batch, tokens, heads, sizes, offsets=None):
    q, k = torch.randn(2, batch, tokens, heads[0], sizes[0], dtype=torch.bfloat16)
    v = torch.randn(batch, tokens, heads[1], sizes[1], dtype=torch.bfloat16)
    g, beta = -0.05 * torch.rand(v.shape[:3]), torch.rand(v.shape[:3])
    return q, k, v, g, beta, None, True, offsets and torch.tensor(offsets)


def launches(every_call, npu):
    """One launch of each variant that the calls need, forward and backward."""
    with pypto_ops.record() as records, capture() as calls:
        for args in every_call:
            args = copy_to(args, npu)
            BACKWARD(*OP(*args), *args)
    assert [record.fallback for record in records] == [None] * len(calls)
    assert len(calls) == 2 * len(every_call)
    return list({call.variant: call for call in calls}.values())


def test_a_model_needs_one_compile_each_for_decoding_backward_and_prefill(npu, fits_a_card):
    shapes = [(1, 1, None), (3, 1, None), (1, 2, None), (2, 128, None), (1, 300, [0, 7, 300])]
    calls = [inputs(batch, n, (16, 32), (128, 128), offsets) for batch, n, offsets in shapes]
    decoding, backward, prefill = launches(calls, npu)
    fits_a_card(decoding, backward, prefill)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [pytest.param((256, 1024), marks=pytest.mark.slow), (512, 512)])
def test_the_largest_heads_of_backward_fit_a_card(sizes, npu, fits_a_card):
    fits_a_card(*launches([inputs(1, 2, (1, 1), sizes)], npu))


@pytest.mark.slow
def test_larger_heads_run_only_the_forward_kernel(npu, fits_a_card):
    with pypto_ops.record() as records, capture() as calls:
        args = copy_to(inputs(1, 2, (1, 1), (LARGEST_HEAD, LARGEST_HEAD)), npu)
        BACKWARD(*OP(*args), *args)
    assert records[0].fallback is None
    assert "keys of size up to 512" in records[1].fallback
    fits_a_card(*calls)


def test_bf16_inputs_are_multiplied_in_bf16(npu):
    """The two products with the keys, and the two that give the result."""
    prefill, _ = launches([inputs(1, 2, (2, 4), (16, 16))], npu)
    tasks = program_for(prefill).source.split('extern "C"')
    narrow = [task for task in tasks if "L0ATileTensorBF16" in task]
    assert sum(len(re.findall(r"^TMatmul", task, re.MULTILINE)) for task in narrow) >= 4


@pytest.mark.slow
def test_a_group_may_be_larger_than_a_step(npu, monkeypatch):
    monkeypatch.setattr(_delta_plan, "MOST_HEADS", 1)
    args = inputs(2, 9, (2, 4), (16, 16), [0, 4, 9])
    check_call(OP, args, npu)
    check_backward(OP, args, npu)


@pytest.mark.slow
def test_keys_too_long_for_a_product_to_read_in_place(npu):
    with pypto_ops.record() as calls:
        check_call(OP, inputs(1, 2, (257, 257), (256, 1)), npu)
    assert calls[0].fallback is None
