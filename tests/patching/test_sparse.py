"""Qwen4, DeepSeek-V3.2 and GLM-5 on `top_keys` and `sparse_attention`."""

import copy
import pickle
import sys
from unittest import mock

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

import pypto_ops
from pypto_ops.patching.transformers.attention import latent
from pypto_ops.patching.transformers.attention.sparse import Chosen

OPS = ["sparse_attention", "top_keys"]
# With so many heads no two groups score zero, and a tie could fall either way.
QWEN4 = {"indexer_n_heads": 32, "indexer_budget": 4, "indexer_compress_ratio": 2}
# Each family's layers that attend, and those of them that have an indexer.
LAYERS = {"qwen4": (1, 1), "qwen4_moe": (1, 1), "deepseek_v32": (2, 2)}
LAYERS |= {"glm_moe_dsa": (2, 1), "glm5_next": (2, 1)}
families = pytest.mark.parametrize("family", LAYERS)
main_families = pytest.mark.parametrize("family", ["qwen4", "glm_moe_dsa"])


@pytest.fixture
def pair(pair):
    return lambda family, ops=None, **more: pair(
        family, ops, **(QWEN4 if family.startswith("qwen4") else {}) | more
    )


def part(model, name):
    return next(module for path, module in model.named_modules() if path.endswith(name))


def generated(model, **options):
    # The padding token's embedding is zero, so all keys would tie for it.
    options |= {"max_new_tokens": 5, "suppress_tokens": [0]}
    out = model.generate(**options, return_dict_in_generate=True, output_logits=True)
    return out.sequences, out.logits


def skips(model):
    return {entry.op: entry.reason for entry in pypto_ops.report(model).skipped}


@pytest.mark.slow_when(family=["qwen4_moe", "glm5_next"])
@families
def test_a_training_step_is_stocks(family, pair, padded, step, calls, close):
    stock, model = pair(family)
    found = []
    counts = calls(lambda: found.append(step(model, **padded)))
    assert (counts["sparse_attention"], counts["top_keys"]) == LAYERS[family]
    assert counts["sparse_attention_backward"] == LAYERS[family][0]
    assert not counts["attention"]
    close(found[0], step(stock, **padded))
    assert {entry.op for entry in pypto_ops.report(model).patched} >= set(OPS)


@pytest.mark.parametrize("family", ["qwen4", "deepseek_v32", "glm_moe_dsa", "glm5_next"])
def test_generation_is_stocks(family, pair, tokens, padded, calls, close):
    stock, model = pair(family)

    def compare(**options):
        found = []
        counts = calls(lambda: found.append(generated(model, **options)))
        close(found[0], generated(stock, **options))
        assert counts["top_keys"]
        assert counts["sparse_attention"] + counts["latent_attention"] >= 2 * LAYERS[family][0]
        assert bool(counts["latent_attention"]) == (family != "qwen4")
        assert not counts["attention"]

    compare(input_ids=tokens[:, :3])  # It outgrows the budget as it decodes.
    compare(**padded)
    compare(**padded, cache_implementation="static")
    compare(input_ids=tokens, num_beams=2)
    compare(input_ids=tokens[:1, :4].repeat(1, 3), prompt_lookup_num_tokens=3)


@pytest.mark.parametrize("batch", [1, 2])
@torch.no_grad()
def test_qwen4s_decoded_tokens_leave_the_cache_as_stocks_do(batch, pair, tokens, calls, close):
    models = pair("qwen4", indexer_budget=3, indexer_compress_ratio=3)
    caches = [model(tokens[:batch, :1]).past_key_values for model in models]
    for place in range(1, 9):
        token = tokens[:batch, place : place + 1]
        expected, found = models[0](token, past_key_values=caches[0]).logits, []
        with Operations() as seen:
            found.append(models[1](token, past_key_values=caches[1]).logits)
        assert "scatter_add_" not in seen.names
        assert ("top_keys" in seen.names) == (place >= 5)
        close(found[0], expected)
        layers = [cache.layers[1] for cache in caches]
        close(*((layer.compressed_states, layer.compression_tails) for layer in layers))


@pytest.mark.parametrize(("budget", "heads"), [(8, 1), (6, 32)])
@torch.no_grad()
def test_a_prompt_within_the_budget_spares_the_indexers_queries(budget, heads, pair, padded, close):
    stock, model = pair("qwen4", indexer_budget=budget)
    with Operations() as seen:
        found = model(**padded)
    assert ((2, 9, 33 * 64) in seen.shapes) == (heads == 32)
    results = found, stock(**padded)
    close(*((out.logits, out.past_key_values.layers[1].compressed_states) for out in results))


class Operations(TorchDispatchMode):
    """Notes the operations that ran, and the shapes of their results."""

    def __init__(self):
        super().__init__()
        self.names, self.shapes = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.add(func.overloadpacket.__name__)
        self.shapes.add(tuple(getattr(result, "shape", ())))
        return result


