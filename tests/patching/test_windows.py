"""Models with a sliding window, sinks or a soft cap build no square mask, and give stock's results.

The comparisons include the rows of padding, to which eager attention gives values of its own.
"""

import copy
import functools
import sys

import peft
import pytest
import torch
import transformers

import pypto_ops

from .conftest import DENSE, SHARED_KEYS
from .squares import TOKENS, Watch, has_square

WINDOW = {"sliding_window": 5}
# Each family, and an argument that it gives to `attention`.
KINDS = {"mistral": "window", "gemma4": "window", "gemma2": "softcap", "gpt_oss": "sinks"}
EAGER = "gemma2", "gpt_oss"


def batch(is_padded=True, tokens=TOKENS):
    """One row is padded on the left, and one on the right by more than a window."""
    ids = torch.randint(1, 90, (3, tokens), generator=torch.Generator().manual_seed(3))
    mask = torch.ones_like(ids)
    mask[1, :7] = mask[2, -8:] = 0
    return {"input_ids": ids, "attention_mask": mask} if is_padded else {"input_ids": ids}


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("family", KINDS)
def test_prefill_and_training(family, is_padded, pair, step, close):
    stock, model = pair(family, **WINDOW)
    if family == "gemma4":  # Its six layers of unscaled scores magnify fp32's rounding.
        pypto_ops.patch(model, "attention")
        stock, model = stock.double(), model.double()
    inputs = batch(is_padded)
    with Watch() as watch:
        with torch.no_grad():
            logits = model(**inputs).logits
        gradients = step(model, **inputs)
    assert watch.has_run("attention", KINDS[family])
    assert not watch.has_square
    close(logits, stock(**inputs).logits)
    close(gradients, step(stock, **inputs))


@pytest.mark.parametrize("cache", ["sliding", "whole", "static"])
@pytest.mark.parametrize("family", ["gemma3", *EAGER])
@torch.no_grad()
def test_prefill_that_continues_a_cache(family, cache, pair, close):
    models, inputs, results = pair(family, **WINDOW), batch(), []
    for model in models:
        past = {
            "sliding": lambda config: transformers.DynamicCache(config=config),
            "whole": lambda config: transformers.DynamicCache(),
            "static": lambda config: transformers.StaticCache(config, max_cache_len=90),
        }[cache](model.config)
        results.append([])
        with Watch(*((59, keys) for keys in (63, 82, 90))) as watch:
            for start, end in (0, 3), (3, 23), (23, 82), (82, 83):
                ids, mask = inputs["input_ids"][:, start:end], inputs["attention_mask"][:, :end]
                results[-1].append(model(ids, attention_mask=mask, past_key_values=past).logits)
        assert watch.has_square == (model is models[0])
    close(results[1], results[0])


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("family", KINDS)
def test_generate(family, cache, pair, close):
    stock, model = pair(family, **WINDOW)
    inputs = {name: x[:2] for name, x in batch().items()} | {"cache_implementation": cache}
    inputs |= {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with Watch((TOKENS, TOKENS), (TOKENS, TOKENS + 3)) as watch:
        logits = model.generate(**inputs).logits
    assert not watch.has_square
    close(logits, stock.generate(**inputs).logits)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GraniteSWA", {}),
        ("MiMoV2Flash", {"v_head_dim": 8, "head_dim": 24, "mlp_layer_types": ["dense"] * 2}),
        ("Flint", {"num_local_experts": 2, "num_experts_per_tok": 2}),
    ],
)
def test_other_spellings_of_sinks(name, settings, step, close):
    cls = getattr(transformers, f"{name}ForCausalLM")
    types = {"layer_types": ["sliding_attention", "full_attention"]}
    torch.manual_seed(0)
    stock = cls(cls.config_class(**DENSE | WINDOW | types | settings))
    pypto_ops.patch(model := copy.deepcopy(stock), "attention")
    with Watch() as watch:
        gradients = step(model, **batch())
    assert watch.has_run("attention", "sinks")
    assert not watch.has_square
    close(gradients, step(stock, **batch()))


