"""Each document of a packed batch has the logits and gradients that it has alone."""

import copy
import threading

import accelerate
import datasets
import peft
import pytest
import torch
import transformers
import trl

import pypto_ops
from pypto_ops.patching.transformers.packing import boundaries

from .squares import TOKENS, Watch, has_square

LENGTHS = 5, 1, 2, TOKENS - 15, 7
SOURCES = "position_ids", "seq_idx", "cu_seq_lens_q"
WINDOW = {"sliding_window": 4}


def documents(lengths=LENGTHS):
    tokens = torch.randint(1, 90, (sum(lengths),), generator=torch.Generator().manual_seed(2))
    return [{"input_ids": each.tolist()} for each in tokens.split(lengths)]


def packed(*sources, lengths=LENGTHS):
    options = {"return_seq_idx": True, "return_flash_attn_kwargs": True}
    batch = transformers.DataCollatorWithFlattening(**options)(documents(lengths))
    return {name: batch[name] for name in ("input_ids", *(sources or batch))}


def alone(model, lengths=LENGTHS):
    each = (torch.tensor([document["input_ids"]]) for document in documents(lengths))
    return torch.cat([model(tokens, use_cache=False).logits for tokens in each], 1)


def with_gradients(model, logits):
    model.zero_grad()
    logits.logsumexp(-1).mean().backward()
    return {"logits": logits} | {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.slow_unless(family=["qwen3", "qwen3_5", "mistral", "gpt_oss"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("qwen3", {}),
        ("qwen3_moe", {}),
        ("qwen3_next", {}),
        ("qwen3_5", {}),
        ("qwen3_5_multimodal", {}),
        ("mistral", {"sliding_window": 68}),
        ("gemma3", WINDOW),
        ("gemma2", WINDOW),
        ("gpt_oss", WINDOW),
    ],
)
def test_documents_stay_apart_without_a_square_mask(family, settings, pair, close):
    stock, model = pair(family, **settings)
    expected = with_gradients(stock, alone(stock))
    for source in SOURCES:
        with Watch() as watch:
            close(with_gradients(model, model(**packed(source), use_cache=False).logits), expected)
        assert not watch.has_square
        assert watch.has_run("attention")
        is_recurrent = "qwen3_5" in family or "next" in family
        assert watch.has_run("gated_delta_rule") == watch.has_run("causal_conv1d") == is_recurrent


def test_stock_qwen3_5_leaks_with_only_positions(pair):
    """The manual says so."""
    stock = pair("qwen3_5")[0]
    logits = stock(**packed("position_ids"), use_cache=False).logits
    assert (logits - alone(stock)).abs().max() > 0.1


@pytest.mark.parametrize(("family", "settings"), [("qwen3_5", {}), ("mistral", WINDOW)])
@torch.no_grad()
def test_the_cache_that_a_model_makes_unasked_is_no_obstacle(family, settings, pair, close):
    stock, model = pair(family, **settings)
    for lengths in (LENGTHS, (1, 2, 1), (3, 1, 1, 1), (1,)):
        for source in SOURCES:
            close(model(**packed(source, lengths=lengths)).logits, alone(stock, lengths))
    inputs = packed(lengths=(9,))
    caches = model(**inputs).cache, stock(inputs["input_ids"]).cache
    close(*(stock(torch.tensor([[3]]), cache=cache).logits for cache in caches))


@torch.no_grad()
def test_positions_that_transformers_takes_for_one_document(pair, tokens, padded, close):
    stock, model = pair()
    skipping, falling = torch.tensor([[0, 1, 2, 7, 8, 9, 20, 21, 22], [0, 1, 2, 0, 1, 2, 3, 4, 5]])
    for inputs in (
        lambda: {"position_ids": skipping[None], "use_cache": False},
        lambda: {"position_ids": skipping[None]},
        lambda: {"position_ids": skipping[None].clamp(max=8)},
        lambda: {"position_ids": skipping[None] / 4},
        lambda: {"position_ids": falling[None], "attention_mask": padded["attention_mask"]},
        lambda: {"position_ids": falling[None], "cache": transformers.DynamicCache()},
    ):
        close(model(tokens, **inputs()).logits, stock(tokens, **inputs()).logits)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@torch.no_grad()
def test_vmap_over_positions_that_do_not_restart(pair, tokens, close):
    stock, model = pair()
    positions = torch.arange(9) + torch.tensor([[0], [3]])
    mapped = torch.vmap(lambda x, places: model(x[None], position_ids=places[None]).logits[0])
    close(mapped(tokens, positions), stock(tokens, position_ids=positions).logits)


@pytest.mark.parametrize(
    "flags",
    [
        {"position_ids_start": 2},
        {"return_position_ids": False, "return_seq_idx": True},
        {"return_position_ids": False, "return_flash_attn_kwargs": True},
    ],
)
@torch.no_grad()
def test_the_flags_of_the_flattening_collator(flags, pair, close):
    stock, model = pair("qwen3_5")
    batch = transformers.DataCollatorWithFlattening(**flags)(documents())
    close(model(**batch).logits, alone(stock))


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:_compile flag")
@pytest.mark.parametrize(("family", "settings"), [("qwen3_5", {}), ("mistral", WINDOW)])
@torch.no_grad()
def test_flex_attention(family, settings, pair, close):
    stock, model = pair(family, **settings)
    model.config._attn_implementation = "flex_attention"
    with torch.compiler.set_stance("force_eager"):
        for source in SOURCES:
            close(model(**packed(source)).logits, alone(stock))
        mask = torch.ones(1, TOKENS, dtype=torch.long)
        close(model(**packed(), attention_mask=mask).logits, alone(stock))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(("family", "settings"), [("qwen3_5", {}), ("mistral", WINDOW)])
@torch.no_grad()
def test_several_rows_and_padding(family, settings, attention, pair, close):
    stock, model = pair(family, attn_implementation=attention, **settings)
    rows, lengths = [[3, 1, 9], [6, 2]], (3, 1, 9, 6, 2)
    tokens = packed(lengths=lengths)["input_ids"][0].split([13, 8])
    collate = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0)
    batch = collate(
        [{"input_ids": x.tolist(), "seq_lengths": row} for x, row in zip(tokens, rows, strict=True)]
    )
    is_real, expected = batch["input_ids"] != 0, alone(stock, lengths)[0]
    for source in SOURCES:
        close(model(batch["input_ids"], **{source: batch[source]}).logits[is_real], expected)
    # Padding on the left belongs to the first document, which must not see it.
    tokens, index = batch["input_ids"], batch["seq_idx"]
    tokens[1], index[1] = tokens[1].roll(5), torch.tensor([0] * 11 + [1] * 2)
    logits = model(tokens, seq_idx=index, attention_mask=(tokens != 0).long()).logits
    close(logits[tokens != 0], expected)


