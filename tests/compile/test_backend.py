"""`torch.compile(backend="pypto")` as users call it, and what it turns on for each device."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import pypto_ops
from pypto_ops.core.native import native

from .programs import rms_norm, rope, sinkhorn, swiglu, tiny
from .tracing import kernel_calls


def test_hands_over_to_inductor_and_changes_no_config():
    configs = torch._inductor.config, torch._dynamo.config, torch._functorch.config
    before = [config.get_config_copy() for config in configs]
    x = torch.randn(5, 4, 4, requires_grad=True)
    compiled = torch.compile(sinkhorn, backend="pypto", options={"size_asserts": False})

    def train(fn):
        result = fn(x, 20)
        return result, torch.autograd.grad(result, x, x)

    actual, (forward, backward) = run_and_get_code(train, compiled)
    torch.testing.assert_close(actual, train(sinkhorn))
    assert "torch.ops.pypto.sinkhorn.default(" in forward
    assert "torch.ops.pypto._sinkhorn_backward.default(" in backward
    assert "assert_size_stride(primals" not in forward
    assert [config.get_config_copy() for config in configs] == before


@pytest.mark.parametrize(("rewrites", "calls"), [("all", 1), (["swiglu"], 1), (["rope"], 0)])
def test_rewrites_can_be_chosen(rewrites, calls, npu):
    x = torch.randn(3, 16)
    compiled = torch.compile(swiglu, backend="pypto", options={"rewrites": rewrites})
    with pypto_ops.record() as recorded:
        torch.testing.assert_close(compiled(x.to(npu), x.to(npu)).cpu(), swiglu(x, x))
    assert [call.op for call in recorded] == ["swiglu"] * calls


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rewrites": "rope"}, "rewrites.*must be"),
        ({"rewrites": ["gelu"]}, "rewrites.*must be"),
        ({"rewrite": "all"}, "Unexpected optimization option rewrite"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(sinkhorn, backend="pypto", options=options)(torch.ones(2, 2))


def every_formula(x, weight, mask):
    h = rope(rms_norm(x, weight[0]), x, x)
    h = swiglu(F.linear(h, weight), h).masked_fill(mask, 0)
    h = x + 2 * h.masked_fill(h > 1, 1)
    heads = h.view(1, 1, -1, 64)[:, :, : len(x)]
    heads = F.scaled_dot_product_attention(heads, heads, heads)
    return sinkhorn(heads.view(-1, 4, 4))


def rewrites_on(device, rows, width, dtype=torch.float32):
    x, weight = (torch.zeros(n, width, dtype=dtype, device=device) for n in (rows, width))
    found = pypto_ops.explain(every_formula, x, weight, x > 0)
    return {occurrence.rule for occurrence in found.rewritten}


@pytest.mark.parametrize(
    ("rows", "width", "expected"),
    [
        (1, 64, {"sinkhorn", "attention"}),
        (1, 512, {"sinkhorn", "attention", "linear"}),
        (256, 512, {"sinkhorn", "attention", "linear", "masked_fill"}),
    ],
)
def test_cpu_policy(rows, width, expected):
    assert rewrites_on("cpu", rows, width) == expected


@pytest.mark.parametrize("rows", [64, 65])
def test_many_bf16_rows_are_left_to_bf16_instructions(rows, product_path):
    x, weight = (torch.zeros(n, 256, dtype=torch.bfloat16) for n in (rows, 256))
    found = pypto_ops.explain(lambda x, weight: F.linear(x, weight), x, weight)
    assert bool(found.left) == (rows > 64 and "bf16_dots" in native.extensions())


WEIGHT = torch.zeros(512, 512)


def rewritten(fn, *args):
    return [occurrence.rule for occurrence in pypto_ops.explain(fn, *args).rewritten]


def loss(x, weight):
    return F.cross_entropy(F.linear(x, weight), torch.zeros(len(x), dtype=torch.int64))


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: F.linear(swiglu(F.linear(x, WEIGHT), x), WEIGHT), ["swiglu", *["linear"] * 2]),
        (lambda x: rope(x.view(512, 4, 128).transpose(0, 1), x[0, :128], x[1, :128]), ["rope"]),
        (lambda x: rms_norm(x, x[0]).t(), ["rms_norm"]),
        (lambda x: rms_norm((x * 2).t(), x[0]), []),
        (lambda x: swiglu(x, x).t() * 2, []),
        (lambda x: swiglu(x[:8], x[:8]), []),
        (lambda x: F.gelu(x * 2) * x, []),
        (lambda x: F.gelu(x * 2, approximate="tanh") * x, ["geglu"]),
        (lambda x: sinkhorn(x.view(-1, 16, 16), 9), []),
        (lambda x: sinkhorn(x.view(-1, 8, 8), 4), []),
        (lambda x: sinkhorn(x.view(-1, 8, 8), 5), ["sinkhorn"]),
        (lambda x: x.masked_fill(x[:, :1] > 0, 1), []),
        (lambda x: x[:16] + F.linear(x[:16], x), ["output_block"]),
        (lambda x: x[:17] + F.linear(x[:17], x), ["linear"]),
        (lambda x: loss(x[:, :8], x[:8, :8]), ["linear_cross_entropy"]),
        (lambda x: loss(x[:, :8], x[:7, :8]), []),
    ],
)
def test_cpu_policy_leaves_what_inductor_does_better(fn, expected):
    assert sorted(rewritten(fn, torch.zeros(512, 512))) == sorted(expected)


@pytest.mark.parametrize(
    ("fn", "inference", "training"),
    [
        (lambda x: rms_norm(x, x[0]), ["rms_norm"], []),
        (lambda x: rms_norm(x, x[0]) * F.silu(x), ["gated_rms_norm"], ["gated_rms_norm"]),
        (lambda x: x[:1] + F.linear(x[:1], x), ["output_block"], ["linear"]),
    ],
)
def test_cpu_policy_depends_on_gradients(fn, inference, training):
    x = torch.zeros(512, 512)
    assert (rewritten(fn, x), rewritten(fn, x.requires_grad_())) == (inference, training)


@pytest.mark.slow
def test_the_loss_trains_under_inductor_without_its_logits():
    x, weight = (torch.randn(n, 8, requires_grad=True) for n in (5, 77))

    def train(fn):
        result = fn(x, weight)
        return result, torch.autograd.grad(result, (x, weight))

    actual, (forward, backward) = run_and_get_code(train, torch.compile(loss, backend="pypto"))
    torch.testing.assert_close(actual, train(loss))
    assert "torch.ops.pypto._linear_cross_entropy" in forward
    assert "(5, 77)" not in forward + backward


def test_device_without_kernels_gets_no_rewrite():
    assert rewrites_on("meta", 1, 512) == set()


def test_npu_gets_no_rewrite_that_costs_more_than_it_saves(npu):
    def fn(x, mask):
        h = F.linear(x, x).masked_fill(mask, 0)
        return h + 2 * h, h.double() + 2 * h.double()

    x = torch.zeros(8, 8, device=npu)
    found = pypto_ops.explain(fn, x, x > 0)
    assert not found.rewritten
    slower = "it is slower than stock on the NPU's cost model"
    assert {(occurrence.rule, occurrence.reason) for occurrence in found.left} == {
        *((rule, slower) for rule in ("linear", "masked_fill", "axpy")),
        ("axpy", "there is no NPU kernel for torch.float64"),
    }


@torch.no_grad()
def test_unpatched_qwen3_runs_pypto_kernels(npu):
    model, tokens = tiny("Qwen3").eval(), torch.randint(32, (1, 5))
    expected = model(tokens).logits
    compiled = torch.compile(model.to(npu), backend="pypto", fullgraph=True)
    with pypto_ops.record() as calls:
        actual = compiled(tokens.to(npu)).logits
    torch.testing.assert_close(actual.cpu(), expected)
    assert sorted(call.op for call in calls) == ["add_rms_norm", "add_rms_norm", "qkv_block"]
    assert [call for call in calls if call.fallback] == []


@pytest.mark.slow
@torch.no_grad()
def test_a_decoded_token_runs_on_blocks_under_inductor():
    model, tokens = (
        tiny("Qwen3", hidden_size=256, head_dim=128, intermediate_size=256),
        torch.randint(32, (1, 4)),
    )
    cache = model.eval()(tokens[:, :3]).cache
    compiled = torch.compile(model, backend="pypto", fullgraph=True)
    output, (code,) = run_and_get_code(compiled, tokens[:, 3:], cache=cache)
    torch.testing.assert_close(output.logits, model(tokens).logits[:, 3:], rtol=1e-4, atol=1e-4)
    assert kernel_calls(code) == ["qkv_block", "attention", "output_block", "mlp_block"]
