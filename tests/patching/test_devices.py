"""Patched models on the NPU, and moved between devices."""

import copy

import pytest
import torch
import transformers

import pypto_ops


def recorded(function, *args, **kwargs):
    """Returns the function's result, the ops that ran on the NPU, and their fallbacks."""
    with pypto_ops.record() as calls:
        result = function(*args, **kwargs)
    return result, {call.op for call in calls}, [call for call in calls if call.fallback]


def test_qwen3_runs_on_pypto_kernels(npu, pair, padded, step, close):
    stock, patched = pair(ops="all", num_hidden_layers=1)
    inputs = {name: value.to(npu) for name, value in padded.items()}
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}

    result, ops, fallbacks = recorded(patched.to(npu).generate, **inputs, **options)
    expected = stock.generate(**padded, **options)
    close(
        (result.sequences, result.logits), (expected.sequences, expected.logits), check_device=False
    )
    parts = {"linear", "attention", "rms_norm", "add_rms_norm", "qk_norm_rope", "swiglu"}
    assert ops == parts | {"qkv_block", "output_block", "mlp_block"}
    assert not fallbacks

    gradients, _, fallbacks = recorded(step, patched, **inputs)
    close(gradients, step(stock, **padded), check_device=False)
    assert not fallbacks


@pytest.mark.parametrize(
    ("family", "settings", "large_ops"),
    [
        (
            "qwen3_5",
            {},
            {"gated_delta_rule", "causal_conv1d", "causal_conv1d_update", "gated_rms_norm"},
        ),
        ("deepseek_v4", {}, {"mhc_pre", "mhc_post", "rope", "swiglu", "moe_experts"}),
    ],
)
@torch.no_grad()
def test_large_fusions_run_on_pypto_kernels(family, settings, large_ops, npu, pair, tokens, close):
    def prefill_and_decode(model, tokens):
        first = model(tokens[:1, :-1], use_cache=True)
        return first.logits, model(tokens[:1, -1:], past_key_values=first.past_key_values).logits

    stock, patched = pair(family, **settings)
    result, ops, fallbacks = recorded(prefill_and_decode, patched.to(npu), tokens.to(npu))
    close(result, prefill_and_decode(stock, tokens), check_device=False)
    assert large_ops <= ops
    # The model was patched on the CPU, and the default has followed it.
    assert "linear" not in ops
    assert ("attention" in ops) == ("qkv_block" in ops)
    assert not fallbacks


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
@torch.no_grad()
def test_a_decoded_token_runs_on_the_blocks(family, npu, tiny, tokens, close):
    stock, model = tiny(family), tiny(family).to(npu)
    pypto_ops.patch(model, "blocks")
    cache = model(tokens[:1, :-1].to(npu), use_cache=True).past_key_values
    logits, ops, fallbacks = recorded(lambda: model(tokens[:1, -1:].to(npu), cache=cache).logits)
    close(logits, stock(tokens[:1]).logits[:, -1:], check_device=False)
    assert ops >= {"qkv_block", "attention", "output_block", "mlp_block"}
    assert ("delta_block" in ops) == (family == "qwen3_5")
    assert not fallbacks


@pytest.mark.parametrize("sequences", [1, 2])
@torch.no_grad()
def test_the_blocks_are_the_default_for_one_sequence(sequences, npu, pair, tokens, close):
    (stock, model), tokens = pair(num_hidden_layers=1), tokens[:sequences]
    cache = model.to(npu)(tokens[:, :-1].to(npu), use_cache=True).past_key_values
    logits, ops, fallbacks = recorded(lambda: model(tokens[:, -1:].to(npu), cache=cache).logits)
    close(logits, stock(tokens).logits[:, -1:], check_device=False)
    assert ("mlp_block" in ops) == (sequences == 1)
    assert not fallbacks


def test_linear_and_attention_are_opt_in_on_the_npu(npu, tiny):
    model = tiny().to(npu)
    default, everything = (
        {entry.op for entry in pypto_ops.patch(model, ops, strict=True).patched}
        for ops in (None, "all")
    )
    assert everything - default == {
        "linear",
        "attention",
        "filter_logits",
        "growing_cache",
    }


@torch.no_grad()
def test_attention_decodes_a_long_cache_on_the_npu_unasked(npu, pair, padded, monkeypatch):
    monkeypatch.setattr("pypto_ops.policy.LONG_DECODING_KEYS", 11)
    stock, patched = pair(num_hidden_layers=1)
    inputs = {name: value.to(npu) for name, value in padded.items()}
    with pypto_ops.record() as calls:
        tokens = patched.to(npu).generate(**inputs, max_new_tokens=4)  # 9, 10, 11 and 12 keys.
    assert [call.launches for call in calls if call.op == "attention"] == [1, 1]
    assert torch.equal(tokens.cpu(), stock.generate(**padded, max_new_tokens=4))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"num_hidden_layers": 1}),
        ("qwen3_5", {"head_dim": 16, "partial_rotary_factor": 0.5}),
        ("qwen3_moe", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    ],
)
def test_a_packed_training_step_has_no_fallback(
    family, settings, npu, tiny, tokens, step, close, tmp_path
):
    tiny(family, **settings).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    pypto_ops.patch(model, fused_loss=True)
    model.activation_checkpointing_enable()
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4], [0, 0, 1, 2, 3, 4, 5, 6, 7]])
    on_npu = copy.deepcopy(model).to(npu)
    inputs = {"input_ids": tokens.to(npu), "position_ids": positions.to(npu)}
    gradients, ops, fallbacks = recorded(step, on_npu, **inputs)
    close(gradients, step(model, tokens, position_ids=positions), check_device=False)
    assert not fallbacks
    assert ops >= {"_attention_backward", "_linear_cross_entropy_backward"}
    for op in ("_gated_delta_rule_backward", "_causal_conv1d_backward"):
        assert (op in ops) == (family == "qwen3_5")
    assert ("_moe_experts_backward" in ops) == (family == "qwen3_moe")


def test_only_a_packed_batch_trains_on_our_attention_unasked(npu, pair, tokens, step):
    model = pair(num_hidden_layers=1)[1].to(npu)
    positions = torch.arange(9, device=npu).expand(2, -1)
    for period in (9, 5):
        ops = recorded(step, model, tokens.to(npu), position_ids=positions % period)[1]
        assert ("_attention_backward" in ops) == (period == 5)
