"""The sizes at which each op meets stock code. An NPU's defaults follow from the results."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from benchmarks.modelled import _chosen_rivals as chosen
from benchmarks.modelled import _rivals as r
from benchmarks.modelled.attention import GEMMA_2, GEMMA_3, GPT_OSS, MISTRAL
from benchmarks.modelled.harness.choice import Choice
from pypto_ops.policy import FEWEST_SINKHORN_ROUNDS

NORMS = "rms_norm", "add_rms_norm", "gated_rms_norm", "qk_norm_rope"
FEW = 1, 512, 8192
# Tokens and hidden sizes.
HEADS = (128, 1024), (512, 1024), (2048, 1024), (512, 4096)


def both(choices: Iterable[Choice], operands: int | None = None) -> list[Choice]:
    """Without gradients, and with them."""
    forward = list(choices)
    return [*forward, *(r.trained(each, operands) for each in forward)]


def norm(op: str) -> list[Choice]:
    tokens = 1, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 32768
    narrow = [r.rowwise(op, count) for count in tokens]
    wide = [
        r.rowwise(op, count, wider=4) for count in (16, 32, 64, 128, 256, 512, 1024, 2048, 8192)
    ]
    # The norms' tiles hold one row of this width, which leaves them almost half empty.
    wide += [r.rowwise(op, count, wider=6) for count in (16, 32, 64, 8192)]
    in_fp32 = [r.rowwise(op, count, r.FP32) for count in (1, 16, 64, 256, 1024, 8192, 32768)]
    in_fp32 += [r.rowwise(op, count, r.FP32, wider=6) for count in (8, 2048, 8192)]
    # RoPE's tables have no gradient.
    return both([*narrow, *wide, *in_fp32], 4 if op == "qk_norm_rope" else None)


def latent(rival: Callable[[int, int, int], Choice]) -> list[Choice]:
    """The heads of DeepSeek-V3 and V2-Lite, each with the same keys of all heads together."""
    sizes = 1 << 14, 1 << 15, 1 << 17, 1 << 18, 1 << 19, 1 << 20
    cases = [rival(1, size // heads, heads) for heads in (128, 16) for size in sizes]
    return [*cases, *(rival(8, size // 128, 128) for size in sizes)]


def lora() -> list[Choice]:
    """Projections of Qwen3-0.6B and 8B, on inputs of the same few sizes."""
    layers = (1024, 1024), (1024, 3072), (4096, 1024), (4096, 12288)
    sizes = 1 << 19, 1 << 22, 1 << 23, 1 << 24, 1 << 25, 1 << 26
    cases = [r.lora(count // size, size, features) for size, features in layers for count in sizes]
    cases += [r.lora(count // 1024, 1024, 3072, 64, 0.05) for count in sizes]
    cases += [r.lora(tokens, 12288, 4096, 16, 0.05) for tokens in (3072, 8192)]
    return both([r.lora(16, 1024, 3072), *cases])


def scored_attention() -> list[Choice]:
    """A narrow window stands in for Mistral's at many times the length, which is slow to model."""
    narrow = replace(MISTRAL, window=128)
    prompts = [(MISTRAL, 1024), (narrow, 4096), (narrow, 8192), (narrow, 16384)]
    prompts += [(GEMMA_3, tokens) for tokens in (2048, 8192, 16384, 32768)]
    eager = GPT_OSS, GEMMA_2
    prompts += [(model, tokens) for model in eager for tokens in (64, 256, 512, 1024, 2048)]
    steps = [(keys, batch) for keys in (128, 4096) for batch in (1, 2, 4, 8, 32)]
    return [
        *both(r.attention_of(model, tokens, tokens) for model, tokens in prompts),
        *both(r.attention_of(model, queries, 4096) for model in eager for queries in (32, 512)),
        *(r.attention_of(GEMMA_2, n, n, batch) for n, batch in ((1024, 4), (2048, 2), (4096, 1))),
        *(r.attention_of(replace(GPT_OSS, window=None), n, n) for n in (1024, 2048, 4096)),
        *(r.attention_of(model, 1, *sizes) for model in eager for sizes in steps),
    ]


