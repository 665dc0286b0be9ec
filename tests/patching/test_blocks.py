"""A decoded token takes a few calls a layer, unless something needs the layer's parts."""

import copy
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import pypto_ops

ATTENTION = ["qkv_block", "attention", "output_block", "mlp_block"]
DELTA = ["delta_block", "output_block", "mlp_block"]
BLOCKS = {*ATTENTION, *DELTA} - {"attention"}


@pytest.fixture
def decode(padded):
    """A function that runs a padded prompt, and returns one that runs the next token."""

    @torch.no_grad()
    def start(model):
        cache = model(**padded, use_cache=True).past_key_values
        mask = nn.functional.pad(padded["attention_mask"], (0, 1), value=1)
        token = padded["input_ids"][:, -1:]
        return torch.no_grad()(
            lambda: model(token, attention_mask=mask, past_key_values=copy.deepcopy(cache)).logits
        )

    return start


class Launches(TorchDispatchMode):
    """Lists every op that does more than make a view."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral", "qwen3", "qwen3_5"])
def test_a_layer_is_its_blocks_and_nothing_else(family, pair, padded, close):
    stock, patched = pair(family)
    by_layer, launches = {}, Launches()
    for index, layer in enumerate(patched.model.layers):
        layer.register_forward_pre_hook(lambda *_: launches.names.clear())
        layer.register_forward_hook(lambda *_, i=index: by_layer.update({i: launches.names[:]}))
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    with launches:
        ours = patched.generate(**padded, **options)
    close(ours.logits, stock.generate(**padded, **options).logits)
    # transformers counts the delta rule's tokens in a tensor.
    first = [DELTA[0], "add_", *DELTA[1:]] if family == "qwen3_5" else ATTENTION
    assert by_layer == {0: first, 1: ATTENTION}


def test_biases_and_half_precision(pair, decode, calls):
    stock, patched = pair("llama", attention_bias=True, mlp_bias=True)
    exact = decode(stock)()
    errors = [(decode(model.bfloat16())() - exact).norm() for model in (stock, patched)]
    assert errors[1] < 2 * errors[0]
    assert calls(decode(patched))["mlp_block"] == 2


def test_another_mlp_runs_after_the_blocks_of_attention(pair, decode, calls, close):
    stock, patched = pair(hidden_act="gelu")
    close(decode(patched)(), decode(stock)())
    assert BLOCKS & set(calls(decode(patched))) == {"qkv_block", "output_block"}


def test_released_names_do_not_bring_the_blocks(pair, decode, calls):
    _, patched = pair(ops=["linear", "attention", "rms_norm", "swiglu", "add_rms_norm"])
    assert not BLOCKS & set(calls(decode(patched)))


def test_gradients_autocast_and_many_tokens_take_the_parts(pair, tokens, calls):
    _, patched = pair()
    with torch.no_grad():
        cache = patched(tokens, use_cache=True).past_key_values
        assert calls(patched, tokens[:, :8], past_key_values=cache)["qkv_block"] == 2
        assert not BLOCKS & set(calls(patched, tokens, past_key_values=cache))
        with torch.autocast("cpu"):
            assert not BLOCKS & set(calls(patched, tokens[:, :1], past_key_values=cache))
    assert not BLOCKS & set(calls(patched, tokens[:, :1], past_key_values=cache))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_hook_on_any_part_keeps_its_meaning(family, pair, decode, close):
    def doubled(module, args, out):
        return (2 * out[0], *out[1:]) if isinstance(out, tuple) else 2 * out

    models = pair(family)
    steps = list(map(decode, models))
    for name, _ in models[0].model.layers[0].named_modules():
        parts = (model.model.layers[0].get_submodule(name) for model in models)
        handles = [part.register_forward_hook(doubled) for part in parts]
        close(steps[1](), steps[0]())
        for handle in handles:
            handle.remove()


def wrap(model, name):
    model.model.layers[0].set_submodule(
        name, nn.Sequential(model.model.layers[0].get_submodule(name), nn.Tanh())
    )


CHANGES = {
    "adapter": lambda model: wrap(model, "self_attn.v_proj"),
    "mlp adapter": lambda model: wrap(model, "mlp.up_proj"),
    "activation": lambda model: wrap(model, "mlp.act_fn"),
    "head norm": lambda model: wrap(model, "self_attn.k_norm"),
    "eps": lambda model: setattr(model.model.layers[0].self_attn.q_norm, "variance_epsilon", 0.5),
    "scaling": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.7),
    "eager": lambda model: model.set_attn_implementation("eager"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_before_or_after_patching_keeps_its_meaning(change, pair, decode, close):
    stock, patched = pair()
    change(stock)
    change(patched)
    expected = decode(stock)()
    close(decode(patched)(), expected)
    pypto_ops.patch(patched)
    close(decode(patched)(), expected)


def test_a_replaced_helper_is_called(pair, decode, close, monkeypatch):
    stock, patched = pair()
    modelling = sys.modules[type(stock).__module__]
    monkeypatch.setattr(modelling, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, -k))
    close(decode(patched)(), decode(stock)())


def test_a_layer_with_other_maths_is_left(tiny, decode, calls):
    model = tiny()
    for layer in model.model.layers:

        class Scaled(type(layer.self_attn)):
            def forward(self, *args, **kwargs):
                return super().forward(*args, **kwargs)[0] / 2, None

        layer.self_attn.__class__ = Scaled
    assert "blocks" not in {entry.op for entry in pypto_ops.patch(model).patched}
    assert not BLOCKS & set(calls(decode(model)))


def test_an_mlp_that_leaves_out_a_bias(tiny, decode, close):
    class Unbiased(nn.Module):
        def forward(self, x):
            up = nn.functional.linear(x, self.up_proj.weight)
            return self.down_proj(self.act_fn(self.gate_proj(x)) * up)

    model = tiny("llama", mlp_bias=True)
    model.model.layers[0].mlp.__class__ = Unbiased
    expected = decode(model)()
    pypto_ops.patch(model)
    close(decode(model)(), expected)


def test_attention_with_a_call_of_its_own(tiny, decode, close):
    model = tiny()

    class Halved(type(model.model.layers[0].self_attn)):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs)[0] / 2, None

    model.model.layers[0].self_attn.__class__ = Halved
    expected = decode(model)()
    pypto_ops.patch(model)
    close(decode(model)(), expected)


def test_the_report_says_why_if_the_blocks_were_named(tiny):
    model = tiny()
    model.model.layers[1].self_attn.register_forward_hook(lambda *_: None)
    assert not pypto_ops.patch(model).skipped
    report = pypto_ops.patch(model, "blocks")
    assert report.skipped == (("model.layers.1", "blocks", "its self_attn has hooks"),)


def test_asking_for_hidden_states_does_not_end_the_blocks(pair, tokens, decode, calls, close):
    stock, patched = pair()
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_hidden_states": True}
    close(*(model.generate(tokens, **options).hidden_states for model in (patched, stock)))
    assert calls(decode(patched))["qkv_block"] == 2


def test_copies_and_pickles_decode_on_their_own_weights(pair, decode, calls, close):
    stock, patched = pair("qwen3_5")
    twins = copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))
    patched.model.layers[0].input_layernorm.weight.detach().zero_()
    for twin in twins:
        assert set(calls(decode(twin))) >= BLOCKS
        close(decode(twin)(), decode(stock)())
