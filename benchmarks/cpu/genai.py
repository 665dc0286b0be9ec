"""SmolLM2-360M in W4A16 through `generate`, against ONNX Runtime GenAI's int4 of the same weights.

It needs benchmarks/requirements-peers.txt. Both sides keep the peer's default: groups of 32, and
an int4 head.
"""

import importlib.util
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.cpu import decode, llama, models
from benchmarks.cpu.harness import OURS, Case, Run

SIZE, GROUP = "360M", 32
PEER = "ONNX Runtime GenAI"


def write_ours(path: Path) -> None:
    from benchmarks.quantized import save_compressed

    save_compressed(decode.smol(SIZE), {"Linear": "W4A16", "lm_head": "W4A16"}, path, GROUP)


def write_theirs(path: Path) -> None:
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    source = ["-m", decode.SMOL.format(SIZE), "--extra_options", "hf_token=false"]
    subprocess.run([*builder, "-o", path, "-c", path / "cache", *source], check=True)


def peer(prompt: list[int]) -> Run:
    import onnxruntime_genai as genai

    config = genai.Config(str(llama.kept(f"SmolLM2-{SIZE}-genai", write_theirs)))
    threads = {"session_options": {"intra_op_num_threads": torch.get_num_threads()}}
    config.overlay(json.dumps({"model": {"decoder": threads}}))
    model = genai.Model(config)
    options = genai.GeneratorParams(model)
    # The text must not end before the rounds do.
    length = len(prompt) + (llama.ROUNDS + 3) * decode.NEW_TOKENS
    options.set_search_options(do_sample=False, min_length=length, max_length=length)
    generator = genai.Generator(model, options)
    generator.append_tokens(prompt)
    generator.generate_next_token()

    def run() -> None:
        for _ in range(decode.NEW_TOKENS):
            generator.generate_next_token()

    return run


def patched() -> Any:
    return llama.load_patched(llama.kept(f"SmolLM2-{SIZE}-W4A16", write_ours))


def contenders() -> dict[str, Run]:
    prompt = models.prompt()
    return {OURS: decode.Continuation(patched(), prompt), PEER: peer(prompt[0].tolist())}


def cases() -> Iterator[Case]:
    if importlib.util.find_spec("onnxruntime_genai") is None:
        print("genai: skipped; install benchmarks/requirements-peers.txt", file=sys.stderr)
        return
    name = f"SmolLM2-{SIZE} W4A16 decode, {decode.NEW_TOKENS} tokens"
    yield Case(name, contenders, {PEER: 1.25}, llama.ROUNDS)
