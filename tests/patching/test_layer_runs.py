"""What was found out about a decoder layer for one token never outlives a change to it.

A like layer's checks stand for its shared code, so most changes here are to a later layer.
"""

import contextlib
import copy
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import pypto_ops
from pypto_ops.patching.transformers.decoding import layer_memos, layer_runs

LINEAR, FULL = "linear_attention", "full_attention"
# Layer 2 has the same kind as layer 0 in each of these, and so has layer 3 as layer 1.
DEEP = {
    "qwen3": {},
    "mixtral": {},
    "qwen2_moe": {},
    "qwen3_5": {"layer_types": [LINEAR, FULL, LINEAR, FULL, LINEAR]},
    "qwen3_5_moe": {"layer_types": [LINEAR, FULL, LINEAR, FULL, LINEAR]},
}
WHOLE, ALONE, HALF, PARTS = [5], [2, 1, 2], [2, 0.5, 2], [2, 2]


@pytest.fixture
def deep(pair):
    return lambda family="qwen3": pair(family, num_hidden_layers=5, **DEEP[family])


@pytest.fixture
def check(runs, close):
    """Compares a step of two models twice, and returns the patched one's runs in the second."""

    def compare(steps):
        expected = steps[0]()
        for _ in range(2):
            runs.clear()
            close(steps[1](), expected)
        return runs[:]

    return compare


def doubled(module, args, out):
    return (2 * out[0], *out[1:]) if isinstance(out, tuple) else 2 * out


@pytest.mark.slow_when(family="qwen3_5_moe")
@pytest.mark.parametrize(
    ("family", "index"), [("qwen3", 0), ("qwen3", 2), ("qwen3_5_moe", 2), ("qwen3_5_moe", 3)]
)
def test_a_hook_on_any_part_ends_a_run_until_it_is_removed(family, index, deep, decode, check):
    models = deep(family)
    steps = list(map(decode, models))
    for name, _ in models[0].model.layers[index].named_modules():
        assert check(steps) == WHOLE
        parts = (model.model.layers[index].get_submodule(name) for model in models)
        handles = [part.register_forward_hook(doubled) for part in parts]
        own = 1 if not name else 0.5 if name.startswith(("mlp", "post")) else 0
        expected = [size for size in (index, own, 4 - index) if size]
        assert check(steps) == expected, name
        for handle in handles:
            handle.remove()


def owner(layer, path):
    parent, _, name = path.rpartition(".")
    return layer.get_submodule(parent), name


def setting(path, value):
    return lambda layer: mock.patch.object(*owner(layer, path), value, create=True)


@contextlib.contextmanager
def replaced(holder, name, new):
    old = getattr(holder, name)
    setattr(holder, name, new(old))
    yield
    setattr(holder, name, old)


def wrapped(path):
    return lambda layer: replaced(*owner(layer, path), lambda old: nn.Sequential(old, nn.Tanh()))


def new_weight(path, new=lambda old: old.flip(0)):
    return lambda layer: replaced(*owner(layer, path), lambda old: nn.Parameter(new(old)))


def new_data(path, new=lambda old: old.flip(0)):
    return lambda layer: replaced(layer.get_parameter(path), "data", new)


def shortened(weight):
    """Stock code broadcasts it."""
    return weight[:1]


def by_columns(weight):
    return 2 * weight.T.contiguous().T


def new_bias(layer):
    return replaced(layer.self_attn.o_proj, "bias", lambda _: nn.Parameter(torch.arange(32.0)))


def subclassed(path):
    def new(cls):
        return type("Own", (cls,), {"forward": lambda *a, **k: cls.forward(*a, **k) * 2})

    return lambda layer: replaced(layer.get_submodule(path), "__class__", new)


def own_forward(path):
    def change(layer):
        forward = (part := layer.get_submodule(path)).forward
        return mock.patch.dict(vars(part), forward=lambda *a, **k: 2 * forward(*a, **k))

    return change


