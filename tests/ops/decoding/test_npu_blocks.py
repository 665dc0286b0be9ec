"""The block kernels on each of their routes, and what they ask of a card."""

import re
from dataclasses import replace

import pytest
import torch

import pypto_ops
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import OPS
from pypto_ops.npu.launch import capture
from pypto_ops.ops.decoding._blocks import make_fp8, make_int4, make_int8, make_plain
from pypto_ops.sim._program import program_for
from pypto_ops.testing.maker import copy_to
from pypto_ops.testing.values import check_call

ops = torch.ops.pypto
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def biased(form):
    return lambda make, features, size: replace(form(make, features, size), bias=make(features))


def layers(make, form, *shapes):
    return [part for shape in shapes for part in form(make, *shape)]


def qkv(make, form, x, heads, size, table, position=2, gated=False, int8=False):
    (batch, tokens, hidden), keys = x, heads[1] * size
    shapes = (heads[0] * size * (1 + gated), hidden), (keys, hidden), (keys, hidden)
    tables = (make(table[0], tokens, table[1]) for _ in range(2))
    caches = (make(batch, heads[1], tokens + 2, size) for _ in range(2))
    inputs = make(*x), make(hidden), *layers(make, form, *shapes), *tables, *caches
    return ops.qkv_block, *inputs, position, make(size), make(size), gated, 1e-6, "one_plus", int8


def output(make, form, rows, size, features, int8=False):
    layer = form(make, features, size)
    return ops.output_block, make(rows, size), make(rows, features), *layer, make(rows, size), int8


def mlp(make, form, rows, hidden, inner, int8=False):
    weights = layers(make, form, (inner, hidden), (inner, hidden), (hidden, inner))
    return ops.mlp_block, make(rows, hidden), make(hidden), *weights, 1e-6, "cast_first", int8


def delta(make, form, batch, hidden, heads, size, int8=False):
    values, channels = heads[1] * size, (2 * heads[0] + heads[1]) * size
    weights = layers(make, form, *((n, hidden) for n in (channels, values, heads[1], heads[1])))
    rest = make(channels, 4), make(heads[1], dtype=FP32), 20 * make(heads[1]), make(size)
    states = make(batch, channels, 4), make(batch, heads[1], size, size, dtype=FP32)
    inputs = make(batch, 1, hidden), make(hidden), *weights, *rest, *states
    return ops.delta_block, *inputs, 1e-6, "one_plus", int8


# Int8 tokens are tried in fp32, where a rounding before theirs hardly ever changes a level.
ROUTES = {
    "qkv, one token, ragged heads": (FP16, qkv, make_plain, (1, 1, 201), (53, 3), 20, (1, 12)),
    "qkv, a batch with one table, int8": (
        *(FP32, qkv, biased(make_int8), (19, 1, 72), (27, 2), 32, (1, 16)),
        *(0, True, True),
    ),
    "qkv, several tiles of tokens, int8": (
        *(FP32, qkv, make_int8, (2, 1, 800), (1, 1), 32, (2, 32)),
        *(2, False, True),
    ),
    "qkv, long sequences, int4": (BF16, qkv, make_int4, (2, 18, 96), (2, 1), 128, (2, 128)),
    "qkv, one token, heads of 64, int4": (BF16, qkv, make_int4, (1, 1, 96), (2, 1), 64, (1, 64)),
    "output, one token on the cube cores": (FP16, output, make_plain, 1, 13_400, 21),
    "output, fp32 rows of half a block": (FP32, output, make_plain, 3, 8, 32),
    "mlp, fp32 rows that end in half a block": (FP32, mlp, make_plain, 16, 48, 24),
    "mlp, one token, several tiles, int8": (FP32, mlp, biased(make_int8), 1, 1100, 37, True),
    "mlp, ragged blocks, int8": (FP32, mlp, make_int8, 19, 75, 83, True),
    "mlp, a batch, FP8": (BF16, mlp, make_fp8, 3, 80, 48),
    "delta, one token, a model's heads": (FP32, delta, make_plain, 1, 75, (1, 3), 128),
    "delta, a batch, heads of 64, int4": (FP16, delta, make_int4, 3, 96, (2, 2), 64),
}


