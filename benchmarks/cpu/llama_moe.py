"""Layers of Qwen3-30B-A3B through `generate`, against llama.cpp on the same random weights.

Quantising takes long, so each side quantises one layer, and repeats it in its files. The vocabulary
shrinks with the depth, so that the head keeps its share of the time.
"""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import pypto_ops
from benchmarks.cpu import llama, models, moe
from benchmarks.cpu.decode import NEW_TOKENS, Continuation
from benchmarks.cpu.harness import OURS, Case, Run
from pypto_ops._extras import require

LAYERS, ALL_LAYERS = 8, 48
MODEL = f"Qwen3-30B-A3B-{LAYERS}-layers"
OUR_BF16 = "our bf16"


def one_layer() -> Any:
    transformers = require("transformers")
    config = transformers.Qwen3MoeConfig(
        **moe.SIZES,
        vocab_size=151936 * LAYERS // ALL_LAYERS // 128 * 128,
        num_hidden_layers=1,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
    )
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(config).bfloat16().eval()
    torch.manual_seed(0)
    models.randomise(model.to_empty(device="cpu"))
    # Otherwise attention makes all tokens alike, and they choose the same few experts.
    model.model.embed_tokens.weight.data.mul_(1000)
    return model


def write_checkpoint(name: str, folder: Path) -> None:
    from benchmarks.quantized import save_compressed, save_fp8

    if name == "FP8":
        save_fp8(one_layer(), folder)
    elif schemes := llama.FORMATS[name][0]:
        save_compressed(one_layer(), schemes, folder)
    else:
        one_layer().save_pretrained(folder)
    files = require("safetensors.torch")
    weights, config = folder / "model.safetensors", folder / "config.json"
    repeated = {
        key.replace("layers.0.", f"layers.{index}."): tensor.clone()
        for key, tensor in files.load_file(weights).items()
        for index in range(LAYERS if "layers.0." in key else 1)
    }
    files.save_file(repeated, weights, {"format": "pt"})
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": LAYERS}))


def patched(name: str) -> Any:
    folder = llama.kept(f"{MODEL}-{name}", partial(write_checkpoint, name))
    with pypto_ops.patch_on_load(strict=True):
        return require("transformers").AutoModelForCausalLM.from_pretrained(folder)


def gguf_file(kind: str) -> Path:
    from benchmarks.cpu import _gguf, _llama_cpp

    def write(path: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            model, source, quantised = one_layer(), Path(folder, "F16"), Path(folder, kind)
            _gguf.write_f16(model, source)
            _llama_cpp.quantize(source, quantised, kind)
            _gguf.write_repeated(model.config, quantised, LAYERS, path)

    return llama.kept(f"{MODEL}-{kind}.gguf", write)


def against_llama(phase: Any, name: str) -> dict[str, Run]:
    kind = llama.FORMATS[name][1]
    path = gguf_file(kind)
    runs: dict[str, Run] = phase(patched(name), llama.sessions_of(path, kind))
    return runs


def fp8() -> dict[str, Run]:
    prompt = models.prompt()
    forms = {OURS: "FP8", OUR_BF16: "bf16"}
    return {key: Continuation(patched(name), prompt) for key, name in forms.items()}


def cases() -> Iterator[Case]:
    title, decoding = f"{LAYERS} layers of Qwen3-30B-A3B", f"decode, {NEW_TOKENS} tokens"
    yield Case(f"{title} FP8 {decoding}", fp8, {OUR_BF16: 1.5}, llama.ROUNDS, large=True)
    for name in ("W8A8", "W4A16") if llama.is_installed() else ():
        peers = "|".join(llama.peer_names(llama.FORMATS[name][1]))
        setup = partial(against_llama, llama.prefill, name)
        yield Case(f"{title} {name} prefill", setup, {peers: 2}, 3, large=True)
        setup = partial(against_llama, llama.decode, name)
        yield Case(f"{title} {name} {decoding}", setup, {peers: 1.25}, llama.ROUNDS, large=True)
