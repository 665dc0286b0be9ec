"""Code that looks at a patched model's classes, or assigns to them, finds what stock gives."""

import copy
import functools
import inspect
import pickle
from types import MethodType
from typing import ClassVar
from unittest import mock

import peft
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


def test_a_wrapper_round_our_method_runs_once_in_an_unpatched_model(pair, logits, close):
    stock, model = pair()
    with mock.patch.object(Qwen3MLP, "forward", doubled(Qwen3MLP.forward)):
        expected = logits(stock)
    with mock.patch.object(Qwen3MLP, "forward", doubled(type(model.model.layers[0].mlp).forward)):
        close([logits(stock), logits(model)], [expected] * 2)


def test_the_report_follows_an_instances_forward_into_its_class(pair):
    model = pair(ops="swiglu")[1]
    for layer in model.model.layers:
        layer.mlp.forward = MethodType(lambda self, x: type(self).forward(self, x), layer.mlp)
    assert not pypto_ops.report(model).skipped


def test_a_norm_with_a_scalar_weight_keeps_its_answers(tiny, tokens, close):
    model = tiny("llama")
    model.model.layers[0].input_layernorm.weight = torch.nn.Parameter(torch.tensor(0.5))
    expected = generated(model, tokens)
    assert pypto_ops.patch(model).patched
    close(generated(model, tokens), expected)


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
            return self.heads["a"](x) + next(map(self.handed, [x])) @ self.read.weight

    stock, x = Tower(), torch.randn(2, 4)
    report = pypto_ops.patch(model := copy.deepcopy(stock))
    assert [e.module for e in report.patched] == [
        "first.0",
        "first.1",
        "rest.0",
        "rest.1",
        "heads.a",
    ]
    assert report.skipped == (("handed", "linear", "its parent passes it to other code"),)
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


STYLES = """
import torch
from torch import nn

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)
        self.net = nn.Sequential(nn.Tanh(), nn.Linear(4, 4))
    def forward(self, x):
        return self.net(self.a(x))
    first = property(lambda self: self.a)

def run(module, x):
    return module.a(x)

class Mine(Base):
    {}
"""


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("def forward(self, x): return self.net(getattr(self, 'a')(x))", None),
        ("def forward(self, x): return sum(part(x) for part in self.children())", None),
        ("def forward(self, x): return self.net[:2](self.first(x))", None),
        ("def forward(self, x): return self.net[1](self.a.forward(x))", None),
        ("def forward(me, x): return me.net(me.a(input=x))", None),
        ("def forward(self, x): return Base.forward(self, x)", None),
        ("def forward(self, x): return super(Mine, self).forward(x)", None),
        ("def __call__(self, x): return self.a(self.net(x))", None),
        ("def forward(self, x): return self.net(run(self, x))", "passes it to other code"),
        ("def forward(self, x): return super(type(self), self).forward(x)", "calls super(type"),
    ],
)
def test_ways_to_call_a_layer(code, why, tmp_path, calls, close):
    (path := tmp_path / "styles.py").write_text(STYLES.format(code))
    exec(compile(path.read_text(), str(path), "exec"), scope := {"__name__": "styles"})
    stock, x = scope["Mine"](), torch.randn(2, 4)
    report = pypto_ops.patch(model := copy.deepcopy(stock))
    close(model(x), stock(x))
    assert calls(model, x)["linear"] == len(report.patched) == 2 - bool(why)
    assert [why in entry.reason for entry in report.skipped] == [True] * bool(why)


def test_torchs_transformer_layer(calls):
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    assert {entry.module for entry in pypto_ops.patch(layer).patched} == {"linear1", "linear2"}
    assert calls(layer, torch.randn(3, 2, 8)) == {"linear": 2}


class Registered(nn.Module):
    kinds: ClassVar = {}

    def __init_subclass__(cls, *, kind):
        cls.kind, Registered.kinds[kind] = kind, cls

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x)


class Plain(Registered, kind="plain"):
    pass


class Remade(Registered, kind="remade"):
    def __reduce__(self):
        return Remade, ()


class Tupled(Registered, kind="tupled"):
    def __getstate__(self):
        return (vars(self),)

    def __setstate__(self, state):
        vars(self).update(state[0])


@pytest.mark.parametrize("cls", [Plain, Remade, Tupled])
def test_a_classs_own_hooks_for_subclasses_and_pickles(cls, calls):
    pypto_ops.patch(model := cls(), strict=True)
    other = pickle.loads(pickle.dumps(model))
    assert Registered.kinds[model.kind] is Registered.kinds[other.kind] is cls
    assert isinstance(cls(), type(model))
    assert calls(model, torch.ones(4)) == {"linear": 1}
    assert bool(calls(other, torch.ones(4))) == (cls is Plain)


def test_a_head_that_peft_saves_keeps_its_op(pair, logits, calls):
    model = peft.get_peft_model(pair()[1], peft.LoraConfig(modules_to_save=["lm_head"]))
    counts = calls(logits, model)
    assert (counts["linear"], counts["lora_linear"]) == (11, 4)
    assert not pypto_ops.report(model).skipped
