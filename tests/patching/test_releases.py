"""Llama and the Qwens get the same ops in every release of transformers that we support.

These tests use only what all those releases have. `scripts/check-transformers` runs them on others.
"""

import inspect

import pytest
import torch
import transformers

import pypto_ops
from pypto_ops.patching.transformers.attention import paged

EVERYWHERE = {"linear", "attention", "rms_norm", "add_rms_norm", "decoder_layers"}
DENSE, MOE = {"swiglu"}, {"moe_experts", "moe_route"}
DELTA = {"qk_norm_rope", "gated_delta_rule", "causal_conv1d", "gated_rms_norm"}
OPS = {
    "llama": DENSE | {"rope"},
    "qwen2": DENSE | {"rope"},
    "qwen3": DENSE | {"qk_norm_rope"},
    "qwen3_moe": DENSE | MOE | {"qk_norm_rope"},
    "qwen3_5": DENSE | DELTA,
    "qwen3_5_moe": MOE | DELTA | {"swiglu"},
}
families = pytest.mark.parametrize("family", OPS)


@families
def test_generation(family, tiny, padded, calls, runs, close, tmp_path):
    tiny(family).save_pretrained(tmp_path)
    stock, model = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    pypto_ops.patch(model, strict=True)
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    options |= {"do_sample": True, "top_k": 1} | padded
    results = []
    counts = calls(lambda: results.append(model.generate(**options).logits))
    assert set(counts) == EVERYWHERE | OPS[family] | {"filter_logits"}
    assert runs == [2] * 3
    close(results, [stock.generate(**options).logits])


@families
def test_a_cache_grows_in_place(family, pair, tokens):
    model = pair(family, "growing_cache")[1]
    keys = model.generate(tokens, max_new_tokens=3, return_dict_in_generate=True)
    assert not keys.past_key_values.layers[-1].keys.is_contiguous()


@families
def test_a_packed_training_step(family, pair, tokens, calls, close):
    stock, model = (each.train() for each in pair(family, fused_loss=True))
    row, positions = tokens.reshape(1, -1), torch.arange(18)[None] % 9
    inputs = {"position_ids": positions, "labels": row.where(positions > 0, -100)}
    losses = []
    counts = calls(lambda: losses.append(model(row, **inputs).loss))
    assert counts.keys() >= {"attention", "linear_cross_entropy"} | OPS[family] & {"causal_conv1d"}
    losses.append(stock(tokens, labels=tokens).loss)
    weights = (each.model.layers[0].input_layernorm.weight for each in (model, stock))
    close(*((loss, torch.autograd.grad(loss, w)) for loss, w in zip(losses, weights, strict=True)))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_continuous_batching(family, pair, monkeypatch):
    attended, describe = [], paged._described
    monkeypatch.setattr(paged, "_described", lambda *args: attended.append(1) or describe(*args))
    is_new = "page_size" in inspect.signature(transformers.ContinuousBatchingConfig).parameters
    sizes = {"page_size" if is_new else "block_size": 16, "num_blocks": 16, "max_batch_tokens": 24}
    texts = []
    for model in pair(family):
        assert not attended
        results = model.generate_batch(
            [[5], [*range(3, 14)], [*range(20, 60)], [*range(20, 55), 7, 8]],
            transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1),
            transformers.ContinuousBatchingConfig(**sizes),
            progress_bar=False,
        )
        texts.append([results[name].generated_tokens for name in sorted(results)])
    assert len(attended) >= 5
    assert texts[0] == texts[1]
    assert list(map(len, texts[0])) == [5] * 4
