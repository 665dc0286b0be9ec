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
from pypto_ops.patching.transformers.attention import paged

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
    monkeypatch.setattr(paged, "ops", SimpleNamespace(**ours, attention=torch.ops.pypto.attention))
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


def logits_of(model, **settings):
    found = []
    model.lm_head.register_forward_hook(lambda _, x, out: found.append(out.clone()))
    generated(model, **settings)
    return found[1:]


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
    stock, patched = pair()
    ours = logits_of(patched, max_batch_tokens=13)
    assert (runs, seen) == ([2] * len(ours), {})
    close(ours, logits_of(stock, max_batch_tokens=13))


def test_a_hooked_layer_ends_a_run(pair, seen, runs):
    stock, patched = pair(num_hidden_layers=5)
    for model in stock, patched:
        layer = model.model.layers[2]
        layer.self_attn.v_proj.register_forward_hook(lambda _, x, out: 2 * out)
    tokens = generated(patched, max_batch_tokens=16)
    assert runs == [2, 2] * seen["paged_attention"] != []
    assert tokens == generated(stock, max_batch_tokens=16)


# A page has 16 keys: rings of part of one, of two, and of one and a half.
@pytest.mark.parametrize(
    ("family", "window", "max_batch_tokens"),
    [("mistral", 32, 13), ("gemma3", 24, 128), ("gpt_oss", 7, 24), ("gemma2", 24, 24)],
)
def test_windows_and_sinks(family, window, max_batch_tokens, pair, seen, close):
    stock, patched = pair(family, "attention", sliding_window=window)
    settings = {"new_tokens": 20, "max_batch_tokens": max_batch_tokens}
    ours = logits_of(patched, **settings)
    assert seen == dict.fromkeys(("paged_attention", "write_paged_cache"), 2 * len(ours))
    close(ours, logits_of(stock, **settings))


def test_the_decoding_op_reads_a_ring(pair, seen, runs, close):
    stock, patched = pair("mistral", sliding_window=24)
    ours = logits_of(patched, max_batch_tokens=13)
    # Chunks that overrun their rings are left to the layers.
    assert 0 < len(runs) == len(ours) - seen["paged_attention"] // 2 < len(ours)
    assert not seen["stock"]
    close(ours, logits_of(stock, max_batch_tokens=13))


def test_only_layers_that_share_their_keys_gather_them(pair, seen, close):
    stock, patched = pair("gemma4", "attention", sliding_window=8, num_kv_shared_layers=0)
    ours = logits_of(patched)
    assert seen["paged_attention"] == 2 * seen["stock"] == 4 * len(ours)
    close(ours, logits_of(stock))


def test_a_hook_sees_the_weights_of_paged_eager_attention(pair, seen):
    patched, weights = pair("gpt_oss", "attention")[1], []
    patched.model.layers[0].self_attn.register_forward_hook(lambda *x: weights.append(x[2][1]))
    generated(patched)
    assert seen["paged_attention"] == seen["stock"] == len(weights) - 1
    assert all(type(each) is torch.Tensor for each in weights)


def test_eager_attention_is_left_alone(pair, seen):
    stock, patched = pair()
    patched.set_attn_implementation("eager")
    assert generated(patched) == generated(stock)
    assert set(seen) == {"stock"}


@pytest.mark.slow
def test_on_the_npu(npu, pair, seen):
    stock, patched = pair(ops="attention", num_hidden_layers=1)
    with pypto_ops.record() as calls:
        tokens = generated(patched.to(npu), new_tokens=3)
    assert not seen["stock"]
    assert {"paged_attention", "write_paged_cache"} <= {call.op for call in calls}
    assert not any(call.fallback for call in calls)
    assert tokens == generated(stock, new_tokens=3)
