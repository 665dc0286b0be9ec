"""Patched models on the NPU, and moved between devices."""

import copy

import pytest
import torch
import transformers

import pypto_ops
from pypto_ops import npu_wins, policy
from pypto_ops.npu.launch import capture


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
    assert ops == parts | {"decoder_layers"}
    assert not fallbacks

    gradients, _, fallbacks = recorded(step, patched, **inputs)
    close(gradients, step(stock, **padded), check_device=False)
    assert not fallbacks


def prefill_and_decode(model, tokens):
    first = model(tokens[:, :-1], use_cache=True)
    return first.logits, model(tokens[:, -1:], past_key_values=first.past_key_values).logits


def only(monkeypatch, *ops, most=None):
    """Makes these the only defaults, up to this size."""
    monkeypatch.setattr(npu_wins, "LAYERS", {})
    table = {(op, trains, True): [(None, most)] for op in ops for trains in (False, True)}
    monkeypatch.setattr(npu_wins, "OPS", table)


@pytest.mark.slow_when(family="deepseek_v4")
@pytest.mark.parametrize(
    ("family", "large_ops"),
    [
        (
            "qwen3_5",
            {"gated_delta_rule", "causal_conv1d", "causal_conv1d_update", "gated_rms_norm"},
        ),
        ("deepseek_v4", {"mhc_pre", "mhc_post", "rope", "swiglu", "moe_experts"}),
    ],
)
@torch.no_grad()
def test_large_fusions_run_on_pypto_kernels(
    family, large_ops, npu, pair, tokens, close, monkeypatch
):
    only(monkeypatch, *large_ops)
    (stock, patched), tokens = pair(family), tokens[:1]
    result, ops, fallbacks = recorded(prefill_and_decode, patched.to(npu), tokens.to(npu))
    close(result, prefill_and_decode(stock, tokens), check_device=False)
    # The model was patched on the CPU, and the default has followed it.
    assert ops == large_ops
    assert not fallbacks


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5", "deepseek_v4"])
@torch.no_grad()
def test_no_op_runs_unasked_where_it_loses(family, npu, pair, tokens, close, monkeypatch):
    only(monkeypatch, *(op for op, *_ in npu_wins.OPS), most=0)
    stock, patched = pair(family)
    result, ops, _ = recorded(prefill_and_decode, patched.to(npu), tokens.to(npu))
    close(result, prefill_and_decode(stock, tokens), check_device=False)
    assert not ops


@pytest.mark.parametrize(
    ("family", "op", "size"),
    [
        ("qwen3_moe", "moe_route", 18),
        ("qwen3_moe", "moe_experts", 18 * 2 * 32 * 16),
        ("qwen3_5", "gated_delta_rule", 2 * 4 * 16),
    ],
)
@torch.no_grad()
def test_an_ops_size_is_the_manuals(family, op, size, npu, pair, tokens, monkeypatch):
    model = pair(family)[1].to(npu)
    for most, expected in (size - 1, set()), (size, {op}):
        only(monkeypatch, op, most=most)
        with capture():
            assert recorded(model, tokens.to(npu))[1] == expected


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
@torch.no_grad()
def test_a_token_is_one_call_unasked(family, npu, pair, tokens, close):
    stock, model = pair(family)
    cache = model.to(npu)(tokens[:1, :-1].to(npu), use_cache=True).past_key_values
    with pypto_ops.record() as calls:
        logits = model(tokens[:1, -1:].to(npu), cache=cache).logits
    close(logits, stock(tokens[:1]).logits[:, -1:], check_device=False)
    assert [(c.op, c.launches) for c in calls] == [("decoder_layers", 1), ("rms_norm", 1)]


@pytest.mark.slow
@torch.no_grad()
def test_qwen4s_indexer_catches_up_after_one_call(npu, pair, padded, close):
    def continued(model, ids, mask):
        cache = model(ids[:, :-1], attention_mask=mask[:, :-1]).past_key_values
        with pypto_ops.record() as calls:
            logits = model(ids[:, -1:], attention_mask=mask, cache=cache).logits
        return (logits, cache.layers[0].compressed_states), [call.op for call in calls]

    stock, model = pair("qwen4", ["blocks"], num_hidden_layers=1, layer_types=["full_attention"])
    found, ops = continued(model.to(npu), *(each.to(npu) for each in padded.values()))
    close(found, continued(stock, *padded.values())[0], check_device=False)
    assert ops == ["decoder_layers"]