def property_of(path, value):
    def change(layer):
        part, name = owner(layer, path)
        stock = pypto_ops.patching.classes.stock_class(part)
        return mock.patch.object(stock, name, property(lambda _: value), create=True)

    return change


def pre_hook(layer):
    return layer.register_forward_pre_hook(lambda _, args: (args[0] / 2,))


def every_module(layer):
    def hook(module, args, out):
        return 2 * out if module is layer.mlp.up_proj else None

    return nn.modules.module.register_module_forward_hook(hook)


def training(layer):
    """Dropping every weight of attention leaves nothing to chance."""
    return mock.patch.dict(vars(layer.self_attn), training=True, attention_dropout=1.0)


# For each change to layer 2: the family, and the runs that a token then takes.
CHANGES = {
    "weight": ("qwen3", new_weight("self_attn.k_proj.weight"), WHOLE),
    "data": ("qwen3", new_data("mlp.down_proj.weight"), WHOLE),
    "strides": ("qwen3", new_data("mlp.up_proj.weight", by_columns), WHOLE),
    "transposed": ("qwen3", new_weight("self_attn.q_proj.weight", by_columns), PARTS),
    "mlp transposed": ("qwen3", new_weight("mlp.up_proj.weight", by_columns), HALF),
    "broadcast weight": ("qwen3", new_weight("input_layernorm.weight", shortened), PARTS),
    "broadcast data": ("qwen3", new_data("self_attn.q_norm.weight", shortened), PARTS),
    "broadcast mlp data": ("qwen3", new_data("post_attention_layernorm.weight", shortened), HALF),
    "data's dtype": ("qwen3", new_data("input_layernorm.weight", lambda w: (2 * w).half()), PARTS),
    "bias": ("qwen3", new_bias, WHOLE),
    "adapter": ("qwen3", wrapped("self_attn.v_proj"), PARTS),
    "mlp adapter": ("qwen3", wrapped("mlp.up_proj"), HALF),
    "activation": ("qwen3", wrapped("mlp.act_fn"), HALF),
    "head norm": ("qwen3", wrapped("self_attn.k_norm"), PARTS),
    "class": ("qwen3", subclassed("self_attn.v_proj"), PARTS),
    "own forward": ("qwen3", own_forward("mlp"), HALF),
    "layer's forward": ("qwen3", own_forward(""), ALONE),
    "pre-hook": ("qwen3", pre_hook, ALONE),
    "global hook": ("qwen3", every_module, []),
    "eps": ("qwen3", setting("self_attn.q_norm.variance_epsilon", 0.5), PARTS),
    "mlp's eps": ("qwen3", setting("post_attention_layernorm.variance_epsilon", 0.5), HALF),
    "scaling": ("qwen3", setting("self_attn.scaling", 0.7), ALONE),
    "scaling as a property": ("qwen3", property_of("self_attn.scaling", 0.7), []),
    "dropout": ("qwen3", training, PARTS),
    "top_k": ("mixtral", setting("mlp.gate.top_k", 1), ALONE),
    "top_k as a property": ("mixtral", property_of("mlp.gate.top_k", 1), [0.5] * 5),
    "renormalise": ("qwen2_moe", setting("mlp.gate.norm_topk_prob", True), ALONE),
    "router": ("mixtral", new_data("mlp.gate.weight"), WHOLE),
    "experts": ("qwen2_moe", new_weight("mlp.experts.down_proj"), WHOLE),
    "experts' activation": ("mixtral", wrapped("mlp.experts.act_fn"), HALF),
    "shared expert": ("qwen2_moe", wrapped("mlp.shared_expert.up_proj"), HALF),
    "its gate": ("qwen2_moe", wrapped("mlp.shared_expert_gate"), HALF),
    "decay": ("qwen3_5", new_data("linear_attn.A_log", lambda w: w - 3), WHOLE),
    "taps": ("qwen3_5", new_weight("linear_attn.conv1d.weight"), WHOLE),
    "taps' activation": ("qwen3_5", setting("linear_attn.activation", "relu"), PARTS),
}  # fmt: skip


