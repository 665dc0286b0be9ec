"""`patch` and `unpatch`: their arguments, their report, and what they leave alone."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from expecttest import assert_expected_inline
from torch import nn

import pypto_ops


def attributes(model):
    return {name: (type(module), dict(vars(module))) for name, module in model.named_modules()}


def test_only_that_instance_changes(tiny, logits, calls):
    first = tiny()
    second = type(first)(first.config).eval()
    classes = {type(module) for module in first.modules()}
    scopes = [*classes, transformers.models.qwen3.modeling_qwen3, torch.nn.functional, first.config]
    expected = logits(second)
    before = [dict(vars(scope)) for scope in scopes]
    keys, description = list(first.state_dict()), repr(first)
    pypto_ops.patch(first)
    assert calls(logits, first)
    assert not calls(logits, second)
    assert torch.equal(logits(second), expected)
    assert [dict(vars(scope)) for scope in scopes] == before
    assert all(map(isinstance, first.modules(), map(type, second.modules())))
    assert (list(first.state_dict()), repr(first)) == (keys, description)


@pytest.mark.slow_unless(family=["qwen3", "qwen3_5_moe"])
def test_twice_equals_once_and_unpatch_restores_every_bit(family, tiny, logits, calls):
    model = tiny(family).to(torch.bfloat16)
    expected = logits(model)
    before = attributes(model)
    report, counts = pypto_ops.patch(model), calls(logits, model)
    assert pypto_ops.patch(model) == report
    assert calls(logits, model) == counts
    pypto_ops.unpatch(model)
    assert attributes(model) == before
    assert not calls(logits, model)
    assert torch.equal(logits(model), expected)


def test_unpatch_keeps_what_others_added(tiny, logits, calls):
    model, expected = tiny(), tiny()
    for each in (model, expected):
        layer = each.model.layers[0]
        layer.input_layernorm.register_forward_hook(lambda _, __, out: out * 2)
        add_hook_to_module(layer.self_attn.q_proj, ModelHook())
        if each is model:
            pypto_ops.patch(model)
        add_hook_to_module(layer.mlp, ModelHook())
        inner = layer.self_attn.o_proj.forward
        layer.self_attn.o_proj.forward = lambda x, inner=inner: inner(x) + 1
    pypto_ops.unpatch(model)
    assert not calls(logits, model)
    assert torch.equal(logits(model), logits(expected))
    assert b"pypto" not in pickle.dumps(model.model.layers[0].mlp._old_forward.__func__)
    remove_hook_from_module(model, recurse=True)
    assert not pypto_ops.patch(model).skipped
    assert calls(logits, model)["linear"] == 15


def test_a_new_choice_replaces_the_old(tiny, logits, calls):
    model = tiny()
    for ops, expected in [
        (["rope", "swiglu"], {"rope": 4, "swiglu": 2}),
        ("rms_norm", {"rms_norm": 9}),
        (iter(["linear"]), {"linear": 15}),
        ([], {}),
    ]:
        report = pypto_ops.patch(model, ops)
        assert {entry.op for entry in report.patched} == set(expected)
        assert calls(logits, model) == expected


@pytest.mark.parametrize(
    ("ops", "error", "message"),
    [
        ("rmsnorm", ValueError, "ops has the unknown name 'rmsnorm'; choose from linear"),
        (["rope", ["swiglu"]], ValueError, "ops has the unknown name"),
        (True, TypeError, "ops must be a name"),
    ],
)
def test_bad_ops_change_nothing(ops, error, message, pair):
    model = pair()[1]
    before = attributes(model)
    with pytest.raises(error, match=message):
        pypto_ops.patch(model, ops)
    assert attributes(model) == before


@pytest.mark.parametrize(
    "function", [pypto_ops.patch, pypto_ops.unpatch, pypto_ops.tune, pypto_ops.report]
)
def test_model_must_be_a_module(function):
    with pytest.raises(
        TypeError, match=r"model must be a torch\.nn\.Module( or a Trainer)?, not str"
    ):
        function("Qwen/Qwen3-0.6B")


def test_strict_raises_on_a_skip_and_changes_nothing(tiny):
    model = tiny()
    assert pypto_ops.patch(model, "rope", strict=True).patched
    model.model.layers[0].mlp.act_fn.register_forward_hook(print)
    before = attributes(model)
    with pytest.raises(
        RuntimeError, match=r"swiglu +model.layers.\*.mlp +1 +skipped: its act_fn has"
    ):
        pypto_ops.patch(model, strict=True)
    assert attributes(model) == before


def test_report_prints_as_a_table(tiny):
    model = tiny()
    model.model.layers[1].mlp.act_fn = nn.ReLU()
    assert_expected_inline(
        str(pypto_ops.patch(model, ["swiglu", "qk_norm_rope"])),
        """\
op            module                    count  result
qk_norm_rope  model.layers.*.self_attn  2      patched
swiglu        model.layers.*.mlp        1      patched
swiglu        model.layers.*.mlp        1      skipped: its act_fn is a ReLU""",
    )
    assert str(pypto_ops.patch(nn.ReLU())) == "no layer of this model can use the chosen ops"


def test_weights_may_arrive_after_patching(tiny, logits, calls, close):
    stock = tiny()
    model = copy.deepcopy(stock).to("meta")
    assert not pypto_ops.patch(model).skipped
    model.load_state_dict(stock.state_dict(), assign=True)
    model.model.rotary_emb = stock.model.rotary_emb
    close(logits(model), logits(stock))
    assert calls(logits, model)["linear"] == 15


def test_deleting_a_patched_model_frees_it_at_once(pair):
    gc.disable()
    try:
        model = pair("qwen3_5")[1]
        weights = list(map(weakref.ref, model.parameters()))
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


@pytest.mark.parametrize("ops", [None, []])
def test_pair_fails_if_patch_does_nothing(ops, pair, monkeypatch):
    claimed = pypto_ops.report(pair()[1])
    monkeypatch.setattr(pypto_ops, "patch", lambda *_, **__: claimed)
    with pytest.raises(pytest.fail.Exception, match="patch did nothing"):
        pair(ops=ops)
