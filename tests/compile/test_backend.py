"""`torch.compile(backend="pypto")` as users call it, and what it turns on for each device."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from transformers import Qwen3Config, Qwen3ForCausalLM

import pypto_ops

from .programs import rms_norm, rope, sinkhorn, swiglu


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


def rules_on(device, rows, width, dtype=torch.float32):
    x, weight = (torch.zeros(n, width, dtype=dtype, device=device) for n in (rows, width))
    found = pypto_ops.explain(every_formula, x, weight, x > 0)
    return {finding.rule for finding in found.rewritten}


@pytest.mark.parametrize(
    ("rows", "width", "dtype", "expected"),
    [
        (1, 64, torch.float32, {"sinkhorn", "attention"}),
        (1, 512, torch.float32, {"sinkhorn", "attention", "linear"}),
        (256, 512, torch.float32, {"sinkhorn", "masked_fill"}),
        (256, 512, torch.bfloat16, {"sinkhorn", "masked_fill", "linear"}),
    ],
)
def test_cpu_policy(rows, width, dtype, expected):
    assert rules_on("cpu", rows, width, dtype) == expected


WEIGHT = torch.zeros(512, 512)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: F.linear(swiglu(F.linear(x, WEIGHT), x), WEIGHT), ["swiglu"]),
        (lambda x: rope(x.view(512, 4, 128).transpose(0, 1), x[0, :128], x[1, :128]), ["rope"]),
        (lambda x: rms_norm(x, x[0]).t(), ["rms_norm"]),
        (lambda x: rms_norm((x * 2).t(), x[0]), []),
        (lambda x: swiglu(x, x).t() * 2, []),
        (lambda x: swiglu(x[:8], x[:8]), []),
        (lambda x: sinkhorn(x.view(-1, 16, 16), 9), []),
        (lambda x: sinkhorn(x.view(-1, 8, 8), 4), []),
        (lambda x: sinkhorn(x.view(-1, 8, 8), 5), ["sinkhorn"]),
        (lambda x: x.masked_fill(x[:, :1] > 0, 1), []),
    ],
)
def test_cpu_policy_leaves_what_inductor_does_better(fn, expected):
    found = pypto_ops.explain(fn, torch.zeros(512, 512))
    assert [finding.rule for finding in found.rewritten] == expected


def test_device_without_kernels_gets_no_rewrite():
    assert rules_on("meta", 1, 512) == set()


def test_npu_gets_the_rewrites_that_save_launches(npu):
    def fn(x, mask):
        h = F.linear(x, x).masked_fill(mask, 0)
        return h + 2 * h, h.double() + 2 * h.double()

    x = torch.zeros(8, 8, device=npu)
    found = pypto_ops.explain(fn, x, x > 0)
    assert [finding.rule for finding in found.rewritten] == ["axpy"]
    assert {finding.rule: finding.reason for finding in found.left} == {
        "linear": "it is already one launch on the NPU",
        "masked_fill": "it is already one launch on the NPU",
        "axpy": "there is no NPU kernel for torch.float64",
    }


def tiny_qwen3():
    config = Qwen3Config(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        initializer_range=0.2,
    )
    return Qwen3ForCausalLM(config).eval()


@torch.no_grad()
def test_unpatched_qwen3_runs_pypto_kernels(npu):
    model, tokens = tiny_qwen3(), torch.randint(32, (1, 5))
    expected = model(tokens).logits
    compiled = torch.compile(model.to(npu), backend="pypto", fullgraph=True)
    with pypto_ops.record() as calls:
        actual = compiled(tokens.to(npu)).logits
    torch.testing.assert_close(actual.cpu(), expected)
    norms = ["rms_norm"] * 3 + ["add_rms_norm"] * 2
    assert sorted(call.op for call in calls) == sorted([*norms, "rope", "rope", "swiglu"])
    assert [call for call in calls if call.fallback] == []
