"""Copies, pickles and checkpoints of patched models."""

import copy
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import pypto_ops


def through_pickle(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v4"])
def test_a_copy_is_patched_and_has_its_own_weights(family, duplicate, pair, logits, calls):
    model = pair(family)[1]
    expected = logits(model)
    other = duplicate(model)
    assert torch.equal(logits(other), expected)
    assert calls(logits, other) == calls(logits, model)
    nn.init.zeros_(other.model.layers[0].post_attention_layernorm.weight)
    assert not torch.equal(logits(other), expected)
    pypto_ops.unpatch(other)
    assert not calls(logits, other)
    assert torch.equal(logits(model), expected)
    assert calls(logits, model)


@pytest.mark.parametrize("patches_again", [False, True])
@pytest.mark.parametrize("reduces", [False, True])
def test_a_copy_of_a_class_that_was_derived_after_patching(
    reduces, patches_again, pair, logits, close
):
    models = pair()
    for model in models:

        class Doubled(type(model.model.layers[0].mlp)):
            def forward(self, x):
                return 2 * super().forward(x)

        if reduces:
            Doubled.__reduce_ex__ = lambda self, p, cls=Doubled: super(cls, self).__reduce_ex__(p)
        model.model.layers[0].mlp.__class__ = Doubled
    if patches_again:
        pypto_ops.patch(models[1])
    twin = copy.deepcopy(models[1])
    close(logits(twin), logits(models[0]))
    pypto_ops.unpatch(twin)
    assert torch.equal(logits(twin), logits(models[0]))


def test_pickles_name_one_function(pair):
    operations = pickletools.genops(pickle.dumps(pair("qwen3_moe", fused_loss=True)[1], protocol=2))
    names = {name for _, name, _ in operations if isinstance(name, str) and "pypto" in name}
    assert names == {"pypto_ops.patching.state restore", "_pypto_ops"}


# The attributes that 0.1.0 stores for a patched layer, whose persistent id is "layer". Users keep
# such pickles, so these bytes never change.
FIRST_RELEASE = (
    b"(dV_pypto_patch\ncpypto_ops.patching.state\nPatch\n(Player\n(V%b\ntI00\ntRp0\ns"
    b"V%b\ncbuiltins\ngetattr\n(g0\nV%b\ntRs."
)


@pytest.mark.parametrize(
    ("op", "family", "path", "method"),
    [
        ("attention", "llama", "self_attn", "forward"),
        ("rope", "llama", "self_attn", "forward"),
        ("rms_norm", "llama", "input_layernorm", "forward"),
        ("add_rms_norm", "llama", "", "forward"),
        ("qk_norm_rope", "qwen3", "self_attn", "forward"),
        ("gated_delta_rule", "qwen3_5", "linear_attn", "forward"),
        ("causal_conv1d", "qwen3_5", "linear_attn", "forward"),
        ("gated_rms_norm", "qwen3_5", "linear_attn.norm", "forward"),
        ("swiglu", "deepseek_v4", "mlp.experts", "_apply_gate"),
        ("mhc_pre", "deepseek_v4", "attn_hc", "forward"),
        ("mhc_post", "deepseek_v4", "", "forward"),
        ("an_op_of_a_later_release", "llama", "mlp", "forward"),
    ],
)
def test_opens_the_pickles_of_the_first_release(
    op, family, path, method, tiny, logits, calls, close
):
    model = tiny(family)
    layer, expected = model.model.layers[0].get_submodule(path), logits(model)
    before = dict(vars(layer))
    stored = FIRST_RELEASE % (op.encode(), method.encode(), method.encode())
    unpickler = pickle.Unpickler(io.BytesIO(stored))
    unpickler.persistent_load = lambda _: layer
    state = unpickler.load()
    layer.__setstate__(state)
    close(logits(model), expected)
    assert set(calls(logits, model)) == {op} - {"an_op_of_a_later_release"}
    pypto_ops.unpatch(model)
    assert vars(layer) == before


def test_opens_a_whole_model_that_the_first_release_pickled(calls, close):
    model = torch.load(Path(__file__).parent / "data" / "first_release.pt", weights_only=False)
    tokens = torch.tensor([[1, 5, 2, 7]])
    ops = {"linear", "attention", "rms_norm", "add_rms_norm", "qk_norm_rope", "swiglu"}
    assert set(calls(model, tokens)) == ops
    assert not any("forward" in vars(module) for module in model.modules())
    patched = model(tokens).logits
    pypto_ops.unpatch(model)
    assert not calls(model, tokens)
    close(patched, model(tokens).logits)


def test_opens_a_whole_model_that_the_second_release_pickled(calls, close):
    model = torch.load(Path(__file__).parent / "data" / "second_release.pt", weights_only=False)
    tokens = torch.tensor([[1, 5, 2, 7]])
    assert calls(model, tokens).keys() >= {"attention", "gated_delta_rule", "causal_conv1d"}
    assert not pypto_ops.report(model).skipped
    patched = model.train()(tokens, labels=tokens).logits
    pypto_ops.unpatch(model)
    assert not calls(model, tokens)
    close(patched, model(tokens).logits)


@pytest.mark.parametrize(("name", "linear"), [("fp8", True), ("compressed_experts", False)])
def test_opens_a_quantised_model_of_format_3(name, linear, calls, close, tmp_path):
    model, logits = torch.load(Path(__file__).parent / "data" / f"{name}.pt", weights_only=False)
    tokens = torch.tensor([[1, 5, 2, 7]])
    counts = calls(model, tokens)
    assert (counts["moe_experts"], "quantized_linear" in counts) == (1, linear)
    close(model(tokens).logits, logits)
    model.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path)
    assert b"experts.1.down_proj.weight_scale" in (tmp_path / "model.safetensors").read_bytes()
    pypto_ops.unpatch(model)
    close(model(tokens).logits, logits)


@pytest.mark.parametrize("release", ["first", "second"])
def test_an_earlier_pickle_packs_once_it_is_patched_again(release, close):
    model = torch.load(Path(__file__).parent / "data" / f"{release}_release.pt", weights_only=False)
    # The first release stored nothing for a model's outer modules.
    assert ("packed documents" in str(pypto_ops.report(model))) == (release == "first")
    pypto_ops.patch(model)
    model, tokens = through_pickle(model), torch.tensor([[1, 5, 2, 7, 3]])
    assert "packed documents" not in str(pypto_ops.report(model))
    logits = model(tokens, position_ids=torch.tensor([[0, 1, 0, 1, 2]])).logits
    close(logits[:, 2:], model(tokens[:, 2:]).logits)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_keeps_its_fused_loss(duplicate, pair, tokens, step, close):
    stock, model = pair(fused_loss=True)
    other = duplicate(model).train()
    assert other(tokens, labels=tokens).logits is None
    assert pypto_ops.report(other) == pypto_ops.report(model)
    close(step(other, tokens), step(stock, tokens))
    assert model.lm_head.weight.grad is None


def test_a_pickle_made_after_unpatch_needs_no_library(pair):
    model = pair("qwen3_moe")[1]
    pypto_ops.unpatch(model)
    assert b"pypto" not in pickle.dumps(model)


def test_checkpoint_holds_no_trace_of_the_library(pair, logits, calls, tmp_path):
    stock, patched = pair()
    for name, model in (("stock", stock), ("patched", patched)):
        model.save_pretrained(tmp_path / name)
    stock_files, patched_files = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("stock", "patched")
    )
    assert patched_files == stock_files
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "patched")
    assert not calls(logits, loaded)