@pytest.mark.parametrize(("family", "change", "expected"), CHANGES.values(), ids=CHANGES)
def test_a_change_between_tokens_keeps_its_meaning(family, change, expected, deep, decode, check):
    models = deep(family)
    steps = list(map(decode, models))
    usual = steps[0]()
    assert check(steps) == WHOLE
    with change(models[0].model.layers[2]), change(models[1].model.layers[2]):
        assert not torch.allclose(steps[0](), usual)
        assert check(steps) == expected
    assert check(steps) == WHOLE


@pytest.mark.parametrize("name", ["adapter", "mlp adapter", "activation", "head norm", "eps"])
def test_a_change_before_patching_keeps_its_meaning(name, deep, decode, check):
    family, change, expected = CHANGES[name]
    models = deep(family)
    with change(models[0].model.layers[2]), change(models[1].model.layers[2]):
        pypto_ops.patch(models[1])
        assert check(list(map(decode, models))) == expected


def test_a_changed_config_or_list_of_layers(deep, decode, check):
    models = deep()
    steps = list(map(decode, models))

    def after(change):
        for model in models:
            change(model)
        return check(steps)

    assert check(steps) == WHOLE
    assert after(lambda model: model.set_attn_implementation("eager")) == []
    assert after(lambda model: model.set_attn_implementation("sdpa")) == WHOLE
    assert after(lambda model: setattr(model.config, "num_hidden_layers", 4)) == [4]
    assert after(lambda model: model.model.layers.insert(1, model.model.layers.pop(3))) == [4]
    # Two layers now write to one layer of the cache, which the mask of the second does not expect.
    for model in models:
        model.model.layers[2].self_attn.layer_idx = 0
    for step in steps:
        with pytest.raises(RuntimeError, match=r"mask|size"):
            step()


@torch.no_grad()
def test_a_layer_that_is_used_twice(deep, tokens, runs, close):
    def step(model):
        cache = model(tokens, use_cache=True).past_key_values
        model.model.layers[3] = model.model.layers[1]
        return model(tokens[:, :1], past_key_values=cache).logits, cache.layers[1].keys

    close(*map(step, reversed(deep())))
    assert runs == [3, 2]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_another_dtype(family, deep, decode, check, runs):
    models = deep(family)
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float32):
        for model in models:
            model.to(dtype).set_experts_implementation("eager")
        steps = list(map(decode, models))
        runs.clear()
        assert steps[1]().dtype == dtype
        assert runs == WHOLE
        if dtype != torch.bfloat16:
            check(steps)


@pytest.mark.parametrize(("target", "expected"), [("q_proj", PARTS), ("up_proj", HALF)])
def test_lora_is_added_and_merged(target, expected, deep, decode, check):
    models, wrappers = deep(), []
    steps = list(map(decode, models))
    assert check(steps) == WHOLE
    usual = steps[0]()
    for model in models:
        torch.manual_seed(0)
        config = LoraConfig(target_modules=[target], layers_to_transform=2, init_lora_weights=False)
        wrappers.append(get_peft_model(model, config))
    assert not torch.allclose(steps[0](), usual)
    assert check(steps) == expected
    for wrapper in wrappers:
        wrapper.merge_and_unload()
    assert check(steps) == WHOLE


def test_a_hook_that_changes_a_later_layer(deep, decode, check):
    models = deep()
    steps = list(map(decode, models))
    assert check(steps) == WHOLE
    for model in models:
        layers = model.model.layers
        first, later = layers[1].mlp, layers[3].self_attn
        first.register_forward_hook(lambda *_, later=later: setattr(later, "scaling", 0.7))
        layers[4].register_forward_hook(lambda *_, later=later: setattr(later, "scaling", 0.25))
    assert check(steps) == [1, 0.5, 1, 1, 1]


