"""At any width, a kernel obeys a card's rules and gives the reference's values and gradients.

PyPTO schedules each size anew, so each seed compiles new variants. `WIDTH_SEEDS=20` tries more.
"""

import itertools
import math
import os
import random

import pytest
import torch

import pypto_ops
from pypto_ops.core.maker import Maker
from pypto_ops.ops.attention import paged_attention, sparse_attention
from pypto_ops.ops.decoding import _blocks as blocks
from pypto_ops.ops.decoding import _layer_samples, delta_block, qkv_block
from pypto_ops.ops.decoding._layers import Layer
from pypto_ops.ops.experts import moe_experts
from pypto_ops.ops.hyper_connections import (
    gated_residual,
    inject_streams,
    mhc_post,
    mhc_pre,
    mix_streams,
)
from pypto_ops.ops.linear_attention import gated_delta_rule
from pypto_ops.ops.loss import linear_cross_entropy
from pypto_ops.ops.products import lora_linear, quantized_linear
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.gradients import check_backward
from pypto_ops.testing.values import KERNEL_DTYPES, check_call


class Odd(Maker):
    def width(self, most, unit=1):
        """An odd multiple of `unit`, which fills no tile. Small and large are equally likely."""
        return unit * (int(math.exp(self.rng.uniform(0, math.log(most // unit)))) | 1)

    def either(self, *choices):
        return self.rng.choice(choices)


def rows(make, count, weights=0):
    tokens, width = make.width(40), make.width(12000, make.either(1, 16))
    return *(make(tokens, width) for _ in range(count)), *(make(width) for _ in range(weights))


def rope(make):
    tokens, heads, size = make.width(40), make.width(40), 2 * make.width(130)
    tables = make(tokens, 1, size), make(tokens, 1, size)
    return make(tokens, heads, size + make.either(0, 3, 32)), *tables, make.either(False, True)


def qk_norm_rope(make):
    tokens, heads, size = make.width(40), make.width(8), 2 * make.width(130)
    q, k = make(tokens, heads * make.width(8), size), make(tokens, heads, size)
    return q, k, make(size), make(size), make(tokens, 1, size), make(tokens, 1, size)


def attention(make):
    heads, size, keys = make.width(4), make.width(200, make.either(1, 16)), make.width(700)
    query = make(1, heads * make.width(8), make.either(1, keys), size)
    return query, make(1, heads, keys, size), make(1, heads, keys, size), None, query.shape[2] > 1


def paged(make):
    heads, size, lengths = make.width(4), make.width(200, 8), [make.width(700), make.width(700)]
    cache = paged_attention.make_sequences(make, lengths, make.width(200), heads, size)
    if make.either(False, True):
        return make(2, heads * make.width(8), size), *cache
    starts = torch.tensor([0, lengths[0], lengths[0] + 1], dtype=torch.int32)
    return make(lengths[0] + 1, heads, size), *cache, starts


def sparse(make):
    heads, queries, keys = make.width(4), make.width(5), make.width(3000)
    query = make(2, heads * make.width(40), queries, make.width(300))
    key, value = (make(2, heads, keys, size) for size in (query.shape[3], make.width(300)))
    return (
        query,
        key,
        value,
        sparse_attention.make_indices(make, 2, queries, make.width(2500), keys),
    )


def indexer(make):
    queries, heads, size, keys = (make.width(most) for most in (40, 70, 200, 9000))
    shapes = (1, queries, heads, size), (1, keys, size), (1, queries, heads)
    return *(make(*shape).round() for shape in shapes), None, None, make.width(2500)


def latent_sizes(make):
    """The heads, a query's size, the rank, a rotary key's size, and a weight."""
    heads, rope = make.width(20), make.either(0, make.width(80, 16))
    plain, value_size, rank = (make.width(most, 16) for most in (200, 200, 600))
    return heads, plain + rope, rank, rope, make(heads * (plain + value_size), rank) / rank**0.5


def latent(make):
    (heads, size, rank, rope, weight), keys = latent_sizes(make), make.width(3000)
    indices = make.either(None, sparse_attention.make_indices(make, 1, 3, make.width(2500), keys))
    caches = make(1, 1, keys, rank), make(1, 1, keys, rope)
    return make(1, heads, 3, size), *caches, weight, None, None, indices


def paged_latent(make):
    (heads, size, rank, rope, weight), lengths = latent_sizes(make), [make.width(700), 1]
    latents, _, *tables = paged_attention.make_sequences(make, lengths, make.width(200), 1, rank)
    return make(2, heads, size), latents, make(*latents.shape[:3], rope), weight, *tables


def linear(make):
    weight, _, _, bias = blocks.make_plain(make, make.width(5000), make.width(5000), bias=True)
    return make(make.width(60), weight.shape[1]), weight, make.either(None, bias)


def quantised(make):
    if make.either(False, False, True):
        shape = make.width(2000), make.width(4000)
        weight = quantized_linear.make_fp8(make, shape, [-(-size // 128) for size in shape])
        return make(make.width(300), shape[1]), *weight
    bits, group = make.either(4, 8), make.either(8, 24, 32, 64, 128)
    groups, features = make.width(30), make.width(2000)
    weight = quantized_linear.make_weight(make, features, groups, group, bits, packed=True)
    return make(make.width(60), groups * group), *weight, None, bits


def projection(make):
    return make.either(blocks.make_plain, blocks.make_int8, blocks.make_int4)


def mlp_block(make):
    hidden, inner, kind = make.width(1500, 32), make.width(3000, 32), projection(make)
    layers = kind(make, inner, hidden), kind(make, inner, hidden), kind(make, hidden, inner)
    return make(make.width(16), hidden), make(hidden), *(x for layer in layers for x in layer)


def output_block(make):
    tokens, size, hidden = make.width(16), make.width(3000, 32), make.width(3000)
    return make(tokens, size), make(tokens, hidden), *projection(make)(make, hidden, size)


def qkv(make):
    x, heads, size = (
        make(make.width(8), 1, make.width(1500, 32)),
        make.width(4),
        make.width(200, 16),
    )
    counts = heads * make.width(8), heads
    return *qkv_block._sample(make, x, projection(make), counts, size, (1, size), 9), 4


def delta(make):
    x, heads, size = (
        make(make.width(8), 1, make.width(1500, 32)),
        make.width(6),
        make.width(120, 16),
    )
    return tuple(delta_block.make_arguments(make, x, (heads, 2 * heads), (size, size)).values())


def layers(make):
    """All the experts are chosen, since rounding could change which are the best."""
    batch, tokens = make.either((1, 1), (make.width(16), 1), (make.width(4), make.width(4)))
    hidden, kind, heads = make.width(1500, 32), projection(make), make.width(6)
    x, size, top_k = make(batch, tokens, hidden), make.width(120, 32), make.size(1, 5)
    if make.either(False, True):
        rest = _layer_samples.mlp(make, hidden, make.width(3000, 32), kind)
    else:
        shared = make.either(0, make.width(800))
        rest = _layer_samples.experts(make, hidden, make.width(800, 16), top_k, shared)
    if make.either(False, True):
        weights, caches = _layer_samples.delta(make, x, (heads, 2 * heads), (size, size), kind)
    else:
        counts, keys = (heads * make.width(8), heads), tokens + make.width(2000)
        weights = _layer_samples.attention(make, hidden, counts, size, normed=True, projection=kind)
        caches = [*make(2, batch, heads, keys, size)]
    tables = _layer_samples.tables(make, batch, tokens, size)
    return _layer_samples.arguments(x, [Layer(weights | rest, caches)], **tables, top_k=top_k)


def delta_rule(make):
    heads, sizes = make.width(4), (make.width(130), make.width(130))
    return *gated_delta_rule._sample(make, 1, make.width(200), (heads, 2 * heads), sizes), True


def convolution(make):
    channels = make.width(9000)
    return make(1, make.width(100), channels).mT, make(channels, make.size(2, 4)), make(channels)


def experts(make):
    sizes = {"hidden": make.width(1500, 16), "inner": make.width(800, 16), "top_k": make.size(1, 5)}
    return moe_experts.make_layer(make, make.width(100), count=make.size(5, 9), **sizes)


def route(make):
    logits = make(make.width(200), 8 + make.width(400), dtype=torch.float32)
    return logits, make.size(1, 9), make.either("softmax", "sigmoid"), make.either(False, True)


def loss(make):
    sizes = {"vocab": 2 + make.width(20000), "hidden": make.width(1000)}
    head = linear_cross_entropy.make_head(make, make.width(300), **sizes)
    return *head, make.either(None, make(sizes["vocab"])), "sum", -100, make.either(0.0, 0.1)


def log_probs(make):
    return *loss(make)[:4], -100, 0.7, 1.0, None, True


def lora(make):
    size, features = make.width(3000), make.width(3000)
    x, rank, is_wide = make(make.width(700), size), make.width(100), make.either(True, False)
    adapter = lora_linear.make_adapter(make, size, features, rank, is_wide)
    keep = make.either(None, make(*x.shape, dtype=torch.bool))
    return x, make(features, size), *adapter, None, 0.5, keep


def streams(make):
    return make.width(150), make.size(2, 5), make.width(3000)


def logits(make):
    ranks = make(make.width(8), 60 + make.width(100_000), dtype=torch.float64).argsort()
    return (ranks / -8).to(make.dtype), 0.7, make.size(1, 50)


CALLS = {
    "rms_norm": lambda make: rows(make, 1, weights=1),
    "add_rms_norm": lambda make: rows(make, 2, weights=1),
    "gated_rms_norm": lambda make: rows(make, 2, weights=1),
    "swiglu": lambda make: rows(make, 2),
    "geglu": lambda make: rows(make, 2),
    "rope": rope,
    "qk_norm_rope": qk_norm_rope,
    "attention": attention,
    "paged_attention": paged,
    "sparse_attention": sparse,
    "top_keys": indexer,
    "latent_attention": latent,
    "paged_latent_attention": paged_latent,
    "linear": linear,
    "quantized_linear": quantised,
    "mlp_block": mlp_block,
    "output_block": output_block,
    "qkv_block": qkv,
    "delta_block": delta,
    "decoder_layers": layers,
    "gated_delta_rule": delta_rule,
    "causal_conv1d": convolution,
    "moe_experts": experts,
    "moe_route": route,
    "linear_cross_entropy": loss,
    "linear_log_probs": log_probs,
    "lora_linear": lora,
    "mhc_pre": lambda make: (*mhc_pre._arguments(make, *streams(make)), 3),
    "mhc_post": lambda make: mhc_post._arguments(make, *streams(make)),
    "mix_streams": lambda make: mix_streams.make_arguments(make, *streams(make)),
    "inject_streams": lambda make: inject_streams.make_arguments(make, *streams(make)),
    "gated_residual": lambda make: gated_residual.make_arguments(
        make, *streams(make), rank=make.width(400)
    ),
    "filter_logits": logits,
}
# The seeds that have shown a fault.
KNOWN = [("rope", 2), ("linear_cross_entropy", 3), ("mhc_pre", 13)]
SEEDS = range(int(os.environ.get("WIDTH_SEEDS", "1")))
# These have no backward kernel.
FORWARD_ONLY = {"paged_attention", "filter_logits", "linear", "decoder_layers", "gated_residual"}
FORWARD_ONLY |= {name for name in CALLS if "block" in name}
FORWARD_ONLY |= {"top_keys", "latent_attention", "paged_latent_attention"}


DRAWN = sorted({*itertools.product(CALLS, SEEDS)} - {*KNOWN})


@pytest.mark.slow_when(name="mhc_pre")
@pytest.mark.parametrize(
    ("name", "seed"), [*KNOWN, *(pytest.param(*each, marks=pytest.mark.slow) for each in DRAWN)]
)
def test_an_odd_width(npu, name, seed):
    (op,) = [op for op in library_ops() if op.name == name]
    rng = random.Random(f"{name} {seed}")
    args = op.with_defaults(CALLS[name](Odd(rng.choice(KERNEL_DTYPES), rng)))
    with pypto_ops.record() as calls:
        check_call(op, args, npu)
        if name not in FORWARD_ONLY:
            check_backward(op, args, npu)
    fallbacks = {call.op for call in calls if call.fallback}
    assert calls
    assert fallbacks <= {"_quantized_linear_scale_backward"}  # It has no kernel.
