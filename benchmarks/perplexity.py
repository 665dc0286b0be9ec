"""The perplexity of quantised SmolLM2 on our ops, beside that of the format's own library.

Run it as `python -m benchmarks.perplexity`. The text is prose from Python's own reference.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

import pypto_ops
from benchmarks.quantized import compressed, with_torchao

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ("objects", "execmodel", "exceptions", "naming", "import", "types")
WINDOW = 512
# The target for the gap between our perplexity and the library's, as a share of theirs.
MOST_GAP = 0.01


def _compressed(scheme: str) -> Callable[[Any], Any]:
    # The model is 576 wide, which the usual groups of 128 do not divide.
    return partial(compressed, schemes={"Linear": scheme}, group_size=64)


FORMATS: dict[str, Callable[[Any], Any]] = {
    **{name: _compressed(name) for name in ("W8A8", "W8A16", "W4A16", "W4A16_ASYM")},
    "torchao-W8A8": partial(with_torchao, config=Int8DynamicActivationInt8WeightConfig()),
    "torchao-W8A16": partial(with_torchao, config=Int8WeightOnlyConfig()),
}


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [model(window[None], labels=window[None]).loss.item() for window in windows]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens each")
    args = parser.parse_args()
    text = "\n\n".join(topics[name] for name in TOPICS)
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    windows = tokens.unfold(0, WINDOW, WINDOW)[: args.windows]
    dense = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    print(f"{windows.numel()} tokens; in bf16, perplexity is {perplexity(dense, windows):.3f}\n")
    print("| Format | Its library | Patched | Gap | Within 1% |\n|---|--:|--:|--:|---|")
    for name in args.formats:
        model = FORMATS[name](dense)
        pypto_ops.patch(model, "quantized_linear", strict=True)
        pypto_ops.patch(model)
        ours = perplexity(model, windows)
        pypto_ops.unpatch(model)
        theirs = perplexity(model, windows)
        gap = ours / theirs - 1
        verdict = "met" if abs(gap) <= MOST_GAP else "**missed**"
        print(f"| {name} | {theirs:.3f} | {ours:.3f} | {gap:+.2%} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