@pytest.mark.parametrize("ops", ["gated_delta_rule", "causal_conv1d"])
@torch.no_grad()
def test_either_recurrent_op_is_enough(ops, pair, tokens, calls, close):
    stock, model = pair("qwen3_5", ops)
    for source in SOURCES:
        close(model(**packed(source)).logits, alone(stock))
    assert set(calls(model, tokens)) == {ops}


@pytest.mark.slow_unless(family="qwen3", attention="sdpa")
@pytest.mark.parametrize(
    ("family", "attention"), [("qwen3_5", "sdpa"), ("qwen3", "sdpa"), ("qwen3", "eager")]
)
@torch.no_grad()
def test_tune_keeps_documents_apart(family, attention, pair, tokens, close, monkeypatch):
    monkeypatch.setattr("pypto_ops.patching.tuning._speed_up", lambda *_: 0.5)
    stock, model = pair(family, attn_implementation=attention)
    for source in SOURCES[:2]:
        pypto_ops.tune(model, **packed(source))
        close(model(**packed(source)).logits, alone(stock))
    assert not pypto_ops.tune(model, input_ids=tokens, position_ids=torch.arange(9)[None]).patched


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_each_batch_with_its_documents(
    reentrant, pair, close, monkeypatch
):
    stock, model = (each.train() for each in pair("qwen3_5"))
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    searches, search = [], boundaries.find
    monkeypatch.setattr(boundaries, "find", lambda *args: searches.append(1) or search(*args))
    logits = model(**packed("position_ids")).logits
    model(**packed("position_ids", lengths=LENGTHS[::-1]))
    results = []
    thread = threading.Thread(target=lambda: results.append(with_gradients(model, logits)))
    thread.start()
    thread.join()
    close(results, [with_gradients(stock, alone(stock))])
    assert len(searches) == 2


