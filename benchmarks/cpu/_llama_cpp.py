"""llama.cpp in this process, on the weights of a transformers Qwen3."""

import ctypes
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import torch

_SILENCE = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_SILENCE, None)
llama_cpp.llama_backend_init()


def write_f16(model: Any, path: Path) -> None:
    """A GGUF file with no tokenizer."""
    config = model.config
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        stored = weight.detach().to(torch.float16 if weight.dim() == 2 else torch.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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

    def generate(self, kept: int, tokens: Sequence[int], count: int) -> list[int]:
        """`count` new tokens, after the first `kept` of the cache and then `tokens`."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, kept, -1)
        result = []
        for _ in range(count):
            array = (llama_cpp.llama_token * len(tokens))(*tokens)
            batch = llama_cpp.llama_batch_get_one(array, len(tokens))
            if llama_cpp.llama_decode(self.context, batch):
                raise RuntimeError("llama.cpp could not decode")
            tokens = [llama_cpp.llama_sampler_sample(self.sampler, self.context, -1)]
            result += tokens
        return result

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
            if llama_cpp.llama_decode(self.context, batch):
                raise RuntimeError("llama.cpp could not decode")
            pending = [
                [llama_cpp.llama_sampler_sample(self.sampler, self.context, i)] for i in lasts
            ]
        llama_cpp.llama_batch_free(batch)


def _free(sampler: Any, context: Any, model: Any) -> None:
    llama_cpp.llama_sampler_free(sampler)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
