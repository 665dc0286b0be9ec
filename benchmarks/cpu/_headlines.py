"""The rows that open docs/performance.md: ordinary inputs, each against its strongest peer."""

from dataclasses import dataclass

from benchmarks.cpu import records
from benchmarks.cpu.records import Record


@dataclass(frozen=True)
class Headline:
    label: str
    topic: str
    case: str
    meaning: str
    peer_prefix: str = ""  # For peers whose names say nothing outside their own table.
    yardstick: str = ""  # A contender that does other work, and so is no peer.

    def strongest(self, record: Record) -> str:
        return min((peer for peer in record.peers if peer != self.yardstick), key=record.ratio)

    def ratio(self, record: Record) -> str:
        return f"{record.ratio(self.strongest(record)):#.2g}".rstrip(".")

    def against(self, record: Record) -> str:
        return self.peer_prefix + self.strongest(record)


HEADLINES = [
    Headline(
        "A training step of Qwen3-0.6B, 2,048 packed tokens",
        "training",
        "Qwen3-0.6B full step, time",
        "With `patch(model, fused_loss=True)`.",
    ),
    Headline(
        "The peak memory of its activations",
        "training",
        "Qwen3-0.6B full step, memory",
        "The fused loss stores 2 bytes per logit, and stock 11.",
    ),
    Headline(
        "Prefill of patched Qwen3-0.6B, 512 tokens",
        "models",
        "Qwen3-0.6B bf16 prefill",
        "The gain comes from everything but the GEMMs.",
    ),
    Headline(
        "Decoding 16 tokens after that prompt",
        "llama",
        "Qwen3-0.6B bf16 decode, 16 tokens",
        "Both sides read every weight for each token.",
        "llama.cpp ",
    ),
    Headline(
        "`attention` and its backward, 512 tokens, causal",
        "attention",
        "`attention` bf16, 512 tokens, causal, with backward",
        "The gain is smaller in fp32.",
    ),
    Headline(
        "Training one mixture-of-experts layer, 256 tokens",
        "moe",
        "MoE layer bf16 (2048, 768, top 8 of 128), training on 256 tokens",
        "A layer of Qwen3-30B-A3B.",
        "transformers' ",
    ),
    Headline(
        "`gated_delta_rule`, 512 tokens",
        "delta",
        "`gated_delta_rule` bf16, 16 heads of 128, 512 tokens",
        "Qwen3.5's linear attention.",
    ),
    Headline(
        "`rms_norm`, 512 tokens",
        "rows",
        "`rms_norm` bf16 [512, 1024]",
        "Inductor also fuses this op.",
    ),
    Headline(
        "`mhc_pre`, 512 tokens",
        "mhc",
        "`mhc_pre` bf16 [512, 4, 4096]",
        "DeepSeek-V4's hyper-connection.",
    ),
    Headline(
        "`masked_fill_`, fp32, 16M elements, causal mask",
        "pointwise",
        "`masked_fill_` fp32 [16, 1024, 1024], causal mask",
        "It is bound by memory bandwidth.",
        yardstick="`mul_(1)`",
    ),
]


def shown() -> list[tuple[Headline, Record]]:
    return [(each, records.load(each.topic)[each.case]) for each in HEADLINES]