def bound(make, build, *sizes):
    overloads, *args = build(make, *sizes)
    op = OPS[overloads.default]
    return op, op.with_defaults(tuple(args))


@pytest.mark.slow_unless(
    name=[
        "qkv, one token, ragged heads",
        "qkv, several tiles of tokens, int8",
        "output, one token on the cube cores",
        "mlp, fp32 rows that end in half a block",
        "mlp, one token, several tiles, int8",
    ]
)
@pytest.mark.parametrize("name", ROUTES)
def test_values_and_bounds(name, npu):
    dtype, *case = ROUTES[name]
    op, args = bound(Maker(dtype), *case)
    with pypto_ops.record() as calls:
        check_call(op, args, npu)
    launches = 3 if op.name == "delta_block" else 1
    assert [(call.fallback, call.launches) for call in calls] == [(None, launches)]


def unfilled(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="npu")


def plain(make, features, size):
    return make(features, size), None, None, None


def int8(make, features, size):
    return make(features, size, dtype=torch.int8), make(features, 1), None, None


def int4(make, features, size):
    words, zeros = (features, size // 8), (features // 8, size // 128)
    words, zeros = (make(*shape, dtype=torch.int32) for shape in (words, zeros))
    return words, make(features, size // 128), zeros, None


# The ops' workloads, which test_generated_code.py compiles, have the sizes of Qwen3-0.6B.
MODELS = {
    "Qwen3-32B's qkv, a batch": (qkv, plain, (16, 1, 5120), (64, 8), 128, (16, 128)),
    "Qwen3-32B's mlp, one token": (mlp, plain, 1, 5120, 25_600),
    "Qwen3-8B's mlp, a batch, int8": (mlp, int8, 16, 4096, 12_288, True),
    "Qwen3-8B's output, int4": (output, int4, 1, 4096, 4096),
    "Qwen3-8B's qkv, two sequences, int8": (
        *(qkv, int8, (2, 1, 4096), (32, 8), 128, (2, 128)),
        *(2, False, True),
    ),
    "the most tiles on a vector core": (
        qkv,
        int8,
        (1, 1, 1664),
        (16, 8),
        128,
        (1, 64),
        0,
        False,
        True,
    ),
}


@pytest.mark.slow_unless(name="Qwen3-8B's qkv, two sequences, int8")
@pytest.mark.parametrize("name", MODELS)
def test_a_large_model_fits_a_card(name, npu, fits_a_card):
    op, args = bound(unfilled, *MODELS[name])
    with capture() as calls:
        op(*args)
    fits_a_card(*calls)
    for task in program_for(*calls).source.split('extern "C"'):
        assert not ("TMatmul" in task and re.search(r"\bT(Cast|Mul|Add)\b", task))


def qkv_at(position, npu):
    dtype, *case = ROUTES["qkv, one token, ragged heads"]
    op, args = bound(Maker(dtype), *case, position)
    return op, copy_to(args, npu)


def test_a_new_position_needs_no_new_compile(npu):
    with capture() as calls:
        for op, args in (qkv_at(position, npu) for position in range(3)):
            op(*args)
    assert len(calls) == 3
    assert len({call.variant for call in calls}) == 1


@pytest.mark.parametrize("position", [-1, 3, 2**32, 2**32 + 1])
def test_a_position_outside_the_cache_launches_nothing(position, npu):
    op, args = qkv_at(position, npu)
    with capture() as calls, pytest.raises(RuntimeError, match="position must be between 0 and 2"):
        op(*args)
    assert not calls


FALLBACKS = {
    "1 to 256 tokens": (mlp, make_plain, 257, 8, 8),
    "heads of up to 512": (qkv, make_plain, (1, 1, 8), (1, 1), 514, (1, 2)),
    "head sizes that 16 divides": (delta, make_plain, 1, 8, (1, 1), 24),
    "input features": (output, make_plain, 1, 32_769, 1),
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_a_fallback_says_why(reason, npu):
    with pypto_ops.record() as calls:
        check_call(*bound(Maker(FP32), *FALLBACKS[reason]), npu)
    assert reason in calls[0].fallback
