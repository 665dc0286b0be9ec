"""Patched Qwen3-0.6B through `generate`, against llama.cpp on the same random weights.

It needs benchmarks/requirements-llama.txt. The models take minutes to write, so their 4 GB are kept
in build/llama.
"""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import pypto_ops
from benchmarks.cpu import models
from benchmarks.cpu.decode import NEW_TOKENS, continuation
from benchmarks.cpu.harness import OURS, Case, Run
from pypto_ops._extras import require

MODEL = "Qwen3-0.6B"
FOLDER = Path(__file__).resolve().parents[2] / "build" / "llama"
# For each of our formats: its schemes, llama.cpp's format, and the targets of prefill and decode.
FORMATS = {
    "W8A8": ({"Linear": "W8A8", "lm_head": "W8A8"}, "Q8_0", 1.5, 1.25),
    "W4A16": ({"Linear": "W4A16", "lm_head": "W8A8"}, "Q4_0", 1, 1),
    "bf16": ({}, "F16", 1.3, 1.2),
}


def dense() -> Any:
    return models.build(MODEL, torch.bfloat16, None)


def kept(name: str, write: Callable[[Path], None]) -> Path:
    path = FOLDER / name
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        write(unfinished := FOLDER / f"unfinished-{name}")
        unfinished.rename(path)
    return path


def patched(name: str) -> Any:
    from benchmarks.quantized import save_compressed

    if schemes := FORMATS[name][0]:
        folder = kept(name, lambda path: save_compressed(dense(), schemes, path))
    else:
        folder = kept(name, lambda path: dense().save_pretrained(path))
    model = require("transformers").AutoModelForCausalLM.from_pretrained(folder)
    pypto_ops.patch(model, strict=True)
    return model


def peer_names(kind: str) -> tuple[str, str]:
    return kind, f"{kind} without flash attention"


def sessions(kind: str, sequences: int = 1) -> dict[str, Any]:
    from benchmarks.cpu import _llama_cpp

    source = kept("F16.gguf", lambda path: _llama_cpp.write_f16(dense(), path))
    path = kept(f"{kind}.gguf", lambda path: _llama_cpp.quantize(source, path, kind))
    capacity = models.PROMPT + NEW_TOKENS
    return {
        name: _llama_cpp.Session(path, capacity, flash_attention, sequences)
        for name, flash_attention in zip(peer_names(kind), (True, False), strict=True)
    }


def prefill(name: str) -> dict[str, Run]:
    """From the prompt to the first new token."""
    prompt = models.prompt()
    runs: dict[str, Run] = {OURS: partial(patched(name).generate, prompt, max_new_tokens=1)}
    for peer, session in sessions(FORMATS[name][1]).items():
        runs[peer] = partial(session.generate, 0, prompt[0].tolist(), 1)
    return runs


def decode(name: str) -> dict[str, Run]:
    """The tokens after that one."""
    prompt = models.prompt()
    runs = {OURS: continuation(patched(name), prompt)}
    for peer, session in sessions(FORMATS[name][1]).items():
        first = session.generate(0, prompt[0].tolist(), 1)
        runs[peer] = partial(session.generate, models.PROMPT, first, NEW_TOKENS)
    return runs


def cases() -> Iterator[Case]:
    if importlib.util.find_spec("llama_cpp") is None:
        print("llama: skipped; install benchmarks/requirements-llama.txt", file=sys.stderr)
        return
    for name, (_, kind, prefill_target, decode_target) in FORMATS.items():
        peers = "|".join(peer_names(kind))
        yield Case(f"{MODEL} {name} prefill", partial(prefill, name), {peers: prefill_target}, 3)
        title = f"{MODEL} {name} decode, {NEW_TOKENS} tokens"
        yield Case(title, partial(decode, name), {peers: decode_target}, 5)
