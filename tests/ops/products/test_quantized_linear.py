import math

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import preset_name_to_scheme, quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

import pypto_ops

linear = torch.ops.pypto.quantized_linear
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# The bits, and whether they are packed.
FORMATS = [(8, False), (8, True), (4, True)]


def stored(features, groups, group_size, bits, packed, has_zero_point, dtype):
    """A weight as compressed-tensors packs it, and its values, which every dtype holds exactly."""
    half = 2 ** (bits - 1)
    levels = torch.randint(-half, half, (features, groups * group_size), dtype=torch.int8)
    zeros = torch.randint(-half, half, (features, groups), dtype=torch.int8) * has_zero_point
    scale = 2.0 ** torch.randint(-bits - 1, -bits + 1, (features, groups))
    dense = (levels.view(features, groups, -1).double() - zeros[..., None]) * scale[..., None]
    if packed:
        levels, zeros = pack_to_int32(levels, bits), pack_to_int32(zeros, bits, packed_dim=0)
    return (levels, scale.to(dtype), zeros if has_zero_point else None), dense.flatten(1)


def assert_exact(rows, shape, bits, packed, has_zero_point, dtype, device="cpu"):
    """Sums of these few-bit numbers are exact in fp32, in any order."""
    tensors, dense = stored(*shape, bits, packed, has_zero_point, dtype)
    x, grad = (torch.randint(-3, 4, (rows, size)).double() for size in reversed(dense.shape))
    leaf = x.to(device, dtype).requires_grad_()
    with pypto_ops.record() as calls:
        out = linear(leaf, *(t if t is None else t.to(device) for t in tensors), None, bits)
        out.backward(grad.to(device, dtype))
    assert [call.fallback for call in calls] == ([] if device == "cpu" else [None, None])
    assert torch.equal(out.cpu(), (x @ dense.T).to(dtype)), (rows, shape)
    assert torch.equal(leaf.grad.cpu(), (grad @ dense).to(dtype)), (rows, shape)