@pytest.mark.parametrize(
    ("limit", "count"), [((2, 1, 11), 2), ((1, 1, 11), 0), ((2, 0, 11), 0), ((2, 1, 9), 0)]
)
def test_layers_fuse_within_their_limits(limit, count, npu, pair, padded, monkeypatch):
    only(monkeypatch)
    npu_wins.LAYERS["attention", False] = [limit]
    stock, patched = pair(num_hidden_layers=1)
    inputs = {name: value.to(npu) for name, value in padded.items()}
    with pypto_ops.record() as calls:
        tokens = patched.to(npu).generate(**inputs, max_new_tokens=4)  # 9, 10, 11 and 12 keys.
    assert [call.op for call in calls] == ["decoder_layers"] * count
    assert torch.equal(tokens.cpu(), stock.generate(**padded, max_new_tokens=4))


@torch.no_grad()
def test_the_cache_grows_in_place_unasked(npu, pair, tokens, monkeypatch):
    only(monkeypatch)
    model, tokens = pair()[1].to(npu), tokens.to(npu)
    cache, places = model(tokens[:, :6], use_cache=True).past_key_values, set()
    for index in range(6, 9):
        model(tokens[:, index : index + 1], cache=cache)
        places.add(cache.layers[0].keys.data_ptr())
    assert len(places) == 1
    assert not cache.layers[0].keys.is_contiguous()


def test_the_report_leaves_out_ops_that_never_win(npu, tiny):
    model = tiny().to(npu)
    default, everything = (
        {entry.op for entry in pypto_ops.patch(model, ops, strict=True).patched}
        for ops in (None, "all")
    )
    assert default == {"rms_norm", "add_rms_norm", "qk_norm_rope", "growing_cache", "blocks"}
    assert everything - default >= {"linear", "attention", "swiglu", "filter_logits"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"num_hidden_layers": 1}),
        ("qwen3_5", {"head_dim": 16, "partial_rotary_factor": 0.5}),
        ("qwen3_moe", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    ],
)
def test_a_packed_training_step_has_no_fallback(
    family, settings, npu, tiny, tokens, step, close, tmp_path, monkeypatch
):
    wanted = (op for op, *_ in npu_wins.OPS if op != "linear")
    only(monkeypatch, *wanted)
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


@pytest.mark.parametrize("wins", [False, True])
def test_documents_stay_apart_on_either_attention(
    wins, npu, pair, tokens, step, close, monkeypatch
):
    only(monkeypatch, *[policy.PACKED] * wins)
    model = pair(num_hidden_layers=1)[1]
    on_npu, positions = copy.deepcopy(model).to(npu), torch.arange(9).expand(2, -1)
    for period in (9, 5):
        inputs = {"input_ids": tokens, "position_ids": positions % period}
        gradients, ops, _ = recorded(step, on_npu, **{k: v.to(npu) for k, v in inputs.items()})
        close(gradients, step(model, **inputs), check_device=False)
        assert ("_attention_backward" in ops) == (wins and period == 5)


@pytest.mark.parametrize(
    ("family", "work", "size", "tokens"),
    [
        ("mistral", policy.WINDOWED, 40 * 40 * 16 // 128, 40),
        ("gpt_oss", policy.SINKS, 40 * 40, 40),
        ("gemma2", policy.CAPPED, 40 * 40, 40),
        ("gemma2", policy.STEPS[policy.CAPPED], 3 * 2, 1),
    ],
)
@torch.no_grad()
def test_each_form_of_attention_has_limits_of_its_own(
    family, work, size, tokens, npu, pair, monkeypatch
):
    model = pair(family, sliding_window=5, head_dim=16)[1].to(npu)
    if family != "mistral":
        model.set_attn_implementation("eager")
    ids = torch.ones(3, tokens, dtype=torch.int64, device=npu)
    for most, expected in (size - 1, set()), (size, {"attention"}):
        only(monkeypatch, work, most=most)
        with capture():
            assert recorded(model, ids)[1] == expected


@torch.no_grad()
def test_a_packed_delta_rule_runs_on_our_ops_at_any_size(npu, pair, tokens, close, monkeypatch):
    only(monkeypatch)
    model, positions = pair("qwen3_5")[1], torch.arange(9).expand(2, -1) % 5
    expected = model(tokens, position_ids=positions).logits
    out, ops, _ = recorded(model.to(npu), tokens.to(npu), position_ids=positions.to(npu))
    close(out.logits, expected, check_device=False)
    assert ops == {"gated_delta_rule", "causal_conv1d"}