@main_families
def test_nothing_has_an_element_for_each_query_and_key(family, pair):
    def has_square(model):
        with Operations() as seen:
            model(torch.arange(74)[None] + 1, use_cache=False).logits.sum().backward()
        return any(sum(size in (37, 74, 75) for size in shape) > 1 for shape in seen.shapes)

    assert list(map(has_square, pair(family))) == [True, False]


LENGTHS = [8, 1, 2, 7]
POSITIONS = {"position_ids": torch.cat([torch.arange(length) for length in LENGTHS])[None]}
ENDS = {"cu_seq_lens_q": torch.tensor([0, 8, 9, 11], dtype=torch.int32)}


@main_families
def test_packed_documents_stay_apart(family, pair, tokens, calls, close):
    def results(model, logits):
        weights = part(model, "embed_tokens").weight, part(model, "o_proj").weight
        return logits, torch.autograd.grad(logits.sin().sum(2).mean(), weights)

    stock, model = pair(family)
    row, rows = tokens.flatten()[None], []
    expected = results(stock, torch.cat([stock(x).logits for x in row.split(LENGTHS, 1)], 1))
    model.model.rotary_emb.register_forward_hook(lambda _, x, out: rows.append(len(x[0])))

    def compare(count, **inputs):
        found, inputs = [], POSITIONS | {"use_cache": False} | inputs
        counts = calls(lambda: found.append(results(model, model(row, **inputs).logits)))
        assert all(counts[op] for op in OPS)
        assert rows.pop() == count
        close(found[0], expected)

    compare(1)
    compare(1, **ENDS)
    compare(len(LENGTHS), use_cache=True)
    compare(len(LENGTHS), **ENDS, attention_mask=torch.ones_like(row))
    twice = model(row.repeat(2, 1), **POSITIONS, use_cache=False).logits
    close(twice, expected[0].repeat(2, 1, 1))


@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen4", "indexer"), *(("glm_moe_dsa", x) for x in ("indexer", "1.self_attn", "layers.0"))],
)
def test_a_hook_sees_the_indices_in_stocks_order(family, name, pair, logits, calls):
    seen, models = [], pair(family, OPS)
    hooks = [
        part(model, name).register_forward_hook(
            lambda _, x, out: seen.append(out[-1] if isinstance(out, tuple) else out)
        )
        for model in models
    ]
    assert [set(calls(logits, model)) for model in models] == [set(), {"sparse_attention"}]
    assert torch.equal(*seen)
    assert skips(models[1])["top_keys"].endswith(f"{name} has hooks")
    hooks[1].remove()
    assert calls(logits, models[1])["top_keys"]


@torch.no_grad()
def test_whoever_calls_a_layer_gets_the_indices_in_stocks_order(pair):
    stock, model = pair("glm_moe_dsa")
    x = torch.randn(1, 9, 32)
    inputs = {"position_embeddings": stock.model.rotary_emb(x, torch.arange(9)[None])}
    inputs["attention_mask"] = torch.arange(10)[None]
    assert torch.equal(*(part(each, "layers.0")(x, **inputs)[-1] for each in (stock, model)))


@main_families
def test_the_indices_of_top_keys_are_not_copied(family, pair, padded, logits, monkeypatch):
    def in_range(chosen, stock=Chosen.in_range):
        found.append((indices := stock(chosen)) is chosen.indices)
        return indices

    found, model = [], pair(family)[1]
    monkeypatch.setattr(Chosen, "in_range", in_range)
    logits(model), generated(model, **padded), generated(model, inputs=padded["input_ids"][:1])
    assert set(found) == {True}


def test_collected_hidden_states_do_not_show_the_order(pair, logits, calls):
    model = pair("glm_moe_dsa")[1]
    assert calls(logits, model, output_hidden_states=True)["top_keys"] == 1


def test_indices_that_a_hook_gives_mean_what_they_do_in_the_mask(pair, logits, calls, close):
    indices = torch.tensor([0, 0, 3, 9, 50, -1, -7]).repeat(2, 9, 1)
    indices[0, 4] = -1
    stock, model = pair("qwen4")
    for each in stock, model:
        part(each, "indexer").register_forward_hook(lambda *_: indices)
    assert calls(logits, model)["sparse_attention"] == 1
    close(logits(model), logits(stock))


@pytest.mark.parametrize(
    ("name", "left", "is_first"),
    [
        ("select_topk_indices", {"sparse_attention"}, False),
        ("select_compression_indices", {"sparse_attention"}, True),
        ("build_attention_mask_from_topk", set(), True),
        ("build_selection_mask", set(), False),
    ],
)
def test_code_that_was_replaced_runs(name, left, is_first, pair, logits, calls, close, monkeypatch):
    stock, model = pair("qwen4", OPS)
    home = sys.modules[type(stock).__module__]
    home = home if hasattr(home, name) else transformers.masking_utils
    old = getattr(home, name)
    monkeypatch.setattr(home, name, lambda *args, **named: old(*args, **named).roll(1, 1))
    if is_first:
        pypto_ops.patch(model, OPS)
    assert set(calls(logits, model)) == left
    assert skips(model).keys() == set(OPS) - left
    close(logits(model), logits(stock))


