"""Qwen4's norms and residual streams run on our ops, whatever else is done to the model."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torchao import quantization as ao

import pypto_ops
from benchmarks.quantized import compressed, with_torchao
from pypto_ops.patching.rules import OPS

STREAM_OPS = "gated_residual", "mix_streams", "inject_streams"
# Of the tiny models' two layers. The last gated residual injects nothing.
READS, INJECTIONS = 5, 4
WITHOUT_BLOCKS = [op for op in OPS if op != "blocks"]
both_families = pytest.mark.parametrize("name", ["qwen4", "qwen4_moe"])


def of_streams(counts):
    return [counts[op] for op in STREAM_OPS]


@both_families
def test_a_prompt_reads_its_streams_in_one_call(name, pair, logits, calls, close):
    stock, patched = pair(name)
    counts = calls(logits, patched)
    assert of_streams(counts) == [READS, 0, INJECTIONS]
    assert counts["qk_norm_rope"] == counts["gated_rms_norm"] == 1
    assert not pypto_ops.report(patched).skipped
    close(logits(patched), logits(stock))


@both_families
def test_a_token_reads_its_streams_in_one_call(name, pair, decode, calls, close):
    stock, patched = map(decode, pair(name, WITHOUT_BLOCKS))
    assert of_streams(calls(patched)) == [READS, 0, INJECTIONS]
    close(patched(), stock())


@both_families
def test_all_layers_decode_in_one_call(name, pair, padded, runs, close):
    types = [*["linear_attention"] * 3, "full_attention", "linear_attention"]
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    models = pair(name, num_hidden_layers=5, layer_types=types)
    close(*(model.generate(**padded, **options).logits for model in models))
    assert runs == [5] * 2


@torch.no_grad()
@pytest.mark.parametrize("count", [1, 2])
def test_attention_leaves_the_call_once_its_indexer_must_choose(count, pair, padded, runs, close):
    def continued(model):
        cache, results = model(ids[:, :4], attention_mask=mask[:, :4]).past_key_values, []
        for end in range(4 + count, 10, count):
            out = model(ids[:, end - count : end], attention_mask=mask[:, :end], cache=cache)
            kept = cache.layers[1].compressed_states, cache.layers[1].compression_tails
            results.append((out.logits, copy.deepcopy(kept)))
        return results

    ids, mask = padded.values()
    settings = {"indexer_n_heads": 32, "indexer_budget": 6, "indexer_compress_ratio": 2}
    close(*map(continued, pair("qwen4", **settings)))
    assert runs == ([2, 2, 2, 1, 1] if count == 1 else [2, 1])


def test_a_hook_on_the_indexer_is_heeded_after_a_token(pair, decode, runs, close):
    models = pair("qwen4")
    steps = [decode(model) for model in models]
    steps[1]()
    for model in models:
        model.model.layers[1].self_attn.indexer.register_forward_hook(lambda _, x, y: y[..., :2])
    close(steps[1](), steps[0]())
    assert runs == [2, 1]


def test_assisted_decoding_takes_back_the_indexers_keys(pair, tokens, runs):
    prompt = tokens[:1, :4].repeat(1, 3)
    options = {"max_new_tokens": 6, "prompt_lookup_num_tokens": 3}
    assert torch.equal(*(model.generate(prompt, **options) for model in pair("qwen4")))
    assert 2 in runs


@torch.no_grad()
@pytest.mark.parametrize("pads", [0, 1])
def test_several_tokens_after_a_prompt(pads, pair, tokens, runs, close):
    def continued(model):
        cache = model(tokens[:, :6], use_cache=True).past_key_values
        return model(tokens[:, 6:], attention_mask=mask, past_key_values=cache).logits

    mask = torch.ones_like(tokens)
    mask[1, 6 : 6 + pads] = 0
    close(*map(continued, pair("qwen4")))
    assert runs == [2 - pads]


@both_families
def test_gradients(name, pair, padded, step, calls, close):
    stock, patched = pair(name)
    counts = calls(step, patched, **padded)
    assert counts["mix_streams_backward"] == READS
    assert counts["inject_streams_backward"] == INJECTIONS
    stock.double().set_experts_implementation("eager")
    close(step(patched, **padded), step(stock, **padded), check_dtype=False)


def test_a_sigmoid_gate_after_the_delta_rule(pair, logits, decode, calls, runs, close):
    stock, patched = pair("qwen4", output_gate_type="sigmoid")
    assert calls(logits, patched)["gated_rms_norm"] == 1
    close(logits(patched), logits(stock))
    close(decode(patched)(), decode(stock)())
    assert runs == [2]


def test_training_under_autocast(pair, tokens, step, calls):
    def gradients(model):
        return torch.cat([value.flatten() for value in step(model, tokens).values()])

    stock, patched = pair("qwen4")
    exact = gradients(stock)
    for model in (stock, patched):
        model.gradient_checkpointing_enable()
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    assert calls(gradients, patched)["inject_streams_backward"] == INJECTIONS
    assert (gradients(patched) - exact).norm() < 2 * (gradients(stock) - exact).norm()


def doubled(module, args, output):
    return 2 * output


CHANGES = {
    "a hook on the norm": lambda m: m.hc_norm.register_forward_hook(doubled),
    "a hook on a product": lambda m: m.input_mix_weight_up.register_forward_hook(doubled),
    "a hook on the module": lambda m: m.register_forward_hook(lambda _, a, y: (-y[0], *y[1:])),
    "no groups": lambda m: setattr(m.hc_norm, "group_size", None),
    "other groups": lambda m: setattr(m.hc_norm, "group_size", 16),
    "another eps": lambda m: setattr(m.hc_norm, "eps", 0.5),
    "a bias": lambda m: setattr(m.block_inject_weight, "bias", torch.nn.Parameter(torch.ones(4))),
    "new data": lambda m: setattr(
        m.input_mix_weight_up.weight, "data", m.input_mix_weight_up.weight.data.flip(0)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("half", ["attn_hyper_connection", "mlp_hyper_connection"])
def test_a_change_after_a_token_is_heeded(change, half, pair, decode, logits, close):
    models = pair("qwen4")
    steps = [decode(model) for model in models]
    before = steps[1]()
    for model in models:
        CHANGES[change](getattr(model.model.layers[0], half))
    close(steps[1](), steps[0]())
    assert not torch.allclose(steps[1](), before)
    close(logits(models[1]), logits(models[0]))


def test_a_norm_that_gains_groups_is_heeded(pair, logits, close):
    models = pair("qwen4")
    for model in models:
        model.model.layers[1].self_attn.q_norm.group_size = 16
    close(logits(models[1]), logits(models[0]))


def test_streams_of_another_width_raise_stocks_error(pair):
    _, patched = pair("qwen4")
    with torch.no_grad(), pytest.raises(ValueError, match="hyper-connection features"):
        patched.model.hyper_connection_mixer(torch.ones(1, 1, 64))


def test_lora_on_every_linear_layer(tiny, padded, step, decode, calls, close):
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    stock = get_peft_model(tiny("qwen4"), config)
    patched = copy.deepcopy(stock)
    pypto_ops.patch(patched, strict=True)
    assert of_streams(calls(decode(patched))) == [0, READS, INJECTIONS]
    close(decode(patched)(), decode(stock)())
    close(step(patched, **padded), step(stock.double(), **padded), check_dtype=False)


QUANTISED = {
    "compressed-tensors": lambda model: compressed(model, {"Linear": "W4A16"}, group_size=16),
    "torchao": lambda model: with_torchao(
        model, ao.Int8WeightOnlyConfig(granularity=ao.PerTensor(), set_inductor_config=False)
    ),
}


@pytest.mark.parametrize("library", QUANTISED)
def test_quantised_gates(library, tiny, decode, calls, runs, close):
    stock, patched = (QUANTISED[library](tiny("qwen4")) for _ in range(2))
    pypto_ops.patch(patched)
    assert of_streams(calls(decode(patched))) == [1, 0, 0]
    assert runs == [2]
    close(decode(patched)(), decode(stock)())


def test_a_layer_compiles_whole_with_our_ops(pair, close):
    stock, patched = (model.model.layers[0] for model in pair("qwen4"))
    x, found = torch.randn(2, 3, 128), set()

    def backend(module, _):
        found.update(getattr(node.target, "__name__", "") for node in module.graph.nodes)
        return module

    close(torch.compile(patched, backend=backend, fullgraph=True)(x, None), stock(x, None))
    assert {f"{op}.default" for op in ("rms_norm", *STREAM_OPS[1:])} <= found