CASES = [
    *(each for op in NORMS for each in norm(op)),
    *both((r.rowwise("rope", tokens) for tokens in FEW), 1),
    *both(r.rowwise(op, tokens) for op in ("swiglu", "geglu") for tokens in FEW),
    *(r.pointwise(op, rows) for op in ("axpy", "masked_fill", "masked_fill_gt") for rows in FEW),
    *map(r.linear, (1, 16, 256)),
    *(r.attention(1, keys) for keys in (512, 8192, 32768)),
    *both([r.attention(512, 512)]),
    *both(r.packed_attention(documents, 512) for documents in (2, 8, 16, 32, 64)),
    *both(r.packed_attention(*packing) for packing in ((256, 64), (16, 1024), (32, 1024))),
    *scored_attention(),
    *(r.paged_attention(*sizes) for sizes in ((1, 1, 512), (16, 1, 2048), (16, 128, 128))),
    *latent(chosen.latent),
    *latent(chosen.paged_latent),
    *(chosen.sparse(1, keys) for keys in (4096, 8192, 16384, 32768, 131072)),
    *(chosen.sparse(16, keys) for keys in (16384, 131072, 262144, 524288)),
    *(chosen.sparse(*sizes) for sizes in ((1, 512), (1, 1024), (16, 4096), (128, 4096))),
    *(chosen.sparse(1, keys, is_expanded=True) for keys in (4096, 8192, 16384)),
    *(chosen.sparse(4, keys, is_expanded=True) for keys in (8192, 16384, 32768)),
    r.trained(chosen.sparse(16, 16384)),
    *(chosen.indexer(queries, 4096, 16, 256, 512) for queries in (1, 16, 256, 1024)),
    *(chosen.indexer(queries, 8192, 64, 128, 2048) for queries in (1, 2, 32, 128)),
    *both(map(r.convolution, (4, 64, 512, 2048, 8192))),
    *map(r.convolution_step, (1, 2, 4, 8, 16, 64)),
    *(r.delta_rule(batch, 1) for batch in (1, 4, 8, 16, 64)),
    *both(r.delta_rule(1, tokens) for tokens in (8, 512, 4096)),
    *both(r.delta_rule(*sizes) for sizes in ((2, 64), (2, 512), (4, 64), (8, 512), (16, 64))),
    *both(map(r.mhc_pre, FEW)),
    *both(map(r.mhc_post, FEW)),
    *both(map(r.grouped_norm, (1, 16, 48))),
    *both(op(tokens) for op in (r.mix_streams, r.inject_streams) for tokens in (1, 512, 2048)),
    *(r.gated_residual(rows, hidden) for hidden in (1024, 2048) for rows in (1, 4, 16)),
    *both(r.sinkhorn(n, rounds) for n in (*FEW, 65536) for rounds in (FEWEST_SINKHORN_ROUNDS, 20)),
    *both(map(r.router, (1, 16, 64, 256, 1024, 8192))),
    *both(map(r.experts, (1, 2, 4, 16, 512))),
    *both(r.experts(tokens, wider=2) for tokens in (1, 4)),
    *(r.filter_logits(rows, *kept) for rows in (1, 16) for kept in ((50, 1), (0, 0.9), (50, 0.9))),
    *(r.qkv_block(*sizes) for sizes in ((1,), (1, 2048), (1, 4096, 32), (4,), (16,))),
    *(r.qkv_block(*sizes) for sizes in ((16, 4096, 32), (1, 8192, 64), (16, 8192, 64))),
    *(block(rows) for block in (r.output_block, r.mlp_block) for rows in (1, 16)),
    *both((r.loss(tokens, 1024) for tokens in (512, 2048)), 2),
    *both((r.log_probs(*sizes) for sizes in HEADS), 1),
    *(r.trained(r.log_probs(*sizes, "trained head"), 2) for sizes in HEADS),
    *lora(),
]
CASES[0] = replace(CASES[0], tested=True)
