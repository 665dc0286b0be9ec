"""transformers' `generate_batch` on the paged ops."""

import inspect
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import PagedAttentionCache

import pypto_ops
from pypto_ops.patching.transformers import paged

# The last two begin alike, so they share blocks.
PROMPTS = [[5], [*range(3, 14)], [*range(20, 60)], [*range(20, 55), 7, 8]]


@pytest.fixture
def seen(monkeypatch):
    """Counts our ops and the cache's own updates. They run on a thread that no mode reaches."""
    counts = Counter()

    def counted(name, function):
        return lambda *args, **kwargs: counts.update([name]) or function(*args, **kwargs)

    names = "paged_attention", "write_paged_cache"
    ours = {name: counted(name, getattr(torch.ops.pypto, name)) for name in names}
    monkeypatch.setattr(paged, "ops", SimpleNamespace(**ours))
    # A replaced update would be called, so a profiler sees the stock one.
    update = inspect.unwrap(PagedAttentionCache.update).__code__
    threading.setprofile(
        lambda frame, event, _: (
            frame.f_code is update and event == "call" and counts.update(["stock"])
        )
    )
    yield counts
    threading.setprofile(None)


def generated(model, new_tokens=6, max_batch_tokens=24):
    """Few tokens a batch, so that prompts come in chunks beside requests that decode."""
    results = model.generate_batch(
        PROMPTS,
        GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(page_size=16, num_blocks=16, max_batch_tokens=max_batch_tokens),
        progress_bar=False,
    )
    tokens = [result.generated_tokens for result in results.values()]
    assert [len(each) for each in tokens] == [new_tokens] * len(PROMPTS)
    return tokens


@pytest.mark.parametrize(
    ("family", "max_batch_tokens"),
    [("qwen3", 24), ("llama", 128), ("qwen2", 24), ("qwen3_moe", 24), ("mixtral", 24)],
)
def test_tokens_are_stocks_and_nothing_is_gathered(pair, seen, runs, family, max_batch_tokens):
    stock, patched = pair(family)
    rows = []
    patched.model.norm.register_forward_hook(lambda _, x, out: rows.append(out.shape[1]))
    tokens = generated(patched, max_batch_tokens=max_batch_tokens)
    del rows[0]  # transformers first tries the model on another cache, to learn its shapes.
    few = sum(each <= 16 for each in rows)
    assert runs == [2] * few
    assert 5 <= few < len(rows)
    assert seen["paged_attention"] == seen["write_paged_cache"] == 2 * (len(rows) - few)
    assert not seen["stock"]
    seen.clear()
    assert tokens == generated(stock, max_batch_tokens=max_batch_tokens)
    pypto_ops.unpatch(patched)
    assert tokens == generated(patched, max_batch_tokens=max_batch_tokens)
    assert set(seen) == {"stock"}


def test_chunks_of_prompts_beside_decoded_tokens_are_one_call(pair, seen, runs, close):
    def outputs(model):
        found = []
        model.lm_head.register_forward_hook(lambda _, x, out: found.append(out.clone()))
        generated(model, max_batch_tokens=13)
        return found[1:]

    stock, patched = pair()
    ours = outputs(patched)
    assert (runs, seen) == ([2] * len(ours), {})
    close(ours, outputs(stock))


def test_a_hooked_layer_ends_a_run(pair, seen, runs):
    stock, patched = pair(num_hidden_layers=5)
    for model in stock, patched:
        layer = model.model.layers[2]
        layer.self_attn.v_proj.register_forward_hook(lambda _, x, out: 2 * out)
    tokens = generated(patched, max_batch_tokens=16)
    assert runs == [2, 2] * seen["paged_attention"] != []
    assert tokens == generated(stock, max_batch_tokens=16)


def test_sliding_layers_keep_their_own_update(pair, seen, runs):
    types = ["sliding_attention", "full_attention"]
    stock, patched = pair(layer_types=types, use_sliding_window=True, sliding_window=8)
    tokens = generated(patched)
    assert set(runs) == {1}
    assert seen["paged_attention"] + len(runs) == seen["stock"]
    assert tokens == generated(stock)


def test_eager_attention_is_left_alone(pair, seen):
    stock, patched = pair()
    patched.set_attn_implementation("eager")
    assert generated(patched) == generated(stock)
    assert set(seen) == {"stock"}


def test_on_the_npu(npu, pair, seen):
    stock, patched = pair(ops="attention", num_hidden_layers=1)
    with pypto_ops.record() as calls:
        tokens = generated(patched.to(npu), new_tokens=3)
    assert not seen["stock"]
    assert {"paged_attention", "write_paged_cache"} <= {call.op for call in calls}
    assert not any(call.fallback for call in calls)
    assert tokens == generated(stock, new_tokens=3)
