"""Runs `preflight --all-ops --train` on the published shapes of well-known models.

    python -m scripts.preflight_models [NAME...]   checks these, or all, and records the results
    python -m scripts.preflight_models --table     only rewrites benchmarks/preflight.md

To add a model, add a row to `MODELS`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import pages

RECORDS = Path(__file__).with_suffix(".json")
PAGE = pages.ROOT / "benchmarks" / "preflight.md"

Config = dict[str, Any]
_COLUMNS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)


def _shape(*row: str | int, **others: Any) -> Config:
    """What a row leaves out is the default of transformers' config."""
    common = {"dtype": "bfloat16", "max_position_embeddings": 32768, "tie_word_embeddings": False}
    return common | dict(zip(_COLUMNS, row, strict=False)) | others


def _experts(inner: int) -> Config:
    sizes = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": inner}
    return sizes | {"norm_topk_prob": True}


def _multimodal(model_type: str, text: Config) -> Config:
    return {"model_type": model_type, "dtype": text["dtype"], "text_config": text}


def quantised(config: Config, preset: str, stored_as: str) -> Config:
    """With one of compressed-tensors' presets on every linear layer but the head."""
    scheme = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": stored_as,
        "config_groups": {preset: ["Linear"]},
        "ignore": ["lm_head"],
    }
    return config | {"quantization_config": scheme}


_QWEN3_8B = _shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151936)
_QWEN3_30B = _shape("qwen3_moe", 48, 2048, 6144, 32, 4, 128, 151936, **_experts(768))
_GEMMA = {"sliding_window": 1024, "query_pre_attn_scalar": 168, "tie_word_embeddings": True}
_V2_LITE = {"q_lora_rank": None, "first_k_dense_replace": 1}
_V2_LITE |= {"num_experts_per_tok": 6, "moe_intermediate_size": 1408}
MODELS = {
    "Qwen3-0.6B": _shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, tie_word_embeddings=True),
    "Qwen3-8B": _QWEN3_8B,
    "Qwen3-8B-W8A8": quantised(_QWEN3_8B, "W8A8", "int-quantized"),
    "Qwen3-8B-W4A16": quantised(_QWEN3_8B, "W4A16", "pack-quantized"),
    "Qwen3-32B": _shape("qwen3", 64, 5120, 25600, 64, 8, 128, 151936),
    "Qwen3-30B-A3B": _QWEN3_30B,
    "Qwen3-30B-A3B-W8A8": quantised(_QWEN3_30B, "W8A8", "int-quantized"),
    "Qwen3-30B-A3B-W4A16": quantised(_QWEN3_30B, "W4A16", "pack-quantized"),
    "Qwen3-30B-A3B-FP8": _QWEN3_30B | {"quantization_config": {"quant_method": "fp8"}},
    "Qwen3-235B-A22B": _shape("qwen3_moe", 94, 4096, 12288, 64, 4, 128, 151936, **_experts(1536)),
    "Qwen2.5-7B": _shape("qwen2", 28, 3584, 18944, 28, 4, 128, 152064),
    "Qwen3.5-9B": _multimodal(
        "qwen3_5", _shape("qwen3_5_text", 32, 4096, 12288, 16, 4, 256, 248320)
    ),
    "Llama-3.1-8B": _shape("llama", 32, 4096, 14336, 32, 8, 128, 128256, rms_norm_eps=1e-5),
    "Mistral-7B": _shape("mistral", 32, 4096, 14336, 32, 8, 128, 32000, sliding_window=4096),
    "Mixtral-8x7B": _shape("mixtral", 32, 4096, 14336, 32, 8, 128, 32000),
    "gpt-oss-20b": _shape("gpt_oss", 24, 2880, 2880, 64, 8, 64, 201088, num_local_experts=32),
    "Gemma-3-27B": _multimodal(
        "gemma3", _shape("gemma3_text", 62, 5376, 21504, 32, 16, 128, 262208, **_GEMMA)
    ),
    "DeepSeek-V2-Lite": _shape("deepseek_v2", 27, 2048, 10944, 16, 16, **_V2_LITE),
    # These have the defaults of transformers' configs, which for the last are DeepSeek-V4-Flash's.
    # Gemma 2 applies its soft cap only under eager attention.
    "Gemma-2-2B": _shape("gemma2", tie_word_embeddings=True, attn_implementation="eager"),
    "Gemma-4": _shape("gemma4_text", tie_word_embeddings=True),
    "Qwen4": _multimodal("qwen4", _shape("qwen4_text")),
    "DeepSeek-V3": _shape("deepseek_v3"),
    "DeepSeek-V3-W8A8": quantised(_shape("deepseek_v3"), "W8A8", "int-quantized"),
    "GLM-5": _shape("glm_moe_dsa"),
    "DeepSeek-V3.2": _shape("deepseek_v32"),
    "DeepSeek-V4": _shape("deepseek_v4"),
}


def write_config(config: Config, folder: Path) -> str:
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def check(name: str) -> dict[str, Any]:
    """Runs the command in a process of its own, and returns what the table needs of its report."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = ["preflight", write_config(MODELS[name], Path(folder)), "--all-ops", "--train"]
        status = subprocess.run([sys.executable, "-m", "pypto_ops", *command, "--json", report])
        if status.returncode not in (0, 1) or "phases" not in report.read_text():
            sys.exit(f"preflight could not check {name}")
        found = json.loads(report.read_text())
    phases = {phase["name"]: phase["ops"] for phase in found["phases"]}
    declined = {op["op"] for ops in phases.values() for op in ops if op["fallbacks"]}
    return {
        "variants": found["variants"],
        "faults": len(found["faults"]),
        "launches": sum(op["launches"] for op in phases["decoding, 1 sequence"]),
        "fallbacks": sorted(declined),
        "skipped": sorted({skip["op"] for skip in found["skipped"]}),
    }


def _records() -> dict[str, Any]:
    return json.loads(RECORDS.read_text()) if RECORDS.exists() else {}


def texts() -> dict[Path, str]:
    """The page, with the recorded results."""
    lines = [
        "| Model | Variants | Faults | Launches for a token | Falls back | `patch` skips |",
        "|---|--:|--:|--:|---|---|",
    ]
    records = _records()
    for name in filter(records.__contains__, MODELS):
        counts = [str(records[name][key]) for key in ("variants", "faults", "launches")]
        ops = [
            ", ".join(f"`{op}`" for op in records[name][key]) for key in ("fallbacks", "skipped")
        ]
        lines.append(f"| {' | '.join([name, *counts, *ops])} |")
    return {PAGE: pages.filled(PAGE, {"preflight": lines})}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--table", action="store_true", help="only rewrite the table")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]}; choose from {', '.join(MODELS)}")
    names = [] if arguments.table else arguments.names or list(MODELS)
    for name in names:
        print(f"\n== {name}", flush=True)
        result = check(name)
        RECORDS.write_text(json.dumps(_records() | {name: result}, indent=1) + "\n")
    pages.write(texts())
    return int(any(_records()[name]["faults"] for name in names))


if __name__ == "__main__":
    sys.exit(main())
