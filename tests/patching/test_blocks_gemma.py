"""Gemma's layers, and gpt-oss's attention, on `decoder_layers`."""

import copy

import pytest
import torch
import transformers

import pypto_ops

LOGITS = {"return_dict_in_generate": True, "output_logits": True}
WINDOW = {"sliding_window": 12}
PLAIN_GEMMA4 = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
PLAIN_GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
# Each model's family and settings, and the layers in each call of a step.
MODELS = {
    "gemma": ("gemma", {"hidden_act": "gelu"}, [2]),
    "gemma2": ("gemma2", WINDOW, [2]),
    "gemma3": ("gemma3", WINDOW, [2]),
    "gemma4, shared keys": ("gemma4", WINDOW, [4, 2]),
    "gemma4, keys as values": ("gemma4", WINDOW | PLAIN_GEMMA4, [6]),
    "gpt_oss": ("gpt_oss", WINDOW, [0.5, 0.5]),
}


@pytest.fixture
def models(pair):
    def make(name, **more):
        family, settings, _ = MODELS[name]
        both = pair(family, **settings | more)
        for model in both:
            for index, layer in enumerate(model.model.layers):
                if hasattr(layer, "layer_scalar"):
                    layer.layer_scalar.fill_(0.6 + 0.1 * index)
                    # Gemma 4 does not scale its scores. Large ones would magnify each rounding.
                    layer.self_attn.q_norm.weight.detach().mul_(layer.self_attn.head_dim**-0.5)
        return both

    return make


@pytest.mark.slow_when(name=["gemma", "gemma2"])
@pytest.mark.parametrize("name", MODELS)
def test_each_way_to_decode_past_the_window(name, models, padded, runs, close):
    stock, patched = models(name)
    alone = {"input_ids": padded["input_ids"][:1, :3].repeat(1, 3)}
    starts = []
    patched.model.register_forward_pre_hook(lambda *_: starts.append(len(runs)))
    for way in alone, padded, padded | {"num_beams": 2}, alone | {"prompt_lookup_num_tokens": 3}:
        starts.clear()
        ours, theirs = (m.generate(**way, **LOGITS, max_new_tokens=8) for m in (patched, stock))
        close((ours.sequences, ours.logits), (theirs.sequences, theirs.logits))
        assert runs[starts[1] :] == MODELS[name][2] * (len(starts) - 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "each_step"),
    [("gemma2", [2]), ("gemma3", [2]), ("gemma4, keys as values", [4]), ("gpt_oss", [0.5, 0.5])],
)
def test_continuous_batching_past_the_window(name, each_step, models, runs, close):
    """Gemma 4's last two layers lend their keys, so they need them gathered."""

    def outputs(model):
        found = []
        model.lm_head.register_forward_hook(
            lambda _, x, out: found.append((out.clone(), len(runs)))
        )
        model.generate_batch(
            [[5], [*range(3, 14)], [*range(20, 40)]],
            transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
            transformers.ContinuousBatchingConfig(page_size=8, num_blocks=64, max_batch_tokens=13),
            progress_bar=False,
        )
        return zip(*found[1:], strict=True)

    (theirs, _), (ours, ends) = map(outputs, models(name))
    close(ours, theirs)
    assert runs[ends[-4] :] == each_step * 3


@pytest.mark.parametrize("name", ["gemma2", "gemma4, shared keys"])
def test_half_precision_is_no_worse_than_stocks(name, models, decode, runs):
    stock, patched = models(name)
    exact = decode(stock)()
    errors = [(decode(model.bfloat16())() - exact).norm() for model in (stock, patched)]
    assert errors[1] < 2 * errors[0]
    assert runs[-len(MODELS[name][2]) :] == MODELS[name][2]


def test_a_model_that_also_sees_images(tokens, runs, close, tiny):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    text = tiny("gemma3", **WINDOW).config
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    stock = transformers.Gemma3ForConditionalGeneration(config).eval()
    pypto_ops.patch(patched := copy.deepcopy(stock))
    close(*(m.generate(tokens, max_new_tokens=6, **LOGITS).logits for m in (patched, stock)))
    assert runs == [2] * 5


@pytest.mark.parametrize(
    ("name", "part", "expected"),
    [
        ("gemma3", "0.mlp.up_proj", [0.5, 1]),
        ("gemma3", "0.post_feedforward_layernorm", [0.5, 1]),
        ("gemma3", "1.post_attention_layernorm", [1]),
        ("gemma4, shared keys", "1.self_attn.v_norm", [1, 2, 2]),
        ("gemma4, shared keys", "2.mlp", [2, 1, 2]),
        ("gemma4, shared keys", "3", [3, 1, 2]),
        ("gemma4, shared keys", "4.act_fn", [4, 1]),
        ("gemma4, shared keys", "5.per_layer_projection", [4, 1]),
    ],
)
def test_a_hook_ends_a_run(name, part, expected, models, decode, runs, close):
    stock, patched = both = models(name)
    for model in both:
        model.model.layers.get_submodule(part).register_forward_hook(lambda _, x, y: y.flip(-1))
    step = decode(patched)
    runs.clear()
    close(step(), decode(stock)())
    assert runs == expected


def test_changes_between_tokens_are_seen(models, decode, runs, close):
    def set_scalar(layer):
        layer.layer_scalar = torch.full((1,), 2.0)

    def set_vector(layer):
        layer.layer_scalar = torch.linspace(1, 2, 32)

    def drop_input(layer):
        layer.hidden_size_per_layer_input = 0

    def drop_values(layer):
        layer.self_attn.v_proj = None

    for change in set_scalar, set_vector, drop_input, drop_values:
        both = models("gemma4, shared keys")
        steps = [decode(model) for model in both]
        before = steps[1]()
        for model in both:
            change(model.model.layers[0])
        after = steps[1]()
        assert not torch.allclose(after, before)
        close(after, steps[0]())


def test_a_new_cap_is_seen_and_sdpa_still_refuses_one(models, decode, runs, close):
    both = models("gemma2")
    steps = [decode(model) for model in both]
    steps[1]()
    for model in both:
        model.model.layers[1].self_attn.attn_logit_softcapping = None
    close(steps[1](), steps[0]())
    assert runs == [2, 1, 1]
    both[1].config._attn_implementation = "sdpa"
    with pytest.raises(ValueError, match="softcap"):
        steps[1]()


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_attention_weights_are_stocks(name, models, tokens, runs, close):
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_attentions": True}
    theirs, ours = (model.generate(tokens, **options).attentions for model in models(name))
    close(ours, theirs)
    assert (len(ours[1]), runs) == (2, [])


@torch.no_grad()
def test_the_shared_keys_that_a_caller_gets_never_change(models, tokens, close):
    def shared(model):
        cache, kept = model(tokens, use_cache=True).past_key_values, []
        for _ in range(5):
            kept.append(transformers.cache_utils.KVSharingDict())
            model(tokens[:, :1], past_key_values=cache, shared_kv_states=kept[-1])
        return [dict(each) for each in kept]

    theirs, ours = map(shared, models("gemma4, shared keys"))
    assert len(ours[0]) == 2
    close(ours, theirs)


@pytest.mark.parametrize("name", ["gemma3", "gemma4, shared keys"])
@torch.no_grad()
def test_a_full_window_moves_on_in_place(name, models, tokens):
    model = models(name)[1]
    cache, places = model(tokens.repeat(1, 2), use_cache=True).past_key_values, set()
    for _ in range(4):
        model(tokens[:, :1], past_key_values=cache)
        places.add(tuple(each.keys.untyped_storage().data_ptr() for each in cache.layers[:4]))
    assert len(places) == 1
