"""`decoder_layers` on the NPU: each of its routes, its launches, and what it asks of a card."""

from dataclasses import replace

import pytest
import torch

import pypto_ops
from benchmarks.modelled.decoder_layers import MODELS, w4a16, w8a8
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import OPS
from pypto_ops.kernels.decoding.decoder_layers import group_sizes
from pypto_ops.npu.launch import capture
from pypto_ops.ops.decoding import _layer_samples as samples
from pypto_ops.ops.decoding._blocks import (
    Projection,
    make_fp8,
    make_int4,
    make_int8,
    make_plain,
    make_static_int8,
)
from pypto_ops.ops.decoding._layers import Layer
from pypto_ops.ops.products import quantized_linear
from pypto_ops.sim._hollow import hollow
from pypto_ops.testing.maker import copy_to, reversed_axes
from pypto_ops.testing.values import check_call

OP = OPS[torch.ops.pypto.decoder_layers.default]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def biased_int8(make, features, size):
    return replace(make_int8(make, features, size), bias=make(features))


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def dense(make, weights, shape, keys, first=0):
    """Its caches are ``keys`` rows of larger ones, whose other rows must not be used."""
    buffers = (torch.full(shape, torch.nan, dtype=make.dtype) for _ in range(2))
    caches = (buffer[:, :, first : first + keys] for buffer in buffers)
    return Layer(weights, [cache.copy_(make(*cache.shape)) for cache in caches])


def one_token(make, keys, first=0):
    weights = samples.attention(make, 96, (4, 2), 32, normed=True, gated=True, projection=make_int4)
    weights |= samples.mlp(make, 96, 160, make_int4)
    layer = dense(make, weights, (1, 2, keys + first + 3, 32), keys, first)
    return samples.arguments(make(1, 1, 96), [layer], **samples.tables(make, 1, 1, 16), gated=True)


def padded(make, batch, tokens, keys, sequences=None):
    """Int8 tokens are tried in fp32, where a rounding before theirs hardly ever changes a level."""
    weights = samples.attention(make, 72, (4, 2), 16, projection=biased_int8)
    weights |= samples.mlp(make, 72, 83, biased_int8)
    layer = dense(make, weights, (batch, 2, keys + 5, 16), keys)
    mask = make.mask(sequences or batch, 1, tokens, keys)
    mask[0, 0, 0] = False  # As for a token that pads a short prompt.
    settings = samples.tables(make, batch, tokens, 16) | {"mask": mask, "quantize_input": True}
    return samples.arguments(make(batch, tokens, 72), [layer], **settings)


def static_or_fp8(make, rows, is_static):
    """Each of its products has an input scale of its own, or else an FP8 weight."""
    steps = iter(torch.linspace(0.01, 0.04, 7))

    def projection(make, *shape):
        if is_static:
            return replace(make_int8(make, *shape), input_scale=next(steps))
        return make_fp8(make, *shape)

    weights = samples.attention(make, 64, (2, 1), 32, projection=projection)
    layer = dense(make, weights | samples.mlp(make, 64, 48, projection), (rows, 1, 8, 32), 5)
    settings = samples.tables(make, 1, 1, 32) | {"quantize_input": is_static}
    return samples.arguments(make(rows, 1, 64), [layer], **settings)


def causal(make, batch, tokens, keys):
    weights = samples.attention(make, 64, (16, 2), 16)
    layer = dense(make, weights, (batch, 2, keys, 16), keys)
    x = make(batch, tokens, 64)
    return samples.arguments(x, [layer], **samples.tables(make, 1, tokens, 16))


