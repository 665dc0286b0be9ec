"""python -m benchmarks.token_time [--record] [TEXT]: where a decoded token's time goes."""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch

from benchmarks import pages
from benchmarks.cpu import decode, genai, llama, models
from benchmarks.cpu.harness import THREADS, keep_freed_memory, seconds_a_call
from pypto_ops.patching.transformers.decoding.layer_runs import Stack

PAGE = pages.CPU_PAGE
ROUNDS = 7
COLUMNS = "A plain read", "`decoder_layers`", "The head", "Our Python", "transformers", "The token"
Build = Callable[[], Any]
MODELS: dict[str, tuple[Build, int]] = {
    **{
        f"SmolLM2-{size} bf16": (
            partial(lambda size: decode.patched(decode.smol(size)), size),
            decode.SHORT_PROMPT,
        )
        for size in ("135M", "360M")
    },
    f"SmolLM2-{genai.SIZE} W4A16": (genai.patched, models.PROMPT),
    **{
        f"{llama.MODEL} {name}": (partial(llama.patched, llama.MODEL, name), models.PROMPT)
        for name in llama.FORMATS
    },
    f"{llama.HYBRID} bf16": (partial(llama.patched, llama.HYBRID, "bf16"), models.PROMPT),
}


def read_by_a_token(text: decode.Continuation) -> Iterator[torch.Tensor]:
    """The weights, but for an embedding that is not also the head, and the cache."""
    model = text.model
    for part in (model.model.layers, model.lm_head):
        yield from part.state_dict().values()
    for layer in text.last.past_key_values.layers:
        for value in vars(layer).values():
            values = value.values() if isinstance(value, dict) else [value]
            yield from (each for each in values if isinstance(each, torch.Tensor))


def seconds_in_parts(text: decode.Continuation) -> list[float]:
    """One round, in the order of the columns after the first."""
    spent = Counter[str]()

    def timed(function: Any, part: str) -> Any:
        def call(*args: Any, **keywords: Any) -> Any:
            start = time.perf_counter_ns()
            result = function(*args, **keywords)
            spent[part] += time.perf_counter_ns() - start
            return result

        return call

    ops = torch.ops.pypto
    places: list[tuple[Any, str, str]] = [(ops.decoder_layers.default, "_op", "layers")]
    for op in (ops.linear, ops.quantized_linear):
        places += [(op, "_op", "head"), (op.default, "_op", "head")]
    places += [(Stack, name, "ours") for name in ("add", "finish")]
    with ExitStack() as stack:
        for owner, name, part in places:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), part)))
        whole = seconds_a_call(text, 1)
    layers, head, ours = (spent[part] / 1e9 for part in ("layers", "head", "ours"))
    assert min(layers, head) > 0, "our ops did not run"
    return [layers, head, ours - layers, whole - ours - head, whole]


def row(name: str) -> str:
    build, prompt = MODELS[name]
    text = decode.Continuation(build(), models.prompt()[:, :prompt])
    text()
    rounds = []
    for _ in range(ROUNDS):
        read = decode.reader(read_by_a_token(text))
        rounds.append([seconds_a_call(read, 1), *seconds_in_parts(text)])
    each = (1e3 * statistics.median(part) / decode.NEW_TOKENS for part in zip(*rounds, strict=True))
    return f"| {name} | {' | '.join(f'{ms:.2f}' for ms in each)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="", help="only models with this in their name")
    parser.add_argument("--record", action="store_true", help=f"rewrite the table in {PAGE}")
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    keep_freed_memory()
    lines = [f"| Milliseconds | {' | '.join(COLUMNS)} |", "|---|" + "--:|" * len(COLUMNS)]
    print(*lines, sep="\n")
    for name in (name for name in MODELS if options.text in name):
        lines.append(row(name))
        print(lines[-1], flush=True)
    if options.record:
        pages.write({PAGE: pages.filled(PAGE, {"token": lines})})


if __name__ == "__main__":
    main()
