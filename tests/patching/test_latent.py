"""DeepSeek's latent attention, decoded from the compressed cache."""

import copy
import functools
import pickle
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import ContinuousBatchingConfig, GenerationConfig

import pypto_ops

OP = "latent_attention"
families = pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3"])


@pytest.fixture
def entered():
    """Counts the calls of Python's functions by their files and names, on new threads."""
    counts = Counter()

    def note(frame, event, _):
        if event == "call":
            counts[Path(frame.f_code.co_filename).stem, frame.f_code.co_name] += 1

    threading.setprofile(note)
    yield counts
    threading.setprofile(None)


def generated(model, **options):
    out = model.generate(
        **options, max_new_tokens=4, return_dict_in_generate=True, output_logits=True
    )
    return out.sequences, out.logits


@families
def test_only_the_prompt_is_expanded(family, pair, tokens, padded, calls, close):
    stock, model = pair(family)

    def compare(**options):
        found = []
        counts = calls(lambda: found.append(generated(model, **options)))
        assert (counts["attention"], counts[OP]) == (2, 3 * 2)
        close(found[0], generated(stock, **options))

    compare(input_ids=tokens)
    compare(**padded)
    compare(**padded, cache_implementation="static")
    compare(**padded, num_beams=2)


@torch.no_grad()
def test_a_few_queries_are_absorbed_and_many_are_not(pair, calls, close):
    stock, model = pair("deepseek_v3")
    text = torch.arange(1, 71)[None]
    for count, op in (4, OP), (30, "attention"):
        cache, found = model(text[:, :-count]).past_key_values, []
        step = lambda: found.append(model(text[:, -count:], past_key_values=cache).logits)  # noqa: B023, E731
        assert calls(step).keys() & {OP, "attention"} == {op}
        close(found[0], stock(text).logits[:, -count:])


def test_assisted_decoding(pair, tiny, tokens, calls, close):
    stock, model = pair("deepseek_v3")
    options = {"input_ids": tokens[:1].repeat(1, 4), "assistant_model": tiny("llama")}
    assert calls(generated, model, **options)[OP]
    close(generated(model, **options), generated(stock, **options))


@pytest.mark.parametrize("family", ["deepseek_v3", "glm5_next"])
@torch.no_grad()
def test_the_cache_grows_in_place(family, pair, tokens):
    model = pair(family)[1]
    cache, places = model(tokens).past_key_values, set()
    for _ in range(4):
        model(tokens[:, :1], past_key_values=cache)
        places.add(cache.layers[-1].keys.data_ptr())
        assert not cache.layers[-1].keys.is_contiguous()
    assert len(places) == 1


@pytest.mark.parametrize(
    ("family", "max_batch_tokens"), [("deepseek_v2", 24), ("deepseek_v3", 128)]
)
def test_continuous_batching_reads_the_pages(family, max_batch_tokens, pair, entered, close):
    def run(model):
        entered.clear()
        found = []
        model.lm_head.register_forward_hook(lambda _, x, out: found.append(out.clone()))
        model.generate_batch(
            [[5], [*range(3, 14)], [*range(20, 60)], [*range(20, 55), 7, 8]],
            GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
            ContinuousBatchingConfig(
                page_size=16, num_blocks=16, max_batch_tokens=max_batch_tokens
            ),
            progress_bar=False,
        )
        return found, entered["compressed_latents", "update"]

    (expected, gathers), (found, ours) = map(run, pair(family))
    close(found, expected)
    # Only a batch of prompts may be cheaper to expand.
    assert ours <= gathers - 2 * 5
    assert entered["paged", "_described"] == (gathers - ours) // 2


def adapted(model):
    config = LoraConfig(r=2, target_modules=["kv_b_proj"], init_lora_weights=False)
    get_peft_model(model, config)


def hooked(model):
    for layer in model.model.layers:
        layer.self_attn.kv_b_proj.register_forward_hook(lambda _, x, out: out.tanh())


def biased(model):
    for layer in model.model.layers:
        layer.self_attn.kv_b_proj.bias = nn.Parameter(torch.randn(80))


def quantised(model):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    config = Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    quantize_(model, config, lambda _, name: name.endswith("kv_b_proj"))


