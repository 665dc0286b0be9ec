"""A decoded token is one call of `decoder_layers`, unless something needs a layer or its parts."""

import copy
import pickle
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import pypto_ops

OP = "decoder_layers"
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "qwen3_5"]
FAMILIES += ["mixtral", "qwen2_moe", "qwen3_moe", "qwen3_5_moe"]
LOGITS = {"return_dict_in_generate": True, "output_logits": True}


class Launches(TorchDispatchMode):
    """Lists every op that does more than make a view."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def steps_of(model):
    """Returns a list that gets the number of rows in each pass of the model."""
    rows = []
    model.model.norm.register_forward_hook(lambda _, x, out: rows.append(out.shape[:2].numel()))
    return rows


@pytest.mark.slow_unless(family=["llama", "qwen3", "qwen2_moe", "qwen3_5"])
@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_5_multimodal"])
def test_a_token_is_one_call_and_nothing_else(family, pair, padded, runs, snapshots, close):
    stock, patched = pair(family)
    inner = getattr(patched.model, "language_model", patched.model)
    between, launches = [], Launches()
    inner.rotary_emb.register_forward_hook(lambda *_: launches.names.clear())
    inner.norm.register_forward_pre_hook(lambda *_: between.append(launches.names[:]))
    with launches:
        ours = patched.generate(**padded, max_new_tokens=4, **LOGITS)
    close(ours.logits, stock.generate(**padded, max_new_tokens=4, **LOGITS).logits)
    # The first token makes room in the cache. A delta rule's tokens are counted in a tensor.
    assert between[2:] == [[OP, *["_foreach_add_"] * ("qwen3_5" in family)]] * 2
    patched.generate(**padded, max_new_tokens=2)
    assert (runs, len(snapshots)) == ([2] * 4, 2)


@pytest.mark.slow_when(way=["assistant", "beams"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("way", ["16 rows", "beams", "assistant", "lookup"])
def test_each_way_to_decode_is_one_call_a_step(way, family, pair, tiny, padded, runs, close):
    stock, patched = pair(family)
    prompt = {"input_ids": padded["input_ids"][:1].repeat(1, 2)}
    options = {
        "16 rows": {name: value.repeat(8, 1).roll(1, 0) for name, value in padded.items()},
        "beams": padded | {"num_beams": 3, "num_return_sequences": 2},
        # Nearly the same model, so that some of its guesses are kept and some are not.
        "assistant": prompt | {"assistant_model": tiny(family, rms_norm_eps=0.01)},
        "lookup": prompt | {"prompt_lookup_num_tokens": 4},
    }[way] | LOGITS
    if way == "assistant":
        settings = options["assistant_model"].generation_config
        settings.num_assistant_tokens, settings.assistant_confidence_threshold = 5, 0
    rows = steps_of(patched)
    ours, theirs = (model.generate(**options, max_new_tokens=14) for model in (patched, stock))
    close((ours.sequences, ours.logits), (theirs.sequences, theirs.logits))
    assert runs == [2] * (len(rows) - 1)
    assert max(rows[1:]) > 1


@pytest.mark.slow_when(family="mixtral")
@pytest.mark.parametrize("family", ["mistral", "mixtral"])
@pytest.mark.parametrize("window", [2, 12, 40])
@pytest.mark.parametrize("way", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_a_sliding_window_before_and_after_it_fills(way, window, family, pair, padded, runs, close):
    stock, patched = pair(family, sliding_window=window)
    inputs = padded
    if "prompt_lookup_num_tokens" in way:
        inputs = {"input_ids": padded["input_ids"][:1, :4].repeat(1, 2)}
    rows, options = steps_of(patched), inputs | way | LOGITS | {"max_new_tokens": 24}
    close(patched.generate(**options).logits, stock.generate(**options).logits)
    assert runs == [2] * (len(rows) - 1)


def test_layers_with_and_without_a_window_are_one_call(pair, tokens, runs, close):
    window = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 2}
    stock, patched = pair("qwen2", num_hidden_layers=5, **window)
    close(*(m.generate(tokens, max_new_tokens=5, **LOGITS).logits for m in (patched, stock)))
    assert runs == [5] * 4


@pytest.mark.parametrize("has_padding", [False, True])
@torch.no_grad()
def test_several_tokens_of_a_padded_batch(has_padding, pair, padded, tokens, runs, close):
    """The op has no mask for the delta rule, so padding among the new tokens takes its parts."""
    mask = nn.functional.pad(padded["attention_mask"], (0, 3), value=1)
    mask[0, -3] = not has_padding

    def go_on(model):
        cache = model(**padded, use_cache=True).past_key_values
        logits = model(tokens[:, :3], attention_mask=mask, past_key_values=cache).logits
        past = cache.layers[0]
        return logits, past.conv_states, past.recurrent_states, past.get_seq_length()

    close(*map(go_on, reversed(pair("qwen3_5"))))
    assert runs == [1 if has_padding else 2]


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_moe"])
def test_a_router_renormalises_as_its_config_says(family, renormalize, pair, decode, runs, close):
    stock, patched = pair(family, norm_topk_prob=renormalize, num_experts_per_tok=3)
    close(decode(patched)(), decode(stock)())
    assert runs == [2]


def test_biases_and_half_precision(pair, decode, runs):
    stock, patched = pair("llama", attention_bias=True, mlp_bias=True)
    exact = decode(stock)()
    errors = [(decode(model.bfloat16())() - exact).norm() for model in (stock, patched)]
    assert errors[1] < 2 * errors[0]
    assert runs == [2]


def test_another_mlp_runs_after_the_first_half(pair, decode, runs, close):
    stock, patched = pair(hidden_act="relu")
    close(decode(patched)(), decode(stock)())
    assert runs == [0.5, 0.5]


def test_released_names_do_not_bring_the_blocks(pair, decode, calls):
    _, patched = pair(ops=["linear", "attention", "rms_norm", "swiglu", "add_rms_norm"])
    assert OP not in calls(decode(patched))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_autocast_changes_nothing_for_a_model_of_its_dtype(family, pair, decode, calls):
    step = decode(pair(family)[1].bfloat16())
    expected = step()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(step(), expected)
        assert calls(step)["decoder_layers"] == 1


def test_gradients_autocast_and_many_tokens_take_the_parts(pair, tokens, calls):
    _, patched = pair()
    with torch.no_grad():
        cache = patched(tokens, use_cache=True).past_key_values
        assert calls(patched, tokens[:, :8], past_key_values=cache)[OP] == 1
        assert OP not in calls(patched, tokens, past_key_values=cache)
        with torch.autocast("cpu"):
            assert OP not in calls(patched, tokens[:, :1], past_key_values=cache)
    assert OP not in calls(patched, tokens[:, :1], past_key_values=cache)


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
    assert OP not in calls(decode(model))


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


@pytest.mark.parametrize(
    ("output", "family", "each_token"),
    [
        ("hidden_states", "qwen3", [1, 1]),
        ("hidden_states", "qwen3_5_moe", [1, 1]),
        ("router_logits", "qwen3_moe", [1, 0.5]),
        ("router_logits", "mixtral", [0.5, 0.5]),
        ("router_logits", "qwen3_5_moe", [0.5, 0.5]),
        ("attentions", "qwen3", []),
    ],
)
@pytest.mark.parametrize("by_config", [False, True])
@torch.no_grad()
def test_inner_outputs_are_stocks(by_config, output, family, each_token, pair, tokens, runs, close):
    def step(model, is_asked):
        cache = model(tokens, use_cache=True).past_key_values
        asked = {f"output_{output}": True} if is_asked else {}
        with mock.patch.dict(vars(model.config), asked if by_config else {}):
            result = model(tokens[:, :1], past_key_values=cache, **{} if by_config else asked)
        return result.logits, result.get(output)

    stock, patched = pair(family)
    for is_asked in (False, True, False, True):
        runs.clear()
        ours = step(patched, is_asked)
        close(ours, step(stock, is_asked))
        if not (by_config and output == "attentions"):
            assert (ours[1] is not None) == is_asked
            assert runs == (each_token if is_asked else [2])


def test_the_weights_of_eager_attention(pair, tokens, runs, close):
    models = pair(attn_implementation="eager")
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_attentions": True}
    theirs, ours = (model.generate(tokens, **options).attentions for model in models)
    close(ours, theirs)
    assert (len(ours[1]), runs) == (2, [])


def test_copies_and_pickles_decode_on_their_own_weights(pair, decode, runs, close):
    stock, patched = pair("qwen3_5")
    decode(patched)()
    twins = copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))
    patched.model.layers[0].input_layernorm.weight.detach().zero_()
    for twin in twins:
        close(decode(twin)(), decode(stock)())
    assert runs == [2] * 3


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_decoding_leaves_the_model_as_it_was(family, pair, decode, runs, close, tmp_path):
    def outline(model):
        places = {name: weight.data_ptr() for name, weight in model.state_dict().items()}
        return places, [(type(each), set(vars(each))) for each in model.modules()]

    stock, patched = pair(family)
    before, size = outline(patched), len(pickle.dumps(patched))
    expected = decode(patched)()
    assert outline(patched) == before
    assert len(pickle.dumps(patched)) == pytest.approx(size, abs=200)  # Its addresses vary.
    patched.save_pretrained(tmp_path)
    close(type(stock).from_pretrained(tmp_path).state_dict(), stock.state_dict(), rtol=0, atol=0)
    pypto_ops.unpatch(patched)
    assert outline(patched)[1] == outline(stock)[1]
    assert torch.equal(decode(patched)(), decode(stock)())
    close(expected, decode(stock)())
    assert runs == [2]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_the_op_reads_the_weights_where_they_lie(family, pair, decode):
    class Weights(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket.__name__ == OP:
                given.extend(weight.data_ptr() for weight in args[1])
            return func(*args, **(kwargs or {}))

    given, model = [], pair(family)[1]
    step = decode(model)
    with Weights():
        step()
    assert sorted(given) == sorted(each.data_ptr() for each in model.model.layers.parameters())
