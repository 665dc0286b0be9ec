"""The norms, RoPE and SwiGLU on the NPU: across tiles, at models' sizes, and at their limits."""

import pytest
import torch

import pypto_ops
from benchmarks.modelled.harness.sweep import overridden
from pypto_ops.core.op import OPS, tensors_in
from pypto_ops.kernels.norms import _heads, _rows, qk_norm_rope, rms_norm, rope
from pypto_ops.kernels.pointwise import swiglu
from pypto_ops.npu.launch import capture
from pypto_ops.testing.gradients import check_backward
from pypto_ops.testing.values import check_call

ops = torch.ops.pypto
NORMS = ["rms_norm", "add_rms_norm", "gated_rms_norm"]
NAMES = [*NORMS, "rope", "interleaved rope", "qk_norm_rope", "swiglu", "clamped swiglu", "geglu"]


def call_of(name, make, batch, tokens, heads, width, channels, limit=0.5):
    """The op, and its arguments as a model lays them out."""
    x, other = make(batch, tokens, heads * width), make(batch, tokens, heads * width)
    q, k = (make(batch, tokens, count, width).transpose(1, 2) for count in (heads, heads // 2))
    weight, tables = make(heads * width), make(2, batch, 1, tokens, channels)
    args = {
        "rms_norm": (x, weight),
        "add_rms_norm": (x, other, weight),
        "gated_rms_norm": (x, other, weight),
        "rope": (q, *tables),
        "interleaved rope": (q, *tables, True, width - channels),
        "qk_norm_rope": (q, k, *make(2, width), *tables),
        "swiglu": (x, other),
        "geglu": (x, other),
        "clamped swiglu": (*make(batch, tokens, 2 * heads * width).chunk(2, -1), limit),
    }[name]
    op = OPS[getattr(ops, name.split()[-1]).default]
    return op, op.with_defaults(args)


def launches(name, device, *sizes):
    """The arguments, and the forward and backward launches. Neither is run."""
    op, args = call_of(name, lambda *shape: torch.empty(shape, device=device), *sizes)
    with capture() as calls, pypto_ops.record() as records:
        results = tensors_in(op(args[0].requires_grad_(), *args[1:]))
        torch.autograd.grad(results, args[0], list(map(torch.empty_like, results)))
    assert [record.fallback for record in records] == [None, None]
    return args, calls


@pytest.fixture
def small_tiles():
    """The interpreter's time grows with the square of a tensor's size."""
    tiles = {"TILE_ELEMENTS": 128, "BACKWARD_TILE_ELEMENTS": 128}
    with (
        overridden(_rows, {"MIN_GROUPED_WIDTH": 1000}),
        overridden(_heads, {"TRANSPOSE_ELEMENTS": 256, "TRANSPOSE_COLUMNS": 32}),
        overridden(rms_norm, tiles),
        overridden(rope, {"TILE_ELEMENTS": 128}),
        overridden(qk_norm_rope, tiles),
        overridden(
            swiglu, tiles | {"HALVES_COLUMNS": 32} | {f"GELU_{k}": v for k, v in tiles.items()}
        ),
    ):
        yield


@pytest.mark.slow_unless(name=["add_rms_norm", "rope", "swiglu"])
@pytest.mark.parametrize("name", NAMES)
def test_rows_of_several_tiles(name, npu, small_tiles):
    op, args = call_of(name, torch.randn, 3, 1, 6, 40, 40)
    with pypto_ops.record() as calls:
        check_call(op, args, npu)
        check_backward(op, args, npu)
    assert {call.fallback for call in calls} == {None}


@pytest.mark.parametrize("name", NAMES)
def test_new_sizes_and_limits_need_no_new_compile(name, npu):
    variants = {
        call.variant
        for batch, tokens, limit in [(1, 1, 7.0), (1, 7, 7.0), (5, 1, 10.0), (3, 200, 1.0)]
        for call in launches(name, npu, batch, tokens, 4, 32, 32, limit)[1]
    }
    assert len(variants) == 2


@pytest.mark.parametrize("name", NAMES)
def test_projections_are_read_where_they_lie(name, npu):
    args, (forward, _) = launches(name, npu, 2, 5, 4, 32, 32)
    assert forward.tensors[0].data_ptr() == args[0].data_ptr()


@pytest.mark.parametrize(
    ("name", "heads", "width", "channels"),
    [
        *((name, 56, 128, 128) for name in NORMS),
        ("rope", 28, 256, 64),
        ("interleaved rope", 64, 512, 64),
        ("interleaved rope", 16, 128, 128),
        ("qk_norm_rope", 8, 256, 64),
    ],
)
@pytest.mark.slow
def test_model_sizes_fit_on_chip(name, heads, width, channels, npu, fits_a_card):
    """In fp32. The tests of cycles compile the same kernels in bf16."""
    forward, backward = launches(name, npu, 1, 2, heads, width, channels)[1]
    fits_a_card(forward)
    fits_a_card(backward)


@pytest.mark.parametrize("name", ["rms_norm", "rope", "qk_norm_rope"])
def test_tokens_beyond_the_limit_fall_back(name, npu):
    op, args = call_of(name, torch.randn, 1, 1, 2, _rows.MAX_WIDTH // 2 + 1, 2)
    with pypto_ops.record() as calls:
        check_call(op, args, npu)
        check_backward(op, args, npu)
    reasons = [call.fallback for call in calls if name in call.op]
    assert len(reasons) == 3
    assert all(f"more than {_rows.MAX_WIDTH}" in reason for reason in reasons)


@pytest.mark.slow_unless(name="rms_norm", style="one_plus")
@pytest.mark.parametrize(
    ("name", "style", "dtype"),
    [
        ("rms_norm", "one_plus", torch.bfloat16),
        ("rms_norm", "cast_first", torch.float32),
        ("add_rms_norm", "one_plus", torch.bfloat16),
    ],
)
def test_backward_of_a_norm_that_weights_unrounded_values(name, style, dtype, npu):
    """301 rows take the largest group of tiles, where `combine_axis` would misread a column."""
    op = OPS[getattr(ops, name).default]
    inputs = torch.randn(1 + (name != "rms_norm"), 301, 4096).to(dtype)
    check_backward(op, (*inputs, torch.randn(4096).to(dtype), 1e-6, style), npu)
