"""A dynamic cache grows in place, and nobody who holds a part of it can tell."""

import copy
import io
import itertools
import pickle

import pytest
import torch
from transformers import DynamicCache

from pypto_ops import policy

SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}


@pytest.fixture(params=["growing_cache", "blocks"])
def models(request, pair):
    """Makes a stock model, and one whose cache grows in either of the two ways."""
    with torch.no_grad():
        yield lambda family="qwen3", **settings: pair(family, request.param, **settings)


def feed(model, cache, tokens):
    """Returns the logits of one step for each token."""
    steps = [model(token, past_key_values=cache).logits for token in tokens.split(1, dim=1)]
    return torch.cat(steps, 1)


def started(model, tokens):
    """A cache that has decoded, and so has room."""
    cache = model(tokens[:, :3], use_cache=True).past_key_values
    feed(model, cache, tokens[:, 3:5])
    return cache


def contents(cache):
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def places(cache):
    return [tensor.untyped_storage().data_ptr() for tensor in contents(cache)]


@pytest.mark.parametrize("settings", [{}, SLIDING], ids=["full", "sliding"])
def test_generate_seldom_copies_the_cache(models, settings, tokens, close):
    stock, patched = models(**settings)
    cache, seen = DynamicCache(config=patched.config), []
    patched.lm_head.register_forward_hook(lambda *_: seen.append(places(cache)))
    options = {"max_new_tokens": 30, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (
        patched.generate(tokens, past_key_values=cache, **options),
        stock.generate(tokens, **options),
    )
    close(ours.logits, theirs.logits)
    close(contents(cache), contents(theirs.past_key_values))
    assert sum(before != after for before, after in itertools.pairwise(seen)) <= 5


@pytest.mark.parametrize("settings", [{}, SLIDING], ids=["full", "sliding"])
@pytest.mark.parametrize("way", ["beams", "assistant", "lookup"])
def test_searches_that_reorder_or_roll_back(models, way, settings, tiny, tokens):
    stock, patched = models(**settings)
    prompt = tokens[:1].repeat(1, 2)
    options = {
        "beams": {"num_beams": 3, "num_return_sequences": 2},
        "assistant": {"assistant_model": tiny(num_hidden_layers=1)},
        "lookup": {"prompt_lookup_num_tokens": 3},
    }[way] | {"max_new_tokens": 8}
    assert torch.equal(patched.generate(prompt, **options), stock.generate(prompt, **options))


def test_a_cropped_cache_goes_on_in_place(models, tokens, close):
    stock, patched = models()
    theirs, ours = started(stock, tokens), started(patched, tokens)
    before = places(ours)
    for cache in (theirs, ours):
        cache.crop(-2)
    close(feed(patched, ours, tokens[:, 5:]), feed(stock, theirs, tokens[:, 5:]))
    assert places(ours) == before


@torch.no_grad()
def test_layers_that_an_npu_runs_in_parts_grow_in_place(npu, pair, tokens, runs, monkeypatch):
    monkeypatch.setattr(policy, "layers_win", lambda *_: False)
    monkeypatch.setattr(policy, "why_off_on_npu", lambda *_: policy.NEVER)
    model, tokens = pair()[1].to(npu), tokens.to(npu)
    cache = started(model, tokens)
    before = places(cache)
    feed(model, cache, tokens[:, 5:6])
    assert (places(cache), runs) == (before, [])


TAKINGS = {
    "itself": lambda keys: keys,
    "view": lambda keys: keys[:, :, -1],
    "detached": lambda keys: keys.detach(),
    "numpy": lambda keys: keys.numpy(),
}


@pytest.mark.parametrize("take", TAKINGS.values(), ids=TAKINGS)
def test_what_was_taken_never_changes(models, take, tokens):
    _, patched = models()
    prefilled = patched(tokens[:, :5], use_cache=True).past_key_values
    for cache in (prefilled, started(patched, tokens)):
        taken = take(cache.layers[0].keys)
        before = copy.deepcopy(taken)
        cache.crop(-2)
        feed(patched, cache, tokens[:, 6:])
        cache.layers[0].keys.zero_()
        assert (taken == before).all()


def test_what_autograd_has_saved_never_changes(models, tokens):
    _, patched = models()
    cache = started(patched, tokens)
    before = cache.layers[0].keys.clone()
    weight = torch.ones_like(before, requires_grad=True)
    with torch.enable_grad():
        total = (weight * cache.layers[0].keys).sum()
    feed(patched, cache, tokens[:, 5:6])
    cache.crop(-3)
    feed(patched, cache, tokens[:, 6:])
    total.backward()
    assert torch.equal(weight.grad, before)


def test_a_users_own_buffer_is_not_written(models, tokens):
    _, patched = models()
    cache = started(patched, tokens)
    owned, array = torch.ones(2, 2, 16, 16), torch.ones(2, 2, 16, 16).numpy()
    cache.layers[0].keys, cache.layers[0].values = (
        owned[:, :, :5],
        torch.from_numpy(array)[:, :, :5],
    )
    feed(patched, cache, tokens[:, 5:])
    assert (owned == 1).all()
    assert (array == 1).all()


def shallow(cache):
    twin = copy.copy(cache)
    twin.layers = list(map(copy.copy, cache.layers))
    return twin


def saved(cache):
    torch.save(cache, file := io.BytesIO())
    assert b"pypto" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, shallow, saved, lambda cache: pickle.loads(pickle.dumps(cache)), DynamicCache],
    ids=["deep", "shallow", "saved", "pickled", "rebuilt"],
)
def test_two_continuations_of_one_prefix(models, duplicate, tokens, close):
    def branches(model):
        first = started(model, tokens)
        second = duplicate(first)
        turns = (first, 5), (second, 7), (first, 6), (second, 8)
        return [feed(model, cache, tokens[:, at : at + 1]) for cache, at in turns]

    stock, patched = models()
    close(branches(patched), branches(stock))


def test_a_cache_moves_between_modes_and_models(models, tokens, close):
    stock, patched = models()
    with torch.inference_mode():
        cache = started(patched, tokens)
    ours = [feed(patched, cache, tokens[:, 5:6]), feed(stock, cache, tokens[:, 6:7])]
    with torch.enable_grad():
        ours.append(feed(patched, cache, tokens[:, 7:8]))
        loss = ours[2].sum()
    ours.append(feed(patched, cache, tokens[:, 8:]))
    loss.backward()
    assert patched.model.layers[0].self_attn.k_proj.weight.grad.any()
    close(torch.cat(ours, 1), stock(tokens).logits[:, 5:])


def test_a_cache_with_its_own_update_is_called(models, tokens, close):
    class Halving(DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(keys, values / 2, *args, **kwargs)

    stock, patched = models()
    close(*(feed(model, Halving(), tokens[:, :3]) for model in (patched, stock)))
