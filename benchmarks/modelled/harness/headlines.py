"""The rows that open docs/cost-model.md: a case, its strongest baseline, and a note."""

HEADLINES = [
    (
        "decoder_layers bf16, Qwen3-0.6B's 28 layers, 1 token",
        "blocks",
        "Four layers share a launch.",
    ),
    ("mhc_pre bf16 [512, 4, 4096]", "op by op", "It replaces a long chain of small ops."),
    ("rms_norm bf16 [1, 1024]", "op by op", "One launch replaces eight ATen ops."),
    ("rms_norm bf16 [512, 1024]", "op by op", "More rows need more scheduler steps."),
    ("swiglu bf16 [512, 3072]", "op by op", "A launch costs more than two ATen ops."),
    ("attention bf16, 16 heads, 1 query, 2048 keys", "op by op", "It replaces only four ATen ops."),
    ("quantized_linear W8A8 bf16 [16, 5120] to 384", "the vendor's", "Both are PyPTO kernels."),
    (
        "moe_route fp32 [32, 160], top 8, sigmoid, bias",
        "the vendor's sample",
        "Both are PyPTO kernels.",
    ),
    (
        "gated_delta_rule bf16 [1, 512, 16, 128]",
        "the vendor's sample",
        "The vendor's PyPTO kernel takes only fp32.",
    ),
]