def assert_int8_exact(rows, size, features, dtype, device="cpu"):
    """The peak of each token makes its step 1. On the CPU it is the tie that rounds to -128."""
    levels = torch.randint(-127, 128, (rows, size)).double()
    levels[:, -1] = -128 if device == "cpu" else 127
    x = levels.to(dtype)
    x[:, -1] = 127.5 * levels[:, -1].sign()
    weight = torch.randint(-128, 128, (features, size), dtype=torch.int8)
    scale = 2.0 ** torch.randint(-12, -9, (features, 1))
    out = linear(*(t.to(device) for t in (x, weight, scale)), quantize_input=True)
    assert torch.equal(out.cpu(), (levels @ weight.double().T * scale.T).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("has_zero_point", [False, True])
@pytest.mark.parametrize(("bits", "packed"), FORMATS)
def test_weights_as_their_library_packs_them(isa, bits, packed, has_zero_point, dtype):
    for rows in 1, 3, 11, 26, 70:
        for shape in (1, 1, 8), (13, 3, 24), (67, 9, 64), (35, 2, 128), (9, 1, 1000):
            assert_exact(rows, shape, bits, packed, has_zero_point, dtype)


@pytest.fixture
def small_steps(monkeypatch):
    """Cuts a small weight as the NPU kernels cut a large one."""
    for name, value in {
        "_quantized.TILE_BYTES": 512,
        "_quantized.TASK_ELEMENTS": 2048,
        "_quantized.TOKEN_TILE": 128,
        "_products.WEIGHT_BYTES": 1,
        "_products.CUBE_TASKS": 1,
        "quantized_linear.COMPILED_TASKS": 4,
        "quantized_linear.PANEL_ROWS": 32,
    }.items():
        monkeypatch.setattr(f"pypto_ops.kernels.products.{name}", value)


@pytest.mark.slow
def test_several_tiles_tasks_and_steps_on_the_npu(npu, small_steps):
    assert_exact(3, (75, 3, 32), 4, True, True, torch.bfloat16, npu)
    assert_int8_exact(3, 200, 75, torch.bfloat16, npu)


@pytest.mark.slow_unless(bits=4)
@pytest.mark.parametrize(
    ("rows", "shape", "bits", "dtype"),
    [
        (1, (20, 4, 64), 8, torch.float32),  # Several tiles share a column of scales.
        (17, (10, 3, 128), 4, torch.float16),  # They cannot.
        (2, (3, 5, 128), 8, torch.bfloat16),  # A row is longer than a tile.
    ],
)
def test_each_way_to_cut_a_weight_on_the_npu(npu, small_steps, rows, shape, bits, dtype):
    assert_exact(rows, shape, bits, True, True, dtype, npu)


@pytest.mark.slow
def test_several_tiles_share_a_load_of_unpacked_zero_points(npu, small_steps):
    assert_exact(2, (16, 4, 32), 8, False, True, torch.bfloat16, npu)


def test_the_cube_reads_past_neither_one_token_nor_the_last_features(npu):
    """The token's tile is larger than all else in the workspace, and the weight ends in a block."""
    assert_int8_exact(1, 5120, 100, torch.bfloat16, npu)


def levels_of(x):
    """The int8 levels that the op gives `x`, read through an identity weight."""
    size = x.shape[-1]
    identity = torch.eye(size, dtype=torch.int8).to(x.device)
    out = linear(x, identity, x.new_ones(size, 1), quantize_input=True).cpu()
    return (out.double() / (x.cpu().double().abs().amax(-1, keepdim=True) / 127.5)).round()


def test_tokens_get_the_levels_of_compressed_tensors(device):
    x = torch.randn(140, 256) * 10.0 ** torch.randint(-6, 7, (140, 1))
    x[:8] = (torch.arange(256) - 127.5) * torch.rand(8, 1)  # Ties, or an ulp away.
    x[0] = torch.arange(256) - 127.5
    inputs = preset_name_to_scheme("W8A8", []).input_activations
    step, zero_point = compute_dynamic_scales_and_zp(x, inputs, None)
    expected, actual = quantize(x, step, zero_point, inputs), levels_of(x.to(device))
    assert expected[0, [0, 1, 2, 127, 128, 255]].tolist() == [-128, -126, -126, 0, 0, 127]
    if device == "cpu":
        assert torch.equal(actual, expected.double())
    # Two divisions that are each off by two ulps can move a quotient across a tie, and no further.
    quotients = (x / step).double()
    slack = 4 * torch.finfo(torch.float32).eps * quotients.abs()
    assert ((actual - quotients).abs() <= 0.5 + slack).all()
    assert actual.max() == 127


@pytest.mark.parametrize("dtype", DTYPES)
def test_int8_products_are_exact(isa, dtype):
    for shape in (1, 1, 1), (1, 1000, 67), (5, 64, 33), (70, 300, 130):
        assert_int8_exact(*shape, dtype)


def test_the_longest_int8_sum_does_not_overflow(isa):
    x, scale = torch.tensor([[-127.5], [127.5]]).expand(2, 65536), torch.ones(1, 1)
    weight = torch.full((1, 65537), -128, dtype=torch.int8)
    out = linear(x, weight[:, 1:], scale, quantize_input=True)
    assert out.flatten().tolist() == [128 * 128 * 65536, -127 * 128 * 65536]
    with pytest.raises(RuntimeError, match=r"quantize_input needs .* at most 65536 columns"):
        linear(torch.ones(65537), weight, scale, quantize_input=True)


def test_empty_and_broken_tokens_stay_in_their_rows(device):
    x = torch.ones(140, 256)
    x[0], x[1, 5], x[2, 200], x[3, 255] = 0, math.nan, math.inf, -math.inf
    identity = torch.eye(256, dtype=torch.int8)
    args = (t.to(device) for t in (x, identity, torch.ones(256, 1)))
    out = linear(*args, quantize_input=True).cpu()
    assert out[0].eq(0).all()
    assert out[1:4].isnan().all()
    torch.testing.assert_close(out[4:], x[4:] * 127 / 127.5)


def test_backward_passes_through_the_rounding_and_keeps_only_the_integers():
    (weight, scale, _), dense = stored(5, 1, 16, 8, False, False, torch.float32)
    x, saved = torch.randn(3, 16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        linear(x, weight, scale, quantize_input=True).sum().backward()
    assert [t.data_ptr() for t in saved] == [weight.data_ptr(), scale.data_ptr()]
    assert torch.equal(x.grad, dense.sum(0).float().expand(3, -1))


def test_autocast_lowers_the_input_but_not_the_scale():
    (weight, _, _), _ = stored(5, 1, 16, 8, False, False, torch.float32)
    x, scale, bias = torch.randn(3, 16), torch.rand(5, 1), torch.randn(5)
    with torch.autocast("cpu", torch.bfloat16):
        out = linear(x, weight, scale, None, bias)
    assert torch.equal(out, linear(x.bfloat16(), weight, scale, None, bias.bfloat16()))


def test_too_long_a_row_falls_back_on_the_npu(npu):
    (weight, scale, _), dense = stored(2, 1, 32776, 4, True, False, torch.float32)
    with pypto_ops.record() as calls:
        out = linear(*(t.to(npu) for t in (torch.ones(32776), weight, scale)), bits=4)
    assert "32768 input features" in calls[0].fallback
    assert torch.equal(out.cpu(), dense.sum(1).float())