def test_other_attention_and_dropout_get_the_mask(pair, tokens, step, calls, close):
    stock, model = pair("deepseek_v32", attention_dropout=0.3)
    found = []
    for each in stock, model:
        torch.manual_seed(0)
        assert not calls(lambda each=each: found.append(step(each, tokens)))["sparse_attention"]
    close(*found)
    for each in stock, model:
        each.eval().set_attn_implementation("eager")
    assert not calls(model, tokens).keys() & set(OPS)
    close(*(each(tokens, output_attentions=True).attentions for each in (model, stock)))


@pytest.mark.parametrize(("family", "use_reentrant"), [("qwen4", True), ("glm_moe_dsa", False)])
@pytest.mark.filterwarnings("ignore:target_parameters")
def test_lora_with_checkpointing(family, use_reentrant, pair, tokens, step, calls, close):
    models = []
    for model in pair(family):
        torch.manual_seed(0)
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        models.append(get_peft_model(model, config))
    counts = calls(step, models[1], tokens)
    assert (counts["sparse_attention"] // 2, counts["top_keys"] // 2) == LAYERS[family]
    close(*(step(model, tokens) for model in models))
    close(*(generated(model.eval(), input_ids=tokens) for model in models))


@main_families
def test_autocast(family, pair, tokens, calls):
    # Rounding could tip a choice of keys, so all fit the budget.
    budget = {"indexer_budget" if family == "qwen4" else "index_topk": 16}
    stock, model = pair(family, **budget)
    mask = torch.ones_like(tokens).index_fill(1, torch.tensor(0), 0)
    exact = stock(tokens, mask).logits[:, 1:]
    with torch.autocast("cpu", torch.bfloat16):
        counts = calls(generated, model, input_ids=tokens, attention_mask=mask)
        ours, theirs = (each(tokens, mask).logits[:, 1:] for each in (model, stock))
    assert all(counts[op] for op in OPS)
    assert ours.dtype == theirs.dtype
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.slow
@main_families
def test_it_compiles_to_one_graph(family, pair, tokens, padded, close):
    graphs, row = [], tokens.flatten()[None]
    stock, model = pair(family, [*OPS, "gated_delta_rule", "causal_conv1d"])
    backend = lambda graph, _: graphs.append(graph.code) or graph  # noqa: E731
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    close(*(each(**padded, use_cache=False).logits for each in (compiled, stock)))
    assert [graphs[0].count(f"ops.pypto.{op}") for op in OPS] == list(LAYERS[family])
    expected = torch.cat([stock(each).logits for each in row.split(LENGTHS, 1)], 1)
    close(compiled(row, **POSITIONS, use_cache=False).logits, expected)


@main_families
def test_copies_are_patched_and_unpatch_gives_stock(family, pair, logits, calls):
    stock, model = pair(family, OPS)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert set(calls(logits, twin)) == set(OPS)
    pypto_ops.unpatch(model)
    assert not calls(logits, model)
    assert torch.equal(logits(model), logits(stock))


@pytest.mark.parametrize("op", OPS)
def test_each_op_runs_without_the_other(op, pair, logits, calls, close):
    stock, model = pair("deepseek_v32", op)
    assert calls(logits, model) == {op: 2}
    close(logits(model), logits(stock))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["deepseek_v32", pytest.param("glm5_next", marks=pytest.mark.slow)]
)
def test_an_npu_gathers_the_latents_once_for_all_heads(family, npu, pair, padded, step, close):
    """With expanded keys, the kernel would take a loop step for each head of each query."""
    sizes = {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 16}
    sizes |= {"qk_rope_head_dim": 16, "head_dim": 16, "index_head_dim": 32}
    ops = ["sparse_attention", "latent_attention"]
    stock, model = pair(family, ops, **(sizes if family == "deepseek_v32" else {}))
    inputs = {name: value.to(npu) for name, value in padded.items()}
    kv_heads = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.pypto._sparse_attention_forward.default:
                kv_heads.append(args[1].shape[1])
            return func(*args, **(kwargs or {}))

    with Watch(), pypto_ops.record() as trained:
        found = step(model.to(npu), **inputs)
    close(found, step(stock, **padded), check_device=False)
    assert kv_heads == [1, 1]
    assert not any(call.fallback for call in trained)
    # With a limit of five tokens' absorbed queries, each layer needs two calls.
    config = model.config.get_text_config()
    width = config.kv_lora_rank + config.qk_rope_head_dim
    with mock.patch.object(latent, "MAX_ELEMENTS", 2 * 4 * 5 * width), Watch():
        close(step(model, **inputs), step(stock, **padded), check_device=False)
    assert kv_heads == [1] * 6
    with torch.no_grad(), pypto_ops.record() as served:
        close(model.eval()(**inputs).logits.cpu(), stock.eval()(**padded).logits)
    assert [call.op for call in served] == ["latent_attention"] * 2