def paged(make, lengths, tokens=None):
    """Each sequence has pages of its own, in no order."""
    pages, counts = -(-max(lengths) // 16), tokens or [1] * len(lengths)
    table = torch.randperm(len(lengths) * pages, generator=make.generator).view(-1, pages).int()
    slots = [
        table[sequence, key // 16] * 16 + key % 16
        for sequence, (length, count) in enumerate(zip(lengths, counts, strict=True))
        for key in range(length - count, length)
    ]
    paging = {"slots": ints(*slots), "block_table": table, "lengths": ints(*lengths)}
    paging["query_starts"] = tokens and ints(0, *tokens).cumsum(0, dtype=torch.int32)
    layer = samples.cached(make, samples.attention(make, 64, (4, 2), 16), table.numel(), 16, 2, 16)
    x = make(1, len(slots), 64)
    return samples.arguments(x, [layer], **samples.tables(make, 1, len(slots), 16), **paging)


def recurrent(make, batch, tokens, keeps_history):
    x = make(batch, tokens, 96)
    weights, (conv_state, state) = samples.delta(make, x, (1, 2), (32, 16), make_int4)
    if keeps_history:
        state = make(tokens + 1, *state.shape, dtype=FP32)
    conv_state = make(*conv_state.shape[:2], 7)
    return samples.arguments(x, [Layer(weights, [conv_state, state])], style="one_plus")


def experts(make, rows, shared):
    """In fp32, where rounding does not change which experts are the best."""
    weights = samples.attention(make, 272, (1, 1), 16) | samples.experts(make, 272, 48, 6, shared)
    layer = dense(make, weights, (rows, 1, 4, 16), 3)
    settings = samples.tables(make, 1, 1, 16) | {"top_k": 3, "renormalize": bool(shared)}
    return samples.arguments(make(rows, 1, 272), [layer], **settings)


def quantised_experts(make, rows, projection, quantize_input=False, sizes=(1024, 288), top_k=2):
    """Each product takes several loop steps."""
    weights = samples.attention(make, sizes[0], (1, 1), 16)
    weights |= samples.experts(make, *sizes, top_k + 2, projection=projection)
    layer = dense(make, weights, (rows, 1, 4, 16), 3)
    settings = samples.tables(make, 1, 1, 16) | {"top_k": top_k, "quantize_input": quantize_input}
    return samples.arguments(make(rows, 1, sizes[0]), [layer], **settings)


def gemma(make, batch, tokens, keys, window):
    """Its keys are its values, and its mask is additive."""
    x = make(batch, tokens, 96)
    weights = samples.without(samples.attention(make, 96, (4, 2), 32, normed=True), "v_")
    weights |= samples.mlp(make, 96, 83) | samples.post_norms(make, 96) | {"sinks": make(4)}
    weights |= samples.layer_input(make, x, 24) | {"layer_scalar": make(1)}
    layer = dense(make, weights, (batch, 2, keys + 5, 32), keys, 2)
    settings = {"windows": [window], "softcap": 2.0, "value_norm": True, "activation": "gelu"}
    settings |= samples.tables(make, 1, tokens, 32) | {"mask": make(batch, 1, tokens, keys)}
    return samples.arguments(x, [layer], style="one_plus", **settings)


def paged_window(make, window):
    x, weights, names, caches, *rest = paged(make, [130, 7, 260], [5, 7, 1])
    settings = dict(zip(samples.DEFAULTS, rest, strict=True)) | {"windows": [window]}
    return x, [*weights, make(4)], f"{names} sinks", caches, *settings.values()


def stack(make, count, keys=3, capacity=9, rows=1):
    weights = (samples.attention(make, 32, (1, 1), 16) for _ in range(count))
    layers = [dense(make, each, (rows, 1, capacity, 16), keys) for each in weights]
    return samples.arguments(make(rows, 1, 32), layers, **samples.tables(make, 1, 1, 16))


# The cases of one function share a variant, unless they differ in what it compiles in.
ROUTES = {
    "W4A16, the first token": (BF16, one_token, 1),
    "W4A16, a window of the cache": (BF16, one_token, 700, 40),
    "W4A16, several spans": (BF16, one_token, 1100),
    "W4A16, long spans": (BF16, one_token, 3100),
    "W8A8, 16 sequences": (FP32, padded, 16, 1, 9),
    "W8A8, 16 tokens": (FP32, padded, 1, 16, 1030),
    "W8A8, one mask for several tokens of several sequences": (FP32, padded, 3, 7, 20, 1),
    "W8A8 with static scales": (FP32, static_or_fp8, 3, True),
    "FP8": (BF16, static_or_fp8, 1, False),
    "causal, tokens that are all the keys": (FP16, causal, 2, 5, 5),
    "causal, tokens on both sides of a span's end": (FP16, causal, 2, 4, 1026),
    "paged, 16 sequences": (BF16, paged, [*range(1, 16), 300]),
    "paged, several tokens": (BF16, paged, [130, 7, 260], [5, 7, 1]),
    "paged, a window and sinks": (BF16, paged_window, 20),
    "Gemma, one token": (BF16, gemma, 1, 1, 9, 4),
    "Gemma, one token and a window of several spans": (BF16, gemma, 1, 1, 1300, 1100),
    "delta rule, 16 sequences": (FP16, recurrent, 16, 1, False),
    "delta rule, several tokens": (FP16, recurrent, 2, 3, False),
    "delta rule, the state after each token": (FP16, recurrent, 2, 3, True),
    "experts, one token": (FP32, experts, 1, 0),
    "experts, 16 tokens and a shared one": (FP32, experts, 16, 40),
    "W4A16 experts, 3 tokens": (FP32, quantised_experts, 3, make_int4),
    "W8A8 experts, one token": (FP32, quantised_experts, 1, make_int8, True),
}


def recorded(args, npu):
    with pypto_ops.record() as calls:
        check_call(OP, args, npu)
    return [(call.fallback, call.launches) for call in calls]


@pytest.mark.slow_unless(
    name=[name for name in ROUTES if name.startswith(("W4A16,", "causal", "delta rule"))]
)
@pytest.mark.parametrize("name", ROUTES)
def test_values_and_bounds(name, npu):
    dtype, build, *sizes = ROUTES[name]
    assert recorded(build(Maker(dtype), *sizes), npu) == [(None, 1)]


def integers(group, bits, packed, has_zero_point):
    def projection(make, features, depth):
        sizes = depth // (group or depth), group or depth
        weight, scale, zeros = quantized_linear.make_weight(make, features, *sizes, bits, packed)
        return Projection(weight, scale / depth**0.5, zeros if has_zero_point else None)

    return projection


def fp8(rows, columns):
    def projection(make, features, depth):
        blocks = features // rows, depth // (columns or depth)
        weight, scale = quantized_linear.make_fp8(make, (features, depth), blocks)
        return Projection(weight, scale / depth**0.5)

    return projection


FORMATS = {
    "W4A16": integers(128, 4, True, False),
    "W4A16 in small groups with zero points": integers(32, 4, True, True),
    "W4A16 in an odd count of groups with zero points": integers(128, 4, True, True),
    "W8A16": integers(0, 8, True, False),
    "FP8 in blocks": fp8(128, 128),
    "FP8 by channel": fp8(1, 0),
    "W8A8 with static scales": make_static_int8,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_each_piece_of_a_real_expert_is_read_from_its_own_rows(name, npu):
    """PyPTO would give two tasks of one piece the same rows, and its tasks follow the widths."""
    sizes = 2048, 1408 if "odd" in name else 768
    args = quantised_experts(Maker(FP32), 1, FORMATS[name], "W8A8" in name, sizes, top_k=1)
    assert recorded(args, npu) == [(None, 1)]


def test_caches_of_another_layout_are_written_through_a_copy(npu):
    x, weights, names, caches, *rest = causal(Maker(FP16), 2, 3, 7)
    args = x, weights, names, [*map(reversed_axes, caches)], *rest
    assert recorded(args, npu) == [(None, 5)]


@pytest.mark.slow
def test_each_launch_takes_up_the_result_of_the_last(npu):
    assert recorded(stack(Maker(FP32), 8), npu) == [(None, 2)]


def test_a_launch_has_at_least_four_layers():
    for layers in range(1, 100):
        for period in 1, 2, 5, 6:
            sizes = group_sizes(tuple(int(i % period == period - 1) for i in range(layers)))
            assert sum(sizes) == layers
            assert min(layers, 4) <= min(sizes) <= max(sizes) <= 8
            assert len(set(sizes)) <= 2


def test_launches_follow_the_pattern_of_local_and_global_layers():
    assert group_sizes((0, 0, 0, 0, 0, 1) * 5 + (0,) * 4) == [6] * 5 + [4]


def launched(args):
    with capture() as launches, pypto_ops.record() as calls:
        OP(*args)
    assert [(call.fallback, call.launches) for call in calls] == [(None, len(launches))]
    return launches


def test_a_growing_text_needs_no_new_compile(npu):
    sizes = (1, 1), (2, 256), (256, 256), (257, 512), (5000, 8192)
    texts = (stack(Maker(BF16), 28, keys, capacity) for keys, capacity in sizes)
    launches = [each for args in texts for each in launched(copy_to(args, npu))]
    assert len(launches) == 7 * len(sizes)
    assert len({each.variant for each in launches}) == 1


def test_batches_of_any_size_share_a_compile(npu):
    batches = (copy_to(stack(Maker(BF16), 4, rows=rows), npu) for rows in (2, 5, 16))
    assert len({each.variant for args in batches for each in launched(args)}) == 1


LARGE = {
    "Qwen3-0.6B, W8A8, 16 sequences": ("Qwen3-0.6B", {"form": w8a8, "batch": 16}),
    "Qwen3-8B, W4A16": ("Qwen3-8B", {"form": w4a16}),
    "Gemma-3-1B": ("Gemma-3-1B", {}),
    "Qwen3.5-0.8B": ("Qwen3.5-0.8B", {"layers": range(2, 4)}),
    "Qwen3-30B-A3B, paged, whose workspace grows with the layers": (
        "Qwen3-30B-A3B",
        {"batch": 2, "paged": True, "layers": range(5)},
    ),
}


@pytest.mark.slow
def test_the_workspace_holds_fp8_experts_beside_a_paged_cache(npu, fits_a_card):
    def fp8(make, features, size):
        scale = make(features // 128, size // 128, dtype=FP32)
        return Projection(make(features, size, dtype=torch.float8_e4m3fn), scale)

    with hollow():
        args = MODELS["Qwen3-30B-A3B"].arguments(fp8, layers=range(1), batch=2, paged=True)
        (launch,) = launched(args)
    fits_a_card(launch)


@pytest.mark.slow_unless(name="Gemma-3-1B")
@pytest.mark.parametrize("name", LARGE)
def test_a_large_model_fits_a_card_and_is_read_where_it_lies(name, npu, fits_a_card):
    model, options = LARGE[name]
    with hollow():
        args = MODELS[model].arguments(**{"layers": range(1)} | options)
        (launch,) = launched(args)
    _, weights, _, caches, *_ = args
    addresses = {tensor.data_ptr() for tensor in launch.tensors}
    assert addresses >= {tensor.data_ptr() for tensor in (*weights, *caches)}
    fits_a_card(launch)


def test_a_late_layer_that_is_refused_falls_back_before_any_launch(npu):
    make = Maker(FP32)
    x = make(1, 1, 32)
    layers = [samples.delta(make, x, (1, 1), (16, size), make_plain) for size in [16] * 7 + [24]]
    with capture() as launches:
        ((fallback, _),) = recorded(samples.arguments(x, layers), npu)
    assert "head sizes that 16 divides" in fallback
    assert not launches
