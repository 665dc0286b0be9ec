"""The rewrites on transformers' own code."""

from collections import Counter

import pytest
import torch
import transformers

from .programs import tiny
from .tracing import Rewriting


@pytest.mark.slow_when(family="Gemma2")
@pytest.mark.parametrize(
    ("family", "count"), [("Qwen3", None), ("Qwen3", torch.tensor(7)), ("Gemma2", 7)]
)
def test_loss_of_a_causal_model(family, count):
    model, tokens = tiny(family, tie_word_embeddings=True), torch.randint(32, (2, 5))

    def step(tokens):
        return model(tokens, labels=tokens, num_items_in_batch=count, use_cache=False).loss

    backend = Rewriting(rewrites=["linear_cross_entropy", "geglu"])
    losses = backend.compile(step)(tokens), step(tokens)
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(x, [*model.parameters()]) for x in losses))
    assert backend.applied == ["linear_cross_entropy"] + ["geglu"] * (family == "Gemma2")


@torch.no_grad()
def compare_steps(model, new_cache):
    """The ops that a prompt and then one token use, whose logits must be stock's."""
    caches, found = (new_cache(), new_cache()), []
    for tokens in (torch.randint(32, (2, 5)), torch.randint(32, (2, 1))):
        backend = Rewriting()
        runs = zip((backend.compile(model, dynamic=False), model), caches, strict=True)
        logits = (run(tokens, cache=cache).logits for run, cache in runs)
        torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
        found.append(Counter(backend.applied))
    return found


@pytest.mark.slow_unless(family="Qwen3")
@pytest.mark.parametrize("family", ["Qwen3", "Llama"])
def test_a_layer_is_four_calls(family):
    model = tiny(family).eval()
    if family == "Qwen3":
        found = compare_steps(model, lambda: transformers.DynamicCache(config=model.config))
    else:
        found = compare_steps(model, lambda: transformers.StaticCache(model.config, 8))
    layer = ["qkv_block", "attention", "output_block", "mlp_block"]
    assert found == [Counter([*layer, "rms_norm", "linear"])] * 2


@pytest.mark.slow
def test_qwen3_5():
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    layers = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    model = tiny("Qwen3_5", **heads, **sizes, **layers).eval()
    prompt, token = compare_steps(model, lambda: transformers.DynamicCache(config=model.config))
    assert (prompt["causal_conv1d"], token["causal_conv1d_update"]) == (1, 1)
    assert (token["gated_rms_norm"], token["mlp_block"], token["output_block"]) == (1, 2, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_deepseek_v4s_hyper_connection(dtype):
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

    config = transformers.DeepseekV4Config(hidden_size=16, hc_sinkhorn_iters=3)
    layer, streams = DeepseekV4HyperConnection(config), torch.randn(2, 3, 4, 16, dtype=dtype)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    backend = Rewriting()
    torch.testing.assert_close(backend.compile(layer)(streams), layer(streams))
    assert backend.applied == ["mhc_pre"]
