"""Every op against its reference, over drawn sizes, layouts, dtypes and special values."""

import math
import random
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from pypto_ops.core.native import native
from pypto_ops.core.op import has_real_values, map_tensors, tensors_in
from pypto_ops.testing.compare import assert_computes
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.gradients import check_backward
from pypto_ops.testing.maker import LAYOUTS, copy_to, samples
from pypto_ops.testing.values import KERNEL_DTYPES, check_call, effects

every_op = pytest.mark.parametrize("op", library_ops(), ids=lambda op: op.name)
seeds = st.integers(0, 2**32)


def quick(examples):
    return settings(
        max_examples=examples, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )


def draw_call(data, op, dtypes):
    dtype = data.draw(st.sampled_from(dtypes), label="dtype")
    every = samples(op, dtype, random.Random(data.draw(seeds, label="sizes")))
    args = every[data.draw(st.integers(0, len(every) - 1), label="sample")]
    layouts = st.sampled_from([torch.clone, *LAYOUTS])
    return map_tensors(lambda tensor: data.draw(layouts, label="layout")(tensor), args)


def spoil(data, args):
    """Puts a NaN or an infinity into one floating argument."""
    floats = [a for a in tensors_in(args) if has_real_values(a) and a.numel()]
    if floats:
        tensor = floats[data.draw(st.integers(0, len(floats) - 1), label="argument")]
        index = tuple(data.draw(st.integers(0, size - 1), label="index") for size in tensor.shape)
        tensor[index] = data.draw(st.sampled_from([math.nan, math.inf, -math.inf]), label="value")
    return args


def check_spoiled(op, args, device):
    """Scales and zero points are factored out of a sum, which can turn a NaN into an infinity."""
    has_scales = op.name == "decoder_layers" and "_scale" in args[2]
    has_scales |= op.name == "lora_linear" and op.with_defaults(args)[7] is not None
    if op.name != "quantized_linear" and not has_scales:
        return check_call(op, args, device)

    def results(function, *arguments):
        return [t.masked_fill(t.isinf(), math.nan) for t in effects(op, function, arguments)]

    assert_computes(results(op, *copy_to(args, device)), partial(results, op.reference), args)


@pytest.mark.slow_unless(isa=native.isa())
@every_op
@seed(1)
@quick(20)
@given(data=st.data())
def test_results(op, isa, data):
    check_call(op, draw_call(data, op, op.dtypes), "cpu")


@pytest.mark.slow_unless(isa=native.isa())
@every_op
@seed(2)
@quick(8)
@given(data=st.data())
def test_gradients(op, isa, data):
    check_backward(op, draw_call(data, op, KERNEL_DTYPES), "cpu")


@pytest.mark.slow_unless(isa=native.isa())
@every_op
@seed(3)
@quick(20)
@given(data=st.data())
def test_nan_and_infinity(op, isa, data):
    check_spoiled(op, spoil(data, draw_call(data, op, KERNEL_DTYPES)), "cpu")


@pytest.mark.slow
@every_op
@seed(4)
@quick(4)
@given(data=st.data())
def test_results_on_the_npu(op, npu, npu_dtypes, data):
    check_call(op, draw_call(data, op, npu_dtypes), npu)


# The chunked delta rule spreads a NaN to the start of its chunk, which its own tests pin down.
@pytest.mark.parametrize(
    "op", [op for op in library_ops() if op.name != "gated_delta_rule"], ids=lambda op: op.name
)
@seed(5)
@quick(3)
@given(data=st.data())
def test_nan_and_infinity_on_the_npu(op, npu, npu_dtypes, data):
    check_spoiled(op, spoil(data, draw_call(data, op, npu_dtypes)), npu)
