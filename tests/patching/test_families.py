"""A patched model of each family uses the ops it should, and gives the stock model's answers."""

import copy
import itertools

import pytest
import torch

import pypto_ops

COMMON = {"linear", "rms_norm", "swiglu"}
LLAMA = COMMON | {"attention", "add_rms_norm", "rope"}
QWEN3 = COMMON | {"attention", "add_rms_norm", "qk_norm_rope"}
DELTA = QWEN3 | {"gated_rms_norm", "gated_delta_rule", "causal_conv1d"}
MOE = {"moe_experts", "moe_route"}
USED = {
    "llama": LLAMA,
    "qwen2": LLAMA,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3 | MOE,
    "qwen3_next": DELTA | MOE,
    "qwen3_5": DELTA,
    "qwen3_5_moe": DELTA | MOE,
    "qwen3_5_multimodal": DELTA,
    "deepseek_v4": COMMON | {"attention", "rope", "mhc_pre", "mhc_post", "moe_experts"},
}
# What a decoded token adds to that.
DECODING = {family: {"decoder_layers"} for family in USED} | {
    "qwen3_next": {"causal_conv1d_update", "decoder_layers"},
    "deepseek_v4": set(),
}
SKIPPED = {
    "deepseek_v4": {"o_a_proj"},  # a grouped projection
}


def generate(model, inputs, **options):
    torch.manual_seed(2)
    options |= {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    result = model.generate(**inputs, **options)
    return result.sequences, result.logits


@pytest.mark.slow_when(family=["qwen2", "qwen3_next", "qwen3_5_multimodal"])
def test_uses_its_ops_and_reports_the_rest(family, tiny, tokens, calls):
    model = tiny(family)
    report = pypto_ops.patch(model)
    skipped = {entry.module.rpartition(".")[2] for entry in report.skipped}
    assert skipped == SKIPPED.get(family, set()), report
    used = USED[family] | DECODING[family]
    assert set(calls(model.generate, tokens, max_new_tokens=2)) == used


def test_logits_and_gradients(family, pair, logits, padded, step, close):
    stock, patched = pair(family)
    close(logits(patched), logits(stock))
    # Stock's own fp32 gradients can be further from the truth than the tolerance allows.
    stock.double().set_experts_implementation("eager")
    close(step(patched, **padded), step(stock, **padded), check_dtype=False)


def test_generation_from_a_padded_batch(family, pair, padded, close):
    stock, patched = pair(family)
    close(generate(patched, padded), generate(stock, padded))


@torch.no_grad()
def test_cached_continuation(family, pair, tokens, close):
    def in_pieces(model):
        cache, pieces = None, []
        for piece in tokens.split([2, 1, 5, 1], dim=1):
            output = model(piece, past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            pieces.append(output.logits)
        return pieces

    stock, patched = pair(family)
    close(in_pieces(patched), in_pieces(stock))


def relative_error(result, exact):
    return ((result.float() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_5", "deepseek_v4"])
def test_half_precision_is_as_accurate_as_stock(family, dtype, pair, logits):
    # With every expert chosen, rounding cannot send a token to another one.
    settings = {"num_experts_per_tok": 4} if family == "deepseek_v4" else {}
    stock, patched = (model.to(dtype) for model in pair(family, **settings))
    exact = logits(copy.deepcopy(stock).float())
    assert logits(patched).dtype == dtype
    assert relative_error(logits(patched), exact) < 2 * relative_error(logits(stock), exact)


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_5", "deepseek_v4"])
def test_training_with_autocast_and_checkpointing(family, pair, tokens, step):
    def gradients(model):
        return torch.cat([value.flatten() for value in step(model, tokens).values()])

    settings = {"num_experts_per_tok": 4} if family == "deepseek_v4" else {}
    stock, patched = pair(family, **settings)
    exact = gradients(stock)
    errors = []
    for model in (stock, patched):
        model.gradient_checkpointing_enable()
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        errors.append(relative_error(gradients(model), exact))
    assert errors[1] < 2 * errors[0]


def peak_bytes(function, *args):
    with torch.profiler.profile(profile_memory=True) as profile:
        function(*args)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_5", "deepseek_v4"])
def test_training_takes_no_more_memory(family, dtype, pair, tokens, step):
    stock, patched = (peak_bytes(step, m.to(dtype), tokens.repeat(2, 14)) for m in pair(family))
    assert 0 < patched <= stock


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_still_recomputes(reentrant, pair, tokens, step, close):
    stock, patched = pair()
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    runs = []
    patched.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: runs.append(1))
    close(step(patched, tokens), step(stock, tokens))
    assert len(runs) == 2


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"do_sample": True}, {"cache_implementation": "static"}],
    ids=["beams", "sampling", "static"],
)
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_ways_to_generate(family, options, pair, padded, close):
    stock, patched = pair(family)
    close(generate(patched, padded, **options), generate(stock, padded, **options))


@pytest.mark.parametrize("cache", [None, "static"])
def test_sliding_window(cache, pair, tokens, padded, logits, close):
    stock, patched = pair(use_sliding_window=True, sliding_window=4, max_window_layers=1)
    assert not torch.allclose(logits(stock), logits(pair()[0]), atol=1e-2)
    for inputs in (padded, {"input_ids": tokens}):
        options = {"cache_implementation": cache}
        close(generate(patched, inputs, **options), generate(stock, inputs, **options))


def test_packed_sequences_and_custom_masks(pair, logits, close):
    stock, patched = pair()
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4], [0, 1, 0, 1, 2, 3, 4, 5, 6]])
    for inputs in (
        {"position_ids": positions, "use_cache": False},
        {"attention_mask": torch.randn(2, 1, 9, 9)},
        {"is_causal": False},
    ):
        close(logits(patched, **inputs), logits(stock, **inputs))


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v4"])
def test_every_form_of_the_experts_uses_swiglu(family, implementation, pair, calls, close):
    stock, patched = pair(family, "swiglu", experts_implementation=implementation)
    stock, patched = (model.model.layers[1].mlp.experts for model in (stock, patched))
    inputs = torch.randn(3, 32), torch.tensor([[0, 1], [1, 2], [3, 0]]), torch.rand(3, 2)
    close(patched(*inputs), stock(*inputs))
    assert calls(patched, *inputs)["swiglu"] > 0


def test_multimodal_model_with_an_image(pair, tokens, close):
    stock, patched = pair("qwen3_5_multimodal")
    is_image = (torch.arange(9) - 2).div(4, rounding_mode="floor").eq(0)[None]
    inputs = {
        "input_ids": tokens[:1].masked_fill(is_image, stock.config.image_token_id),
        "mm_token_type_ids": is_image.long(),
        "pixel_values": torch.randn(16, 24),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }
    close(generate(patched, inputs), generate(stock, inputs))


@pytest.mark.parametrize("op", sorted(DELTA - {"causal_conv1d_update"} | {"rope"}))
def test_each_op_works_alone(op, pair, logits, calls, close):
    stock, patched = pair("qwen3_5", ops=op)
    close(logits(patched), logits(stock))
    assert set(calls(logits, patched)) == {op}
