"""llama.cpp in this process."""

import ctypes
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import torch

_SILENCE = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_SILENCE, None)
llama_cpp.llama_backend_init()


def quantize(source: Path, target: Path, kind: str) -> None:
    """`kind` is a name such as "Q8_0". llama.cpp chooses the head's format, as for its users."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not make {target}")


class Session:
    """Greedy decoding on as many threads as torch has. `capacity` is that of each sequence."""

    def __init__(
        self, path: Path, capacity: int, flash_attention: bool, sequences: int = 1
    ) -> None:
        model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        if not model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_seq_max = capacity * sequences, sequences
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type = int(flash_attention)
        self.context = llama_cpp.llama_init_from_model(model, options)
        self.sampler = llama_cpp.llama_sampler_init_greedy()
        weakref.finalize(self, _free, self.sampler, self.context, model)

    def _decode(self, batch: Any) -> None:
        if llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError("llama.cpp could not decode")

    def _choose_after(self, tokens: Sequence[int]) -> None:
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        self._decode(llama_cpp.llama_batch_get_one(array, len(tokens)))
        self.last = llama_cpp.llama_sampler_sample(self.sampler, self.context, -1)

    def start(self, prompt: Sequence[int]) -> None:
        """Begins a new text, and chooses its first new token."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        self._choose_after(prompt)

    def go_on(self, count: int) -> None:
        for _ in range(count):
            self._choose_after([self.last])

    def generate_batch(self, prompts: Sequence[Sequence[int]], count: int) -> None:
        """`count` new tokens for each prompt, with all sequences in each batch."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        batch = llama_cpp.llama_batch_init(sum(map(len, prompts)), 0, 1)
        pending = prompts
        for step in range(count):
            index, lasts = 0, []
            for sequence, (prompt, tokens) in enumerate(zip(prompts, pending, strict=True)):
                end = len(prompt) + step
                for position, token in enumerate(tokens, end - len(tokens)):
                    batch.token[index], batch.pos[index] = token, position
                    batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
                    batch.logits[index] = position == end - 1
                    index += 1
                lasts.append(index - 1)
            batch.n_tokens = index
            self._decode(batch)
            pending = [
                [llama_cpp.llama_sampler_sample(self.sampler, self.context, i)] for i in lasts
            ]
        llama_cpp.llama_batch_free(batch)


def _free(sampler: Any, context: Any, model: Any) -> None:
    llama_cpp.llama_sampler_free(sampler)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
