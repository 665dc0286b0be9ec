"""Code that looks at a patched model's classes, or assigns to them, finds what stock gives."""

import copy
import functools
import inspect
import pickle
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers.models.qwen3 import modeling_qwen3
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP, Qwen3RMSNorm

import pypto_ops


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def generated(model, tokens):
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(tokens, **options).logits


def test_torchs_layers_keep_their_class_and_every_other_class_has_one_subclass(tiny):
    model = tiny("qwen3_5")
    model.model.layers[1].mlp.act_fn = nn.ReLU()  # So it has another plan than its sibling.
    before = list(map(type, model.modules()))
    pypto_ops.patch(model)
    pairs = {(id(stock), id(type(m))) for stock, m in zip(before, model.modules(), strict=True)}
    assert len(pairs) == len(set(before))
    for stock, module in zip(before, model.modules(), strict=True):
        assert type(module) == stock  # noqa: E721
        assert type(module) is stock or not stock.__module__.startswith("torch.")


@pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated", "ignore:torch.quantize")
def test_quantize_dynamic(pair, logits):
    stock, model = (torch.ao.quantization.quantize_dynamic(each) for each in pair(ops="linear"))
    assert not any(isinstance(module, nn.Linear) for module in model.modules())
    assert torch.equal(logits(model), logits(stock))


def test_the_subclass_makes_stock_instances_and_pickles_as_the_stock_class(pair):
    cls = type(pair()[1].model.norm)
    assert cls is not Qwen3RMSNorm
    assert type(cls(4)) is pickle.loads(pickle.dumps(cls)) is Qwen3RMSNorm


def test_a_method_shows_the_stock_source(pair):
    stock, model = (each.model.layers[0] for each in pair())
    assert inspect.getsource(model.forward) == inspect.getsource(stock.forward)


@pytest.mark.parametrize("reads", ["subclass", "stock"])
@pytest.mark.parametrize("writes", ["subclass", "stock"])
def test_a_wrapper_round_the_classs_method(reads, writes, pair, tokens, calls, close):
    stock, model = pair()
    classes, original = (
        {"subclass": type(model.model.layers[0].mlp), "stock": Qwen3MLP},
        Qwen3MLP.forward,
    )
    before = calls(generated, model, tokens)
    with mock.patch.object(Qwen3MLP, "forward", doubled(doubled(original))):
        expected = generated(stock, tokens)
    try:
        for _ in range(2):
            classes[writes].forward = doubled(classes[reads].forward)
            pypto_ops.report(model)
        close([generated(model, tokens), generated(stock, tokens)], [expected] * 2)
        runs = "swiglu" in calls(generated, model, tokens)
        assert runs == ("swiglu" in {entry.op for entry in pypto_ops.report(model).patched})
    finally:
        Qwen3MLP.forward = original
    assert calls(generated, model, tokens) == before


@pytest.mark.parametrize("name", ["forward", "extra_repr"])
def test_mock_puts_the_stock_method_back(name, pair, logits, calls):
    model, members = pair()[1], dict(vars(Qwen3RMSNorm))
    counts = calls(logits, model)
    with mock.patch.object(type(model.model.norm), name, lambda self, *args: args):
        assert getattr(Qwen3RMSNorm(4), name)() == getattr(model.model.norm, name)() == ()
    assert dict(vars(Qwen3RMSNorm)) == members
    assert calls(logits, model) == counts


def test_a_model_that_nobody_patched_keeps_its_checkpointing(pair, tokens, step):
    runs = []
    for model in pair():
        model.gradient_checkpointing_enable()
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_, m=model: runs.append(m))
        step(model, tokens)
        assert runs.count(model) == 2
    assert type(runs[0].model.layers[0]) is modeling_qwen3.Qwen3DecoderLayer


def test_a_subclass_that_calls_its_base_keeps_the_ops(tiny, logits, calls, close):
    class Tempered(modeling_qwen3.Qwen3ForCausalLM):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = output.logits / 2
            return output

    stock = tiny()
    stock.__class__ = Tempered
    pypto_ops.patch(model := copy.deepcopy(stock), strict=True)
    assert calls(logits, model)["linear"] == 15
    close(logits(model), logits(stock))


def test_layers_in_containers(calls, close):
    class Tower(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Sequential(nn.Linear(4, 4), nn.RMSNorm(4))
            self.rest = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
            self.heads = nn.ModuleDict({"a": nn.Linear(4, 4)})
            self.handed, self.read = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            x = self.first(x)
            for layer in self.rest:
                x = layer(x)
            return self.heads["a"](x) + nn.Sequential(self.handed)(x) @ self.read.weight

    stock, x = Tower(), torch.randn(2, 4)
    report = pypto_ops.patch(model := copy.deepcopy(stock))
    assert [e.module for e in report.patched] == [
        "first.0",
        "first.1",
        "rest.0",
        "rest.1",
        "heads.a",
    ]
    assert report.skipped == (("handed", "linear", "its parent hands it to other code"),)
    assert calls(model, x) == {"linear": 4, "rms_norm": 1}
    close(model(x), stock(x))
    model.first[1].register_forward_hook(lambda *_: None)
    pypto_ops.unpatch(model.rest[0])
    assert calls(model, x) == {"linear": 3, "rms_norm": 1}


@pytest.mark.parametrize("family", ["BertModel", "GPT2LMHeadModel"])
def test_strict_does_not_ask_for_ops_that_a_model_has_no_use_for(family):
    cls = getattr(transformers, family)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 32}
    report = pypto_ops.patch(cls(cls.config_class(**sizes)), strict=True)
    assert {"attention", "linear"} <= {entry.op for entry in report.patched}