def test_checkpointing_that_offloads_a_positional_mask(close):
    """GPT-2 hands its layers the mask by position, so checkpointing saves it as an input."""
    sizes = {"vocab_size": 96, "n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.15}
    settings = sizes | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    stock = transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings)).train()
    pypto_ops.patch(model := copy.deepcopy(stock))
    model.activation_checkpointing_enable({"use_reentrant": False})
    with torch.autograd.graph.save_on_cpu():
        logits = model(**packed()).logits
    close(with_gradients(model, logits), with_gradients(stock, alone(stock)))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_autocast_is_as_close_to_fp32_as_stock(family, pair):
    stock, model = pair(family)
    exact = alone(stock)
    with torch.autocast("cpu", torch.bfloat16), Watch() as watch:
        ours, theirs = model(**packed()).logits, alone(stock)
    assert watch.has_run("attention")
    # Either's error is a sum of roundings to 8 bits, of which stock has more.
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


@torch.no_grad()
def test_other_code_finds_the_real_mask(pair, close):
    stock, model = pair("mistral", **WINDOW)
    inputs, seen = packed("position_ids") | {"use_cache": False}, []

    def hide_a_key(_, args, kwargs):
        mask = kwargs["attention_mask"]
        seen.append((mask.shape, mask.dtype, mask.clone()))
        mask[0, 0][11:, 10] = False

    pypto_ops.unpatch(model.model.layers[0])
    close(model(**inputs).logits, alone(stock))
    for each in (stock, model):
        each.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    close(model(**inputs).logits, stock(**inputs).logits)
    assert seen[0][:2] == seen[1][:2]
    assert torch.equal(seen[0][2], seen[1][2])


def test_attention_dropout_keeps_documents_apart(pair, close):
    stock, model = (each.train() for each in pair(attention_dropout=0.3))
    results = []
    for each, source in ((stock, "position_ids"), (model, "seq_idx")):
        torch.manual_seed(0)
        results.append(each(**packed(source), use_cache=False).logits)
    close(*results)


@torch.no_grad()
def test_a_device_map_builds_no_mask(pair, close):
    stock, model = pair("qwen3_5")
    accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    with Watch() as watch:
        logits = model(**packed()).logits
    close(logits, alone(stock))
    assert not watch.has_square


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cu_seq_lens_q", [1, 4, 9]),
        ("cu_seq_lens_q", [0, 5, 4, 9]),
        ("cu_seq_lens_q", [0, 4, 10]),
        ("cu_seq_lens_q", [0.0, 9.0]),
        ("cu_seq_lens_q", [[0, 9]]),
        ("seq_idx", [[0, 0, 1]]),
    ],
)
def test_bad_boundaries_raise(name, value, pair, tokens):
    with pytest.raises(ValueError, match=name):
        pair(ops="attention")[1](tokens[:1], **{name: torch.tensor(value)})


@pytest.mark.parametrize("name", SOURCES[1:])
def test_boundaries_must_be_tensors(name, pair, tokens):
    with pytest.raises(TypeError, match=f"{name} must be a tensor"):
        pair(ops="attention")[1](tokens[:1], **{name: [0, 9]})


@pytest.mark.slow_when(family="qwen3_5")
@pytest.mark.parametrize(
    ("family", "source", "settings"),
    [
        ("qwen3", "cu_seq_lens_q", {"num_hidden_layers": 1}),
        ("qwen3_5", "position_ids", {}),
    ],
)
def test_one_compiled_graph_serves_any_boundaries(family, source, settings, pair, compiler, close):
    backend, graphs = compiler
    stock, model = (each.train() for each in pair(family, **settings))
    model.activation_checkpointing_enable()
    model.compile(backend=backend, fullgraph=True)
    for lengths in (LENGTHS, LENGTHS[::-1] if source == "cu_seq_lens_q" else (TOKENS,)):
        logits = model(**packed(source, lengths=lengths), use_cache=False).logits
        close(with_gradients(model, logits), with_gradients(stock, alone(stock, lengths)))
    assert [has_square(graph) for graph in graphs] == [False]


