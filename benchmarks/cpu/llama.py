"""Patched Qwen models through `generate`, against llama.cpp on the same random weights.

It needs benchmarks/requirements-peers.txt. The models take minutes to write, so their 7 GB are kept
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
from benchmarks.cpu.decode import NEW_TOKENS, Continuation
from benchmarks.cpu.harness import OURS, Case, Run
from pypto_ops._extras import require

MODEL, HYBRID = "Qwen3-0.6B", "Qwen3.5-0.8B"
FOLDER = Path(__file__).resolve().parents[2] / "build" / "llama"
ROUNDS = 9
# For each of our formats: its schemes, llama.cpp's format, and the targets of prefill and decode.
FORMATS = {
    "W8A8": ({"Linear": "W8A8", "lm_head": "W8A8"}, "Q8_0", 1.5, 1.35),
    "W4A16": ({"Linear": "W4A16", "lm_head": "W8A8"}, "Q4_0", 1, 1.25),
    "bf16": ({}, "F16", 1.3, 1.35),
}


def dense(model: str) -> Any:
    return models.build(model, torch.bfloat16, None)


def kept(name: str, write: Callable[[Path], None]) -> Path:
    path = FOLDER / name
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        write(unfinished := FOLDER / f"unfinished-{name}")
        unfinished.rename(path)
    return path


def load_patched(folder: Path) -> Any:
    loaded = require("transformers").AutoModelForCausalLM.from_pretrained(folder)
    pypto_ops.patch(loaded, strict=True)
    return loaded


def patched(model: str, name: str) -> Any:
    from benchmarks.quantized import save_compressed

    if schemes := FORMATS[name][0]:
        folder = kept(f"{model}-{name}", lambda path: save_compressed(dense(model), schemes, path))
    else:
        folder = kept(f"{model}-{name}", lambda path: dense(model).save_pretrained(path))
    return load_patched(folder)


def peer_names(kind: str) -> tuple[str, str]:
    return kind, f"{kind} without flash attention"


def sessions(model: str, kind: str, sequences: int = 1) -> dict[str, Any]:
    from benchmarks.cpu import _gguf, _llama_cpp

    source = kept(f"{model}-F16.gguf", lambda path: _gguf.write_f16(dense(model), path))
    path = kept(f"{model}-{kind}.gguf", lambda path: _llama_cpp.quantize(source, path, kind))
    return sessions_of(path, kind, sequences)


def sessions_of(path: Path, kind: str, sequences: int = 1) -> dict[str, Any]:
    from benchmarks.cpu import _llama_cpp

    capacity = models.PROMPT + (ROUNDS + 3) * NEW_TOKENS
    return {
        name: _llama_cpp.Session(path, capacity, flash_attention, sequences)
        for name, flash_attention in zip(peer_names(kind), (True, False), strict=True)
    }


def prefill(ours: Any, peers: dict[str, Any]) -> dict[str, Run]:
    """From the prompt to the first new token."""
    prompt = models.prompt()
    runs: dict[str, Run] = {OURS: partial(ours.generate, prompt, max_new_tokens=1)}
    for peer, session in peers.items():
        runs[peer] = partial(session.start, prompt[0].tolist())
    return runs


def decode(ours: Any, peers: dict[str, Any]) -> dict[str, Run]:
    """The tokens after that one."""
    prompt = models.prompt()
    runs: dict[str, Run] = {OURS: Continuation(ours, prompt)}
    for peer, session in peers.items():
        session.start(prompt[0].tolist())
        runs[peer] = partial(session.go_on, NEW_TOKENS)
    return runs


def setup(phase: Callable[..., dict[str, Run]], model: str, name: str) -> dict[str, Run]:
    return phase(patched(model, name), sessions(model, FORMATS[name][1]))


def is_installed() -> bool:
    if (found := importlib.util.find_spec("llama_cpp")) is None:
        print("llama.cpp: skipped; install benchmarks/requirements-peers.txt", file=sys.stderr)
    return found is not None


def cases() -> Iterator[Case]:
    if not is_installed():
        return
    for model, name in [*((MODEL, name) for name in FORMATS), (HYBRID, "bf16")]:
        _, kind, prefill_target, decode_target = FORMATS[name]
        peers, title = "|".join(peer_names(kind)), f"{model} {name}"
        run = partial(setup, prefill, model, name)
        yield Case(f"{title} prefill", run, {peers: prefill_target}, 3)
        title += f" decode, {NEW_TOKENS} tokens"
        yield Case(title, partial(setup, decode, model, name), {peers: decode_target}, ROUNDS)
