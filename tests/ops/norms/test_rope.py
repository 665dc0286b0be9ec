"""rope and qk_norm_rope."""

import pytest
import torch
from torch.testing import assert_close

from pypto_ops.core.op import OPS
from pypto_ops.testing.gradients import check_backward
from pypto_ops.testing.values import check_call

ops = torch.ops.pypto
ROPE, QK = OPS[ops.rope.default], OPS[ops.qk_norm_rope.default]


def projection(batch, heads, tokens, width, **options):
    return torch.randn(batch, tokens, heads, width, **options).transpose(1, 2)


@pytest.mark.slow_when(device="npu")
@pytest.mark.parametrize(
    ("channels", "options", "expected"),
    [
        (2, {}, [-2, 1, 3, 4]),
        (2, {"offset": 2}, [1, 2, -4, 3]),
        (4, {}, [-3, -4, 1, 2]),
        (4, {"interleaved": True}, [-2, 1, -4, 3]),
    ],
)
def test_a_quarter_turn(channels, options, expected, device):
    x, sin = torch.tensor([1.0, 2, 3, 4], device=device), torch.ones(channels, device=device)
    assert ops.rope(x, sin - 1, sin, **options).tolist() == expected


def test_each_batch_row_has_its_own_positions(device):
    x = projection(2, 3, 5, 16).to(device)
    angles = torch.tensor([[0.0, 1, 2, 3, 4], [0, 0, 7, 8, 9]]).view(2, 1, 5, 1) * torch.rand(16)
    cos, sin = angles.cos().to(device), angles.sin().to(device)
    apart = torch.cat(
        [ops.rope(*row) for row in zip(*(t.split(1) for t in (x, cos, sin)), strict=True)]
    )
    assert torch.equal(ops.rope(x, cos, sin).cpu(), apart.cpu())


@pytest.mark.slow_when(device="npu")
@pytest.mark.parametrize("interleaved", [False, True])
def test_channels_outside_the_range_are_copied(interleaved, device):
    x = torch.randn(2, 12)
    x[:, [0, 1, 10, 11]] = torch.tensor([torch.nan, -0.0, torch.inf, -torch.inf])
    args = x, torch.randn(2, 8), torch.randn(2, 8), interleaved, 2
    result = ops.rope(*(t.to(device) for t in args[:3]), *args[3:]).cpu()
    assert_close(result, ROPE.reference(*args), equal_nan=True)
    assert result[:, 1].signbit().all()


@pytest.mark.slow_when(device="npu")
def test_fp32_tables_promote_bf16_heads(device):
    q, k = (projection(1, heads, 3, 16, dtype=torch.bfloat16) for heads in (2, 1))
    weights, tables = torch.randn(2, 16, dtype=torch.bfloat16), torch.randn(2, 3, 16)
    for op, args in (
        (ROPE, (q, *tables, False, 0)),
        (QK, (q, k, *weights, *tables, 0.0, "one_plus")),
    ):
        check_call(op, args, device)
        check_backward(op, args, device)


def test_the_fused_op_rounds_between_its_steps(device):
    q, k = (projection(2, heads, 3, 16).bfloat16().to(device) for heads in (4, 2))
    weights = torch.randn(2, 16).bfloat16().to(device)
    tables = torch.randn(2, 2, 1, 3, 16).bfloat16().to(device)
    for fused, x, weight in zip(
        ops.qk_norm_rope(q, k, *weights, *tables), (q, k), weights, strict=True
    ):
        assert torch.equal(fused.cpu(), ops.rope(ops.rms_norm(x, weight), *tables).cpu())


def test_fixed_tables_are_all_that_backward_saves(device):
    x, saved = torch.randn(3, 8, device=device, requires_grad=True), []
    cos, sin = torch.randn(2, 3, 8, device=device)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
        ops.rope(x, cos, sin)
    assert [t.data_ptr() for t in saved] == [cos.data_ptr(), sin.data_ptr()]


@pytest.mark.parametrize(("width", "channels"), [(128, 128), (256, 64), (70, 34)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_model_sizes(width, channels, dtype, isa):
    q, k = (projection(2, heads, 9, width, dtype=dtype) for heads in (20, 4))
    weights, tables = (
        torch.randn(2, width, dtype=dtype),
        torch.randn(2, 1, 1, 9, channels).to(dtype),
    )
    for op, args in [
        (ROPE, (q, *tables, False, 0)),
        (ROPE, (q, *tables, True, width - channels)),
        (QK, (q, k, *weights, *tables, 1e-6, "cast_first")),
    ]:
        check_call(op, args, "cpu")
        check_backward(op, args, "cpu")
