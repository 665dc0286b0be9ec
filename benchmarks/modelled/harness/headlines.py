"""The rows that open docs/cost-model.md: a case, its strongest baseline, and what that shows."""

HEADLINES = [
    (
        "a whole layer at 512 keys, bf16, Qwen3-0.6B, 1 token",
        "single ops",
        "Decoding a layer in four launches saves loads, and the host's work besides.",
    ),
    (
        "attention bf16, 16 heads, 512 tokens, causal",
        "op by op",
        "Prefill gains although the baseline's products are free.",
    ),
    (
        "attention bf16, 16 heads, 1 query, 2048 keys",
        "op by op",
        "Decoding at this length loses to separate launches; at 8,192 keys it wins.",
    ),
    (
        "paged_attention bf16, 16 heads, 1 query, 8192 keys",
        "op by op",
        "Reading pages in place beats gathering them first.",
    ),
    (
        "quantized_linear W8A8 bf16 [16, 5120] to 384",
        "the vendor's",
        "A decoding batch, against the vendor's PyPTO kernel.",
    ),
    (
        "moe_route fp32 [32, 160], top 8, sigmoid, bias",
        "the vendor's sample",
        "The same for a router.",
    ),
    (
        "gated_delta_rule bf16 [1, 512, 16, 128]",
        "the vendor's sample",
        "Twice as fast as the vendor's PyPTO kernel, which takes only fp32.",
    ),
    (
        "mhc_pre bf16 [512, 4, 4096]",
        "op by op",
        "Fusion pays most where it replaces a long chain of small ops.",
    ),
    (
        "swiglu bf16 [512, 3072]",
        "op by op",
        "It pays little where it replaces two.",
    ),
    (
        "rms_norm bf16 [512, 1024]",
        "copy",
        "A streaming kernel costs a copy, and one more load for its weight.",
    ),
]
