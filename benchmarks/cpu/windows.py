"""Windows, sinks and soft caps: a model of one layer with a published model's heads, in bf16.

Each call makes its mask, as a model does. The MLP has 8 features. The hidden states have 64, so
that attention takes the time, except in the cases "with projections", which have the real width.
"""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers

import pypto_ops
from benchmarks.cpu.harness import OURS, Case, Run, growth

STOCK, CAUSAL = "stock", "our causal attention"
GEMMA3, GEMMA2, GPT_OSS = "Gemma 3 1B", "Gemma 2 2B", "gpt-oss-20b"
SLIDING, FULL = "sliding_attention", "full_attention"
NARROW = 64
# Each model's class and width, its heads of the query and of the key, their size, and its window.
MODELS = {
    GEMMA3: ("Gemma3TextModel", 1152, 4, 1, 256, 512),
    GEMMA2: ("Gemma2Model", 2304, 8, 4, 256, 4096),
    GPT_OSS: ("GptOssModel", 2880, 64, 8, 64, 128),
}


def _model(name: str, kind: str, is_wide: bool = False) -> Any:
    cls_name, width, heads, key_heads, size, window = MODELS[name]
    cls = getattr(transformers, cls_name)
    config = cls.config_class(
        vocab_size=8,
        hidden_size=width if is_wide else NARROW,
        intermediate_size=8,
        num_hidden_layers=1,
        layer_types=[kind],
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        head_dim=size,
        sliding_window=window,
        **({"num_local_experts": 1, "num_experts_per_tok": 1} if name == GPT_OSS else {}),
    )
    return cls(config).bfloat16().eval()


def _patched(model: Any) -> Any:
    pypto_ops.patch(model := copy.deepcopy(model))
    return model


def _prefill(model: Any, tokens: int, backward: bool = False) -> Run:
    ids = torch.randint(8, (1, tokens))

    @torch.set_grad_enabled(backward)
    def run() -> object:
        out = model(ids, use_cache=False).last_hidden_state
        return out.backward(out.detach()) if backward else out

    return run


def prefill(
    name: str, kind: str, tokens: int, is_wide: bool = False, backward: bool = False
) -> dict[str, Run]:
    stock = _model(name, kind, is_wide)
    models = {OURS: _patched(stock), STOCK: stock}
    return {label: _prefill(model, tokens, backward) for label, model in models.items()}


def beside_causal(tokens: int, is_wide: bool) -> dict[str, Run]:
    causal = _prefill(_patched(_model(GEMMA3, FULL, is_wide)), tokens)
    return prefill(GEMMA3, SLIDING, tokens, is_wide) | {CAUSAL: causal}


def _token(model: Any, past: int) -> Run:
    """The cache is sliding and full, so each token finds it as long as the last one did."""
    with torch.no_grad():
        cache = model(torch.randint(8, (1, past)), use_cache=True).cache
    return torch.no_grad()(partial(model, torch.tensor([[3]]), cache=cache))


def decoding(name: str, past: int) -> dict[str, Run]:
    stock = _model(name, SLIDING)
    return {OURS: _token(_patched(stock), past), STOCK: _token(stock, past)}


def _windowed(tokens: int) -> Run:
    return _prefill(_patched(_model(GEMMA3, SLIDING)), tokens)


def cases() -> Iterator[Case]:
    name = f"{GEMMA3}'s attention, a window of 512 in 8192 tokens"
    yield Case(name, partial(beside_causal, 8192, False), {STOCK: 10, CAUSAL: 5}, 3)
    yield Case(f"{name}, with projections", partial(beside_causal, 8192, True), {STOCK: 1}, 3)
    yield Case(f"{name}, memory", partial(prefill, GEMMA3, SLIDING, 8192), {STOCK: 1}, memory=True)
    yield growth(f"{GEMMA3}'s attention, a window of 512 in 40,960 tokens", _windowed, 40960, 3)
    for kind, label in (FULL, "full"), (SLIDING, "sliding"):
        name = f"{GPT_OSS}'s {label} attention, 2048 tokens"
        yield Case(name, partial(prefill, GPT_OSS, kind, 2048), {STOCK: 5}, 3, large=True)
    name, setup = f"{GPT_OSS}'s full attention, 2048 tokens", partial(prefill, GPT_OSS, FULL, 2048)
    yield Case(f"{name}, with projections", partial(setup, True), {STOCK: 1}, 3, large=True)
    yield Case(f"{name}, with backward", partial(setup, backward=True), {STOCK: 1}, 3, large=True)
    name = f"{GEMMA2}'s attention, 2048 tokens"
    yield Case(name, partial(prefill, GEMMA2, FULL, 2048), {STOCK: 1}, 3)
    for model in MODELS:
        yield Case(
            f"{model}'s attention, 32 tokens", partial(prefill, model, SLIDING, 32), {STOCK: 1}
        )
    for model in GEMMA3, GPT_OSS:
        yield Case(
            f"{model}'s attention, a token after 512", partial(decoding, model, 512), {STOCK: 1}
        )