def wrapped(model):
    for layer in (layer.self_attn for layer in model.model.layers):
        layer.expand_kv = lambda a, b, old=layer.expand_kv: old(a.tanh(), b)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (adapted, "its kv_b_proj has an adapter"),
        (hooked, "its kv_b_proj has hooks"),
        (biased, "its kv_b_proj has a bias"),
        (quantised, "its kv_b_proj rounds its inputs to int8"),
        (wrapped, "its expand_kv was replaced on this instance"),
    ],
)
def test_more_than_a_product_is_expanded(change, reason, pair, decode, calls, close):
    stock, model = pair("deepseek_v3", OP)
    for each in stock, model:
        torch.manual_seed(0)
        change(each)
    assert not calls(decode(model))
    close(decode(model)(), decode(stock)())
    assert {entry.reason for entry in pypto_ops.report(model).skipped} == {reason}
    assert OP not in {entry.op for entry in pypto_ops.patch(model).skipped}


@torch.no_grad()
def test_an_fp8_up_projection_is_absorbed_after_a_long_prompt(tiny, calls, close, tmp_path):
    from transformers import AutoModelForCausalLM

    from benchmarks.quantized import save_fp8

    stock, text = save_fp8(tiny("deepseek_v3"), tmp_path), torch.arange(1, 91)[None]
    with pypto_ops.patch_on_load():
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
    for count, expected in (9, 0), (90, 2):
        cache = model(text[:, : count - 1]).past_key_values
        step = functools.partial(model, text[:, count - 1 : count])
        assert calls(step, past_key_values=copy.deepcopy(cache))[OP] == expected
        close(step(past_key_values=cache).logits, stock(text[:, :count]).logits[:, -1:])


def test_a_replaced_attention_function_gets_whole_keys(pair, decode, calls, close, monkeypatch):
    stock, model = pair("deepseek_v3", OP)
    table = sys.modules[type(stock).__module__].ALL_ATTENTION_FUNCTIONS
    old = table["sdpa"]
    new = lambda module, q, k, *rest, **named: old(module, q, k.tanh(), *rest, **named)  # noqa: E731
    monkeypatch.setitem(table._global_mapping, "sdpa", new)
    assert not calls(decode(model))
    close(decode(model)(), decode(stock)())


def test_adapters_on_other_layers_and_merged_ones_are_absorbed(pair, decode, calls, close):
    models = []
    for model in pair("deepseek_v3"):
        torch.manual_seed(0)
        config = LoraConfig(r=2, target_modules=["q_b_proj", "o_proj"], init_lora_weights=False)
        models.append(get_peft_model(model, config))
    assert calls(decode(models[1]))[OP] == 2
    close(*(decode(model)() for model in models))
    model = pair("deepseek_v3")[0]
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["kv_b_proj"]))
    pypto_ops.patch(model)
    assert calls(decode(model.merge_and_unload()))[OP] == 2


def test_a_token_that_needs_gradients_is_expanded(pair, tokens, calls, close):
    def gradients(model):
        cache = model(tokens[:, :-1]).past_key_values
        logits = model(tokens[:, -1:], past_key_values=cache).logits
        return torch.autograd.grad(logits.sum(), model.model.layers[0].self_attn.kv_b_proj.weight)

    stock, model = pair("deepseek_v3")
    assert not calls(gradients, model)[OP]
    close(gradients(model), gradients(stock))


def test_autocast(pair, decode, calls):
    stock, model = pair("deepseek_v3")
    exact = decode(stock)()
    with torch.autocast("cpu", torch.bfloat16):
        assert calls(decode(model))[OP] == 2
        ours, theirs = decode(model)(), decode(stock)()
    assert ours.dtype == theirs.dtype
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_a_compiled_token_on_a_static_cache(family, pair, padded, close):
    graphs = []
    stock, model = pair(family, [OP, "sparse_attention", "top_keys"], num_hidden_layers=1)
    torch.compiler.reset()
    backend = lambda graph, _: graphs.append(graph.code) or graph  # noqa: E731
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    options = padded | {"cache_implementation": "static"}
    close(generated(model, **options), generated(stock, **options))
    _, token = graphs
    assert f"ops.pypto.{OP}" in token


def test_copies_are_patched_and_unpatch_gives_stock(pair, decode, calls):
    stock, model = pair("deepseek_v3", OP)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert calls(decode(twin)) == {OP: 2}
    pypto_ops.unpatch(model)
    assert torch.equal(decode(model)(), decode(stock)())