def test_a_hook_that_changes_the_types_of_later_layers(deep, decode, check):
    def giving(count, config):
        return lambda *_: setattr(config, "layer_types", [FULL] * count)

    models = deep()
    steps = list(map(decode, models))
    for model in models:
        model.register_forward_pre_hook(giving(2, model.config))
        model.model.layers[1].register_forward_hook(giving(5, model.config))
    assert check(steps) == [1, 1, 3]


def test_a_change_by_another_thread_while_a_layer_is_looked_at(deep, decode, check, monkeypatch):
    models, take = deep(), layer_memos.Snapshot
    steps = list(map(decode, models))

    def late(layer, weights):
        if layer is models[1].model.layers[2] and not layer.mlp._forward_hooks:
            for model in models:
                model.model.layers[2].mlp.register_forward_hook(doubled)
        return take(layer, weights)

    monkeypatch.setattr(layer_memos, "Snapshot", late)
    steps[1]()
    assert check(steps) == HALF


def in_half(cache):
    """New values, since rounding would magnify the last bits in which two models' own differ."""
    shape = cache.layers[3].values.shape
    cache.layers[3].values = torch.arange(shape.numel()).view(shape).sin().half()


def strided(cache):
    for name in ("keys", "values"):
        setattr(cache.layers[3], name, getattr(cache.layers[3], name).mT.contiguous().mT)
    for states in (getattr(cache.layers[2], f"{name}_states") for name in ("conv", "recurrent")):
        states[0] = states[0].mT.contiguous().mT


def own_update(name):
    def change(cache):
        update = getattr(cache.layers[2], name)
        setattr(cache.layers[2], name, lambda x, *args, **kwargs: update(2 * x, *args, **kwargs))

    return change


CACHES = {
    "reordered": (lambda cache: cache.reorder_cache(torch.tensor([1, 1])), WHOLE),
    "strided": (strided, WHOLE),
    "another dtype": (in_half, [1, 1, 1, 1]),
    "recording": (lambda cache: cache.activate_past_recording(recurrent_states_to_keep=2), WHOLE),
    "own update of the state": (own_update("update_recurrent_state"), PARTS),
    "own update of the convolution": (own_update("update_conv_state"), PARTS),
}


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("change", "expected"), CACHES.values(), ids=CACHES)
@torch.no_grad()
def test_a_changed_cache(change, expected, count, deep, tokens, runs, close):
    def steps(model):
        cache = model(tokens, use_cache=True).past_key_values
        model(tokens[:, :1], past_key_values=cache)
        change(cache)
        return [model(tokens[:, i : i + count], past_key_values=cache).logits for i in (1, 2)]

    close(*map(steps, reversed(deep("qwen3_5"))))
    assert runs[1 : 1 + len(expected)] == expected


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("window", [None, 4])
@torch.no_grad()
def test_a_call_that_fails_leaves_the_cache_as_it_was(window, error, pair, tokens, close):
    def steps(model, fails):
        cache = model(tokens, use_cache=True).past_key_values
        for token in tokens[:, :2].split(1, 1):
            if fails:
                with mock.patch.object(layer_runs, "_OP", side_effect=error), pytest.raises(error):
                    model(token, past_key_values=cache)
            logits = model(token, past_key_values=cache).logits
        return logits, cache.get_seq_length(), cache.layers[1].keys

    stock, patched = pair("mistral", sliding_window=window)
    close(steps(patched, True), steps(stock, False))


