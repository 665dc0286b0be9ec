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


@pytest.mark.parametrize(("family", "max_batch_tokens"), [("qwen3", 24), ("llama", 128)])
def test_tokens_are_stocks_and_nothing_is_gathered(pair, seen, family, max_batch_tokens):
    stock, patched = pair(family)
    tokens = generated(patched, max_batch_tokens=max_batch_tokens)
    assert seen["paged_attention"] == seen["write_paged_cache"] >= 12
    assert not seen["stock"]
    seen.clear()
    assert tokens == generated(stock, max_batch_tokens=max_batch_tokens)
    pypto_ops.unpatch(patched)
    assert tokens == generated(patched, max_batch_tokens=max_batch_tokens)
    assert set(seen) == {"stock"}


def test_sliding_layers_keep_their_own_update(pair, seen):
    types = ["sliding_attention", "full_attention"]
    stock, patched = pair(layer_types=types, use_sliding_window=True, sliding_window=8)
    tokens = generated(patched)
    assert seen["paged_attention"] == seen["stock"] > 0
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