@pytest.mark.slow
@torch.no_grad()
def test_a_sliding_window_compiles_for_any_length(pair, compiler, close):
    backend, graphs = compiler
    stock, model = pair("mistral", num_hidden_layers=1, **WINDOW)
    model.compile(backend=backend, fullgraph=True)
    for lengths in ((9, 2, 6), (7, 5), LENGTHS):
        inputs = packed("position_ids", lengths=lengths)
        close(model(**inputs, use_cache=False).logits, alone(stock, lengths))
    assert len(graphs) == 2


@pytest.mark.slow
@pytest.mark.parametrize("is_patched", [True, False])
@torch.no_grad()
def test_layers_that_are_compiled_by_themselves(is_patched, pair, compiler, close):
    backend, graphs = compiler
    stock, model = pair()
    for layer in model.model.layers:
        if not is_patched:
            pypto_ops.unpatch(layer)
        layer.compile(backend=backend, fullgraph=True)
    for lengths in (LENGTHS, LENGTHS[::-1], (3, 4), (2, 4, 5), (1, 8, 2, 2, 1, 3)):
        inputs = packed("position_ids", lengths=lengths)
        close(model(**inputs, use_cache=False).logits, alone(stock, lengths))
    assert len(graphs) == 2
    assert has_square(graphs[0]) != is_patched


@torch.no_grad()
def test_an_exported_model_reads_its_positions(pair, close):
    stock, model = pair("qwen3_5")
    inputs = packed("position_ids", lengths=(9,)) | {"use_cache": False}
    any_length = {1: torch.export.Dim.DYNAMIC}
    shapes = {"input_ids": any_length, "position_ids": any_length, "use_cache": None}
    program = torch.export.export(model, (), inputs, dynamic_shapes=shapes).module()
    close(program(**packed("position_ids"), use_cache=False).logits, alone(stock))


def test_trainer_with_the_flattening_collator(pair, calls, close, tmp_path):
    """Stock Qwen3.5 cannot pack, so it gets the same documents padded."""
    stock, model = pair("qwen3_5", fused_loss=True)
    settings = {"max_steps": 1, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 3}
    settings |= {"optim": "sgd", "learning_rate": 1.0, "gradient_checkpointing": True}
    settings |= {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    data = datasets.Dataset.from_list(documents((5, 3, 2, 11, 7, 4)))

    def train(model, collate):
        arguments = transformers.TrainingArguments(tmp_path, **settings)
        trainer = transformers.Trainer(model, arguments, collate, data)
        results.append((trainer.train().training_loss, model.state_dict()))

    results = []
    train(stock, trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0))
    assert calls(train, model, transformers.DataCollatorWithFlattening())["linear_cross_entropy"]
    close(*results)


@pytest.mark.parametrize(
    ("options", "has_lora"), [({"packing": True}, False), ({"padding_free": True}, True)]
)
def test_sft_trainer_and_then_generate(options, has_lora, pair, tokens, close, tmp_path):
    stock, model = pair("qwen3_5", fused_loss=True)
    settings = {"max_steps": 1, "per_device_train_batch_size": 8, "bf16": False}
    settings |= {"max_length": 16 if "packing" in options else None}
    settings |= {"optim": "sgd", "learning_rate": 1.0, "use_cpu": True, "report_to": "none"}
    settings |= {"save_strategy": "no", "disable_tqdm": True}
    data = datasets.Dataset.from_list(documents((5, 3, 2, 11, 7, 4)))
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    results = []
    for each in (stock, model):
        arguments = trl.SFTConfig(tmp_path, **settings, **options if each is model else {})
        lora = peft.LoraConfig(target_modules="all-linear") if has_lora else None
        torch.manual_seed(0)
        trainer = trl.SFTTrainer(
            each, arguments, train_dataset=data, processing_class=tokenizer, peft_config=lora
        )
        with Watch() as watch:
            loss = trainer.train().training_loss
        text = trainer.model.eval().generate(input_ids=tokens, max_new_tokens=3)
        results.append((loss, each.state_dict(), text))
    assert watch.has_run("gated_delta_rule")
    close(*results)