@pytest.mark.parametrize("kept", [2, 4])
@pytest.mark.parametrize("dropped", [0, 1, 2])
@torch.no_grad()
def test_a_delta_rule_is_rolled_back_and_then_reset(dropped, kept, pair, tokens, runs, close):
    def steps(model):
        cache = model(tokens[:, :2], use_cache=True).past_key_values
        cache.activate_past_recording(recurrent_states_to_keep=kept)
        found = []
        for pieces in ([4], [1, 1], [2, 3], [2]):
            for piece in tokens[:, : sum(pieces)].split(pieces, 1):
                found.append(model(piece, past_key_values=cache).logits)
            past = cache.layers[0]
            found += copy.deepcopy((past.recurrent_states_history, past.conv_states))
            cache.crop(-dropped)
        found.append(past.get_seq_length().clone())
        cache.reset()
        return found, [model(x, past_key_values=cache).logits for x in tokens.split([8, 1], 1)]

    close(*map(steps, reversed(pair("qwen3_5"))))
    assert runs == [2] * 7


def test_a_model_in_training_mode_with_checkpointing(deep, decode, check):
    models = deep()
    for model in models:
        model.train().gradient_checkpointing_enable()
    assert check(list(map(decode, models))) == WHOLE


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_inference_mode(family, deep, tokens, runs):
    stock, patched = deep(family)
    with torch.inference_mode():
        twin = copy.deepcopy(patched)
        ours = [model.generate(tokens, max_new_tokens=3) for model in (patched, twin)]
    ours.append(patched.generate(tokens, max_new_tokens=3))
    assert all(torch.equal(each, stock.generate(tokens, max_new_tokens=3)) for each in ours)
    assert runs == WHOLE * 6


def test_threads_share_a_model(deep, tokens, runs, close):
    """Some ask for hidden states, for which transformers adds hooks while the others decode."""

    def generate(model, index):
        options = {"output_logits": True, "output_hidden_states": index % 2 == 1}
        prompt = tokens.roll(index, 1)[:, index:]
        out = model.generate(prompt, max_new_tokens=8, return_dict_in_generate=True, **options)
        return out.logits, out.hidden_states

    stock, patched = deep("qwen3_5")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            ours = list(pool.map(generate, [patched] * 4, range(4)))
    finally:
        sys.setswitchinterval(interval)
    close(ours, [generate(stock, index) for index in range(4)])
    assert sum(runs) == 4 * 7 * 5
    assert 5 in runs


@pytest.mark.slow
def test_compiled_code_takes_the_parts(deep, decode, check, tokens, runs, close):
    models = deep()
    steps = list(map(decode, models))
    assert check(steps) == WHOLE
    models[1].model.layers[2].compile(backend="eager")
    assert check(steps) == PARTS
    whole = deep()[1]
    step = decode(whole)
    step()
    whole.compile(backend="eager", fullgraph=True)
    assert check([steps[0], step]) == []


@contextlib.contextmanager
def without_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
@torch.no_grad()
def test_nothing_is_kept_alive(family, pair, tokens, runs):
    def step():
        return model(tokens[:, :1], past_key_values=cache)

    model = pair(family)[1]
    cache = model(tokens, use_cache=True).past_key_values
    step()
    with without_collector():
        remembered = len(layer_memos.MEMOS)
        step()
        attention = model.model.layers[1].self_attn
        old = [weakref.ref(each) for each in (attention.q_proj.weight, attention.k_proj)]
        attention.q_proj.weight = nn.Parameter(attention.q_proj.weight.clone())
        attention.k_proj = copy.deepcopy(attention.k_proj)
        assert [each() for each in old] == [None, None]
        old = [weakref.ref(cache.layers[1].keys)]
        old += map(weakref.ref, (cache, *cache.layers, *model.modules(), *model.parameters()))
        del attention
        model = cache = None
        assert not any(each() is not None for each in old)
        assert len(layer_memos.MEMOS) == remembered - 2
    assert runs == [2, 2]


def test_a_layer_that_refers_to_its_model_is_collected(pair, decode, runs):
    model = pair()[1]
    model.model.layers[1].parents = [model]
    decode(model)()
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert (alive(), runs) == (None, [2])