def multimodal(name):
    """Return a Gemma that takes images, stock and patched, and its keyword that marks them."""
    text = DENSE | WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
    if name == "Gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 1, "image_size": 4, "patch_size": 2}
        settings = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4}
    else:
        settings = {"text_config": text | SHARED_KEYS | {"use_bidirectional_attention": "vision"}}
    cls = getattr(transformers, f"{name}ForConditionalGeneration")
    torch.manual_seed(0)
    stock = cls(cls.config_class(**settings)).double().eval()
    pypto_ops.patch(model := copy.deepcopy(stock), "attention")
    return stock, model, "token_type_ids" if name == "Gemma3" else "mm_token_type_ids"


def images():
    """Some are longer than the window, or reach into the padding, or end their row."""
    types = torch.zeros(3, TOKENS, dtype=torch.long)
    types[0, :3] = types[0, 20:32] = types[0, -4:] = types[1, 5:9] = types[1, 10] = 1
    return types


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Gemma3", "Gemma4"])
def test_a_multimodal_gemma_trains(name, step, close):
    stock, model, keyword = multimodal(name)
    restarting = {"position_ids": torch.arange(TOKENS)[None] % 50}
    for inputs, is_square in (
        (batch(), False),
        (batch() | {keyword: 0 * images()}, False),
        (batch(False) | restarting, False),
        (batch() | {keyword: images()}, False),
        (batch(False) | {keyword: images()}, False),
        (batch(False) | restarting | {keyword: images()}, True),
    ):
        with Watch() as watch:
            gradients = step(model, **inputs)
        assert watch.has_square == is_square
        close(gradients, step(stock, **inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Gemma3", "Gemma4"])
@torch.no_grad()
def test_a_multimodal_gemma_generates(name, close):
    stock, model, keyword = multimodal(name)
    for cache, types in (None, images()), ("static", images()), ("static", 0 * images()):
        inputs = {name: x[:2] for name, x in (batch() | {keyword: types}).items()}
        inputs |= {"cache_implementation": cache, "max_new_tokens": 3}
        inputs |= {"output_logits": True, "return_dict_in_generate": True}
        with Watch((TOKENS, TOKENS), (TOKENS, TOKENS + 2)) as watch:
            logits = model.generate(**inputs).logits
        assert not watch.has_square
        close(logits, stock.generate(**inputs).logits)

    masks, inputs = [], batch() | {keyword: images(), "logits_to_keep": 30}
    close(model(**inputs).logits, stock(**inputs).logits)
    for each in stock, model:
        masks.append([])
        for layer in each.model.language_model.layers:
            layer.register_forward_pre_hook(
                lambda _, args, kwargs: masks[-1].append(kwargs["attention_mask"].clone()),
                with_kwargs=True,
            )
        each(**inputs)
    close(*masks)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_that_the_loss_ignores_takes_no_time_for_all_keys(side, pair, step, close):
    stock, model = pair("gemma2", "attention", **WINDOW)
    ids, mask = batch().values()
    mask[1:, -50:] = 0
    mask[1, :7] = 1
    mask = mask if side == "right" else mask.flip(1)
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    with torch.profiler.profile() as profile:
        gradients = step(model, **inputs)
    names = [event.name for event in profile.events()]
    assert names.count("pypto::_attention_forward") == 2
    assert names.count("pypto::_attention_backward") == 2
    close(gradients, step(stock, **inputs))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_other_derivatives_of_padding_are_stocks(pair, close):
    models = pair("gemma2", "attention", num_hidden_layers=1, **WINDOW)
    x, tangent = torch.randn(2, 3, 20, 32)
    results = []
    for model in models:

        def run(x, model=model):
            mask = batch(tokens=20)["attention_mask"]
            return model.model(inputs_embeds=x, attention_mask=mask).last_hidden_state

        with torch.autograd.forward_ad.dual_level():
            dual = run(torch.autograd.forward_ad.make_dual(x, tangent))
            forward = torch.autograd.forward_ad.unpack_dual(dual).tangent
        # This differentiates a backward pass, at a gradient of zeros.
        results.append((forward, torch.autograd.functional.jvp(run, x, tangent)))
    close(*results)


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("family", ["gemma3", "gemma2"])
@torch.no_grad()
def test_other_code_finds_stocks_mask(family, is_padded, pair, close):
    results = []
    for model in pair(family, **WINDOW):
        seen = []

        def hide_a_key(_, args, kwargs, seen=seen):
            mask = kwargs["attention_mask"]
            seen.append(None if mask is None else mask.clone())
            if mask is not None and is_padded:  # Otherwise stock's rows share their memory.
                mask[0, 0, 30:, 30] = mask[0, 0, 0, 1]

        for layer in model.model.layers:
            layer.register_forward_pre_hook(hide_a_key, with_kwargs=True)
        results.append((model(**batch(is_padded)).logits, seen))
    close(results[1], results[0])


@pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
@pytest.mark.parametrize("family", ["mistral", "gemma2"])
@torch.no_grad()
def test_torchs_constructors_copy_stocks_mask(family, pair, close):
    def copy_it(_, args, kwargs):
        mask = kwargs["attention_mask"]
        wide = (make(mask, dtype=torch.float64) for make in (torch.as_tensor, torch.asarray))
        seen.append([torch.tensor(mask), torch.ones(1).new_tensor(mask), *wide])

    seen = []
    for model in pair(family, "attention", **WINDOW):
        model.model.layers[0].register_forward_pre_hook(copy_it, with_kwargs=True)
        model(**batch())
    close(seen[1], seen[0])


@torch.no_grad()
def test_a_write_to_the_last_rows_reaches_the_whole_mask(pair, close):
    def hide_a_key(_, args, kwargs):
        kwargs["attention_mask"][:, :, -20:, :][..., 70].fill_(False)

    models = pair("mistral", "attention", **WINDOW)
    for model in models:
        model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    close(*(model(**batch()).logits for model in models))


@pytest.mark.parametrize("family", EAGER)
@torch.no_grad()
def test_attention_weights_that_are_asked_for(family, pair, calls, close):
    stock, model = pair(family, "attention", **WINDOW)
    inputs = batch(tokens=20)
    expected = stock(**inputs, output_attentions=True).attentions
    close(model(**inputs, output_attentions=True).attentions, expected)
    assert not calls(model, **inputs, output_attentions=True)
    # transformers has now left its hooks on the layers.
    assert calls(model, **inputs, output_hidden_states=True) == {"attention": 2}
    assert len(pypto_ops.report(model).patched) == 2

    model.config.output_attentions = True
    close(model(**inputs).attentions, expected)
    assert "its config asks for" in pypto_ops.report(model).skipped[0].reason
    model.config.output_attentions = False

    seen = []
    model.model.layers[1].self_attn.register_forward_hook(lambda *x: seen.append(x[2][1]))
    assert calls(model, **inputs) == {"attention": 1}
    close(seen[0], expected[1])
    assert ["has hooks" in each.reason for each in pypto_ops.report(model).skipped] == [True]


@pytest.mark.parametrize("family", EAGER)
def test_whoever_calls_the_layer_can_read_its_weights(family, pair, calls, close):
    x, results = torch.randn(1, 6, 32), []
    for model in pair(family, "attention"):
        layer, tables = (
            model.model.layers[0].self_attn,
            model.model.rotary_emb(x, torch.arange(6)[None]),
        )
        out, weights = layer(x, tables, None)
        with torch.no_grad():
            assert weights.requires_grad
        results.append(
            (out, weights + 0, torch.autograd.grad(weights.square().sum(), layer.q_proj.weight))
        )
    close(results[1], results[0])
    assert calls(layer, x, tables, None) == {"attention": 1}


@torch.no_grad()
def test_weights_that_are_read_late_are_those_of_the_call(pair, close):
    x, mask, results = torch.randn(1, 6, 32), torch.zeros(1, 1, 6, 6), []
    for model in pair("gpt_oss", "attention", attention_dropout=0.5):
        layer = model.model.layers[0].self_attn
        tables = model.model.rotary_emb(x, torch.arange(6)[None])
        weights = layer(x, tables, mask)[1]
        layer.train().sinks.add_(3)
        results.append(weights + 0)
    close(results[1], results[0])
    weights = layer.eval()(x, tables, mask)[1]
    mask[..., 0] = -1e4
    with pytest.raises(RuntimeError, match="modified in place"):
        weights + 0


def test_dropout_runs_as_stock(pair, step, calls, close):
    results = []
    for model in pair("gpt_oss", "attention", attention_dropout=0.4, **WINDOW):
        torch.manual_seed(3)
        results.append(step(model, **batch()))
    close(*results)
    assert calls(model.eval(), **batch()) == {"attention": 2}


@pytest.mark.parametrize("name", ["eager_attention_forward", "repeat_kv"])
@torch.no_grad()
def test_a_function_that_was_replaced_is_called(name, pair, calls, close, monkeypatch):
    stock, model = pair("gpt_oss", "attention", **WINDOW)
    file = sys.modules[type(stock).__module__]
    function = getattr(file, name)

    @functools.wraps(function)
    def other(*args, **kwargs):
        if name == "repeat_kv":
            return 2 * function(*args)
        return function(*args, **kwargs | {"scaling": 1.0})

    monkeypatch.setattr(file, name, other)
    for _ in range(2):
        close(model(**batch()).logits, stock(**batch()).logits)
        assert not calls(model, **batch())
        assert not pypto_ops.report(model).patched
        pypto_ops.patch(model, "attention")


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", EAGER)
def test_lora_with_checkpointing(family, reentrant, tiny, step, close):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(tiny(family, **WINDOW), config)
    pypto_ops.patch(model := copy.deepcopy(stock))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    with Watch() as watch:
        gradients = step(model, **batch())
    assert not watch.has_square
    close(gradients, step(stock, **batch()))


def test_a_checkpointed_layer_that_gave_its_weights_is_repeated_as_stock(pair, step, close):
    stock, model = pair("gpt_oss", "attention", **WINDOW)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    close(step(model, **batch(), output_attentions=True), step(stock, **batch()))


@pytest.mark.parametrize("tokens", [12, TOKENS])
@pytest.mark.parametrize("how", ["autocast", torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", EAGER)
@torch.no_grad()
def test_16_bits_are_as_close_to_fp32_as_stock(family, how, tokens, pair):
    models, inputs = pair(family, "attention", **WINDOW), batch(tokens=tokens)
    exact = models[0](**inputs).logits
    with torch.autocast("cpu", enabled=how == "autocast"), Watch() as watch:
        lowered = (each if how == "autocast" else each.to(how) for each in models[::-1])
        ours = next(lowered)(**inputs).logits
        assert watch.has_run("attention", KINDS[family])
        assert not watch.has_square
        theirs = next(lowered)(**inputs).logits
    assert ours.dtype == theirs.dtype
    # Either's error is a sum of roundings to 16 bits, of which stock has more.
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.slow
@pytest.mark.parametrize(("family", "is_padded"), [("gemma2", True), ("gpt_oss", False)])
def test_compiled_training(family, is_padded, pair, compiler, step, close):
    backend, graphs = compiler
    stock, model = pair(family, "attention", **WINDOW)
    if family == "gpt_oss":
        model.set_experts_implementation("batched_mm")
    model.model.compile(backend=backend, fullgraph=True)
    close(step(model, **batch(is_padded)), step(stock, **batch(is_padded)))
    assert [has_square(graph) for graph in graphs] == [False]


@pytest.mark.slow
@torch.no_grad()
def test_compiled_prefill_serves_any_length(pair, compiler, close):
    backend, graphs = compiler
    stock, model = pair("gemma2", "attention", **WINDOW)
    model(**batch(), output_hidden_states=True)
    model.compile(backend=backend, fullgraph=True)
    for tokens in TOKENS, 30, 12:
        inputs = batch(tokens=tokens) | {"output_hidden_states": True}
        close(model(**inputs).logits, stock(**inputs).logits)
    assert len(graphs) == 2
    assert not has_square(graphs[0])


@pytest.mark.slow
@pytest.mark.parametrize("family", [pytest.param("gemma3", marks=pytest.mark.slow), "gemma2"])
@torch.no_grad()
def test_a_compiled_prompt_continues_a_static_cache(family, pair, compiler, close):
    backend, graphs = compiler
    models, inputs, results = pair(family, "attention", **WINDOW), batch(tokens=103), []
    for model in models:
        past = transformers.StaticCache(model.config, max_cache_len=110)
        ids, mask = inputs.values()
        model(ids[:, :20], attention_mask=mask[:, :20], past_key_values=past)
        if model is models[1]:
            model.compile(backend=backend, fullgraph=True)
        results.append(model(ids[:, 20:], attention_mask=mask, past_key_values=past).logits)
    close(*results)
    assert [has_square(graph, keys) for graph in graphs for keys in (87, 110)] == [False] * 2


@pytest.mark.slow
@pytest.mark.parametrize("kept", [0, 30])
@torch.no_grad()
def test_compiled_layers_with_shared_keys(kept, pair, compiler, close):
    backend, graphs = compiler
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    stock, model = (each.double() for each in pair("gemma4", "attention", **WINDOW | layers))
    model.compile(backend=backend, fullgraph=True)
    close(*(each(**batch(), logits_to_keep=kept).logits for each in (model, stock)))
    assert set(map(has_square, graphs)) == {False}


@pytest.mark.slow
@torch.no_grad()
def test_compiling_with_symbolic_floats_ends(pair, compiler, close):
    """The compiler starts again when it finds floats that must be constants."""
    backend, graphs = compiler
    stock, model = pair("gemma2", "attention", num_hidden_layers=1, **WINDOW)

    def limited(*args):
        assert len(graphs) < 3
        return backend(*args)

    model.compile(backend=limited, fullgraph=True, dynamic=True)
    close(*(each(**batch(), use_cache=False).logits for each in (model, stock)))


@pytest.mark.slow
@pytest.mark.parametrize("part", ["model", "model.layers.0"])
@torch.no_grad()
def test_a_compiled_hook_may_write_to_the_mask(part, pair, compiler, close):
    stock, model = pair("mistral", "attention", num_hidden_layers=1, **WINDOW)

    def hide_a_key(_, args, kwargs):
        kwargs["attention_mask"].logical_and_(torch.arange(TOKENS) != 30)

    for each in stock, model:
        each.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    model.get_submodule(part).compile(backend="eager", fullgraph=True)
    close(model(**batch()).logits, stock(**batch()).logits)


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_attends_once(strict, pair, close):
    stock, model = pair("gemma2", "attention", num_hidden_layers=1, use_cache=False, **WINDOW)
    program = torch.export.export(model, (), batch(tokens=20), strict=strict)
    assert (
        sum(
            "softmax" in x or "attention" in x
            for x in (str(n.target) for n in program.graph.nodes if n.op == "call_function")
        )
        == 1
    )
    close(program.module()(**batch(tokens=20)).logits, stock(**batch(tokens=20)).logits)


def test_the_report_on_eager_attention_ignores_the_sdpa_entry(pair, logits, calls, monkeypatch):
    model, table = pair("gpt_oss", "attention")[1], transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(table, "sdpa", functools.partial(table["sdpa"]))
    assert calls(logits, model)["attention"]
    assert not pypto_ops.report(model).skipped
