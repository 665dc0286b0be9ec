"""Code that `patch` has read, or that an op bypasses, may change at any time."""

import contextlib
import copy
import pickle
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.activations import ACT2FN
from transformers.integrations import moe, sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen3 import modeling_qwen3
from transformers.models.qwen3_5 import modeling_qwen3_5

import pypto_ops


def scaled(function):
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (result[0] * 1.5, *result[1:]) if isinstance(result, tuple) else result * 1.5

    return wrapper


def replacing(owner, name):
    return lambda: mock.patch.object(owner, name, scaled(getattr(owner, name)))


def in_table(table, key):
    return lambda: mock.patch.dict(table._global_mapping, {key: scaled(table[key])})


def reloading(function, new):
    @contextlib.contextmanager
    def change():
        old, function.__code__ = function.__code__, new.__code__
        try:
            yield
        finally:
            function.__code__ = old

    return change


@contextlib.contextmanager
def tanh_for_silu():
    old, ACT2FN["silu"] = ACT2FN.get("silu"), nn.Tanh
    try:
        yield
    finally:
        ACT2FN["silu"] = old


def without_gate(self, x):
    return self.down_proj(self.up_proj(x))


class Halving(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result / 2 if func is F.linear else result


class Watching(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def halved_weights():
    halved = property(lambda self: self._parameters["weight"] / 2)
    return mock.patch.object(modeling_qwen3.Qwen3RMSNorm, "weight", halved, create=True)


WARPER = transformers.TopKLogitsWarper
# For each change, the model that it acts on and an op that it must stop.
CHANGES = {
    "code": ("qwen3", "swiglu", reloading(modeling_qwen3.Qwen3MLP.forward, without_gate)),
    "helper's code": ("qwen3", "rope", reloading(modeling_qwen3.rotate_half, lambda x: x)),
    "method": ("qwen3_5", "rms_norm", replacing(modeling_qwen3_5.Qwen3_5RMSNorm, "_norm")),
    "delta rule's helper": ("qwen3_5", "gated_delta_rule", replacing(modeling_qwen3_5, "l2norm")),
    "activation": ("qwen3_5", "gated_rms_norm", tanh_for_silu),
    "tensor's method": ("qwen3", "rms_norm", replacing(torch.Tensor, "mean")),
    "torch's function": ("qwen3_5", "causal_conv1d", replacing(F, "conv1d")),
    "attention's entry": ("qwen3", "attention", in_table(ALL_ATTENTION_FUNCTIONS, "sdpa")),
    "experts' entry": ("qwen3_moe", "moe_experts", in_table(moe.ALL_EXPERTS_FUNCTIONS, "auto")),
    "router's function": ("qwen3_moe", "moe_route", replacing(F, "softmax")),
    "head": ("qwen3", "linear_cross_entropy", replacing(nn.Linear, "forward")),
    "function mode": ("qwen3", "linear", Halving),
    "warper": ("qwen3", "filter_logits", replacing(WARPER, "__call__")),
    "property": ("qwen3", "decoder_layers", halved_weights),
    "cache": ("qwen3", "decoder_layers", replacing(transformers.DynamicLayer, "update")),
}  # fmt: skip


@pytest.mark.slow_when(patched_first=False)
@pytest.mark.parametrize("patched_first", [True, False], ids=["after", "before"])
@pytest.mark.parametrize(("family", "op", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_keeps_its_meaning(
    family, op, change, patched_first, pair, padded, tokens, step, calls, close
):
    def results(model):
        torch.manual_seed(0)
        options = {"max_new_tokens": 3, "do_sample": True, "top_k": 5, "output_scores": True}
        output = model.eval().generate(**padded, **options, return_dict_in_generate=True)
        return output.scores, step(model, tokens)["loss"]

    stock, model = pair(family, fused_loss=True)
    usual, counts = results(stock), calls(results, model)
    with change():
        if not patched_first:
            pypto_ops.patch(model, fused_loss=True)
        expected = results(stock)
        close(results(model), expected)
        assert not torch.allclose(expected[0][1], usual[0][1])
        # Code that was there before `patch` is read like any other, and may have formulas.
        runs = op in calls(results, model)
        assert runs == (op in {entry.op for entry in pypto_ops.report(model).patched})
        assert not (runs and patched_first)
    if patched_first:
        assert calls(results, model) == counts


def test_a_variable_of_a_closure(calls, close):
    activate = F.silu

    class Gated(nn.Module):
        def forward(self, x, y):
            return activate(x) * y

    layer, x = Gated(), torch.randn(3, 8)
    pypto_ops.patch(layer)
    assert calls(layer, x, x) == {"swiglu": 1}
    activate = F.relu
    close(layer(x, x), x.relu() * x)
    assert pypto_ops.report(layer).skipped == (("", "swiglu", "activate was replaced"),)


def test_a_module_that_is_reloaded_is_read_again(tmp_path, monkeypatch, calls, close):
    text = "import torch\nclass M(torch.nn.Module):\n def forward(self, x):\n  return x * {}\n"
    (file := tmp_path / "reloaded.py").write_text(text.format("torch.nn.functional.silu(x)"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    layer, x, scope = __import__("reloaded").M(), torch.randn(8), {}
    pypto_ops.patch(layer)
    file.write_text(text.format("torch.nn.functional.gelu(x)  # New."))
    exec(compile(file.read_text(), str(file), "exec"), scope)
    sys.modules.pop("reloaded").M.forward.__code__ = scope["M"].forward.__code__
    close(layer(x), x * F.gelu(x))
    pypto_ops.patch(layer)
    assert calls(layer, x) == {"geglu": 1}


def test_generate_batch_calls_a_replaced_attention_function(pair):
    sizes = transformers.ContinuousBatchingConfig(page_size=16, num_blocks=8, max_batch_tokens=24)
    settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)

    def text(model):
        results = model.generate_batch(
            [[5, 9, 2]], settings, copy.deepcopy(sizes), progress_bar=False
        )
        return next(iter(results.values())).generated_tokens

    stock, model = pair()
    usual = text(stock)
    for change in (CHANGES["attention's entry"][2], replacing(sdpa_attention, "pack_gqa")):
        with change():
            assert text(model) == text(stock) != usual


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = modeling_qwen3.Qwen3RMSNorm(8), nn.Linear(8, 8)

    def forward(self, x, y):
        h = x + y
        return h + self.mix(self.norm(h)), h


def test_a_sum_that_is_returned_has_its_whole_gradient(calls, close):
    stock, inputs = Residual(), torch.randn(2, 3, 8, requires_grad=True)
    pypto_ops.patch(layer := copy.deepcopy(stock))
    close(*(torch.autograd.grad(out.sum(), h) for out, h in (layer(*inputs), stock(*inputs))))
    with torch.no_grad():
        assert calls(layer, *inputs)["add_rms_norm"] == 1


def test_a_hook_that_writes_to_an_operand_in_mid_formula(pair, logits, calls, close):
    stock, model = pair()
    for each in (stock, model):
        mlp, kept = each.model.layers[0].mlp, []
        mlp.gate_proj.register_forward_hook(lambda _, x, out, kept=kept: kept.append(out))
        mlp.up_proj.register_forward_pre_hook(
            lambda *_, kept=kept: kept.pop().zero_() is None or None
        )
    close(logits(model), logits(stock))
    assert calls(logits, model)["swiglu"] == 1
    assert ("model.layers.0.mlp", "swiglu", "its up_proj has hooks") in pypto_ops.report(
        model
    ).skipped


@pytest.mark.parametrize("op", ["growing_cache", "blocks"])
@pytest.mark.parametrize("window", [None, 3])
@torch.no_grad()
def test_a_pickle_of_a_cache_has_no_token_that_stock_has_dropped(op, window, pair, tokens):
    def stored_rows(model):
        cache = model(tokens[:1, :2]).cache
        for place in range(2, 8):
            model(tokens[:1, place : place + 1], cache=cache)
        if window is None:
            cache.crop(-4)
        model(tokens[:1, 8:], cache=cache)
        keys = pickle.loads(pickle.dumps(cache)).layers[0].keys
        return torch.empty(0).set_(keys.untyped_storage()).view(-1, 16).any(1).sum()

    stock, model = pair("mistral", op, sliding_window=window)
    assert stored_rows(model) == stored_rows(stock) == 2 * (window or 5)


def test_a_formula_in_a_method_that_nothing_calls_is_not_reported(tiny, monkeypatch):
    norm = tiny("qwen3_5").model.norm
    monkeypatch.setattr(type(norm), "forward", lambda self, x: x.tanh())
    assert pypto_ops.patch(norm).skipped == (("", "rms_norm", "none of its code calls its _norm"),)


@pytest.mark.parametrize("name", ["self_attn.k_norm.weight", "self_attn.q_proj.bias"])
def test_a_vector_that_broadcasts(name, pair, tokens, close):
    logits = []
    for model in pair(attention_bias=True):
        path, _, attribute = name.rpartition(".")
        setattr(model.model.layers[1].get_submodule(path), attribute, nn.Parameter(torch.ones(1)))
        options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
        logits.append(model.generate(tokens, **options).logits)
    close(*logits)


class InPlace(Residual):
    def forward(self, x, y):
        stream = x * 2
        stream += self.mix(self.norm(stream))
        other = y * 2
        normed = self.norm(other + stream)
        other.add_(normed)
        return other


def test_a_residual_that_is_added_in_place_trains_in_16_bits(calls):
    stock, inputs = InPlace().bfloat16(), torch.randn(2, 3, 8).bfloat16().requires_grad_()
    pypto_ops.patch(layer := copy.deepcopy(stock))
    wide, (x, y) = copy.deepcopy(stock).float(), inputs.float()
    other = y * 2 + wide.norm(y * 2 + x * 2 + wide.mix(wide.norm(x * 2)))
    ours, theirs, exact = (
        torch.autograd.grad(out.square().sum(), inputs)[0].float()
        for out in (layer(*inputs), stock(*inputs), other)
    )
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm() + 2**-8 * exact.norm()
    assert calls(layer, *inputs)["rms_norm"] == 2


@pytest.mark.parametrize("change", ["mode", "hook"])
def test_checkpointing_repeats_a_layer_as_it_ran(change, pair, tokens, step, calls, close):
    gradients = []
    for model in pair():
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
        norm = model.model.layers[0].post_attention_layernorm
        with Watching() if change == "mode" else norm.register_forward_hook(lambda *_: None):
            loss = model(tokens, labels=tokens).loss
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    close(*gradients)
    assert calls(step, model, tokens)["add_rms_norm"] == 4
