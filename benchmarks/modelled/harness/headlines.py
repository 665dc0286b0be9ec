"""The rows that open docs/cost-model.md: a case, its strongest baseline, and what that shows."""

HEADLINES = [
    (
        "decoder_layers bf16, Qwen3-0.6B's 28 layers, 1 token",
        "blocks",
        "Four layers share a launch, and each takes few of the scheduler's steps.",
    ),
    (
        "mhc_pre bf16 [512, 4, 4096]",
        "op by op",
        "Fusion pays most where it replaces a long chain of small ops.",
    ),
    (
        "rms_norm bf16 [1, 1024]",
        "op by op",
        "One launch takes less time than eight small ATen ops.",
    ),
    (
        "rms_norm bf16 [512, 1024]",
        "op by op",
        "With more rows, the scheduler's steps cost more than the fusion saves.",
    ),
    (
        "swiglu bf16 [512, 3072]",
        "op by op",
        "A launch never repays two ops.",
    ),
    (
        "attention bf16, 16 heads, 1 query, 2048 keys",
        "op by op",
        "Nor does it repay four.",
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
        "rms_norm bf16 [512, 1024]",
        "copy",
        "A streaming kernel costs a copy, and one more load for its weight.",
    ),
]
