"""What the contract's samples leave out of the ops for Qwen4's residual streams."""

import pytest
import torch
from transformers import Qwen4TextConfig
from transformers.models.qwen4.modeling_qwen4 import Qwen4TextGatedResidual

from pypto_ops.core.maker import Maker
from pypto_ops.core.op import OPS
from pypto_ops.ops.decoding import _layer_samples as samples
from pypto_ops.ops.decoding._layers import Layer
from pypto_ops.ops.hyper_connections import gated_residual
from pypto_ops.testing.gradients import check_backward
from pypto_ops.testing.values import check_call

ops = torch.ops.pypto
BF16, FP32 = torch.bfloat16, torch.float32


def check(op, *args, device="cpu"):
    op = OPS[op.default]
    check_call(op, op.with_defaults(args), device)
    if op.backward:
        check_backward(op, op.with_defaults(args), device)


@torch.no_grad()
def test_gated_residual_is_transformers_module():
    module = Qwen4TextGatedResidual(Qwen4TextConfig(hidden_size=24, hc_count=3, hc_lowrank=10))
    norm, *weights = module.parameters()
    norm.normal_()
    x = torch.randn(2, 5, 72)
    parts = (part for weight in weights for part in (weight, None, None, None))
    torch.testing.assert_close(ops.gated_residual(x, norm, 3, *parts), module(x)[::2])


def test_wide_streams_take_the_narrow_operands_of_autocast(isa):
    make = Maker(BF16)
    streams = make(5, 280, dtype=FP32)
    check(ops.mix_streams, streams, make(5, 280), 4)
    check(ops.inject_streams, make(5, 70), streams, make(5, 4))


@pytest.mark.parametrize("tokens", [1, 70])
def test_the_published_widths(tokens):
    make = Maker(BF16)
    x, weight, *rest = gated_residual.make_arguments(make, tokens, 4, 2048, rank=320)
    check(ops.gated_residual, x, weight, *rest)
    check(ops.rms_norm, x, weight, 1e-6, "one_plus", 2048)


def test_a_prompt_gives_the_same_bits_in_stages_and_in_runs_of_tokens(with_threads):
    args = gated_residual.make_arguments(Maker(BF16), 300, 3, 40, rank=24)
    check(ops.gated_residual, *args)
    first, *others = (with_threads(count, lambda: ops.gated_residual(*args)) for count in (1, 2, 8))
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)


def qwen4_moe(make, x):
    weights, states = samples.delta(make, x[..., :32], (1, 2), (16, 16))
    layer = Layer({**weights, **samples.experts(make, 32, 16, 4, 16)}, states)
    return samples.on_streams(make, layer, 2, 16)


@pytest.mark.slow_when(device="npu")
def test_a_layer_with_experts_on_streams(device):
    make = Maker(FP32)
    x = make(1, 2, 64)
    check(ops.decoder_layers, *samples.arguments(x, [qwen4_moe(make, x)], top_k=2), device=device)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("inject_weight", (1, 64)),
        ("inject_weight", ()),
        ("norm_weight", (32,)),
        ("mix_up_weight", (32, 16)),
        ("mlp_inject_weight", (4, 64)),
        ("post_norm_weight", (32,)),
    ],
)
def test_a_bad_weight_of_a_layer_on_streams_is_named(name, shape, device):
    make = Maker(FP32)
    layer = qwen4_moe(make, x := make(1, 1, 64))
    weights = {
        key: w.to(device)
        for key, w in {**layer.weights, name: make(*shape)}.items()
        if w is not None
    }
    layer = Layer(weights, [state.to(device) for state in layer.caches])
    with pytest.raises(RuntimeError, match=name):
        ops.decoder_layers(*samples.arguments(x.to(device), [layer]))


def test_a_group_is_normalised_as_a_row_of_its_own():
    x = torch.randn(3, 4, 24) * torch.tensor([1e-3, 1, 1e3, 0])[:, None]
    grouped = ops.rms_norm(x.flatten(1), group_size=24)
    assert torch.equal(grouped, ops.rms_norm(x).flatten(1))
