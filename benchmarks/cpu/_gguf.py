"""Writes a transformers Qwen3 or Qwen3.5 as llama.cpp's file, without a tokenizer."""

from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

# The parts of a delta-rule layer that llama.cpp joins, since they read the same input.
_JOINED = {
    "attn_qkv_gate.weight": ("in_proj_qkv.weight", "in_proj_z.weight"),
    "ssm_beta_alpha.weight": ("in_proj_b.weight", "in_proj_a.weight"),
}


def _describe_delta_rule(writer: Any, config: Any) -> None:
    # With more value heads than key heads, llama.cpp would want them in another order.
    assert config.linear_num_value_heads == config.linear_num_key_heads
    heads = config.linear_num_value_heads
    writer.add_ssm_group_count(heads)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_inner_size(heads * config.linear_value_head_dim)
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    turned = int(config.head_dim * config.rope_parameters["partial_rotary_factor"])
    writer.add_rope_dimension_count(turned)
    writer.add_rope_dimension_sections([11, 11, 10, 0])


def _take_delta_rule(weights: dict[str, Tensor], index: int) -> dict[str, Tensor]:
    def take(name: str) -> Tensor:
        return weights.pop(f"model.layers.{index}.linear_attn.{name}")

    taken = {name: torch.cat([*map(take, parts)]) for name, parts in _JOINED.items()}
    taken["ssm_conv1d.weight"] = take("conv1d.weight")[:, 0]
    taken["ssm_a"] = -take("A_log").float().exp()
    taken["ssm_dt.bias"] = take("dt_bias")
    taken["ssm_norm.weight"] = take("norm.weight")
    taken["ssm_out.weight"] = take("out_proj.weight")
    return {f"blk.{index}.{name}": weight for name, weight in taken.items()}


def _tensors(model: Any, is_hybrid: bool) -> dict[str, Tensor]:
    config = model.config
    tensors: dict[str, Tensor] = {}
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    for index, kind in enumerate(config.layer_types):
        if kind == "linear_attention":
            tensors |= _take_delta_rule(weights, index)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    for name, weight in weights.items():
        name = names.get_name(name, try_suffixes=[".weight"]) or name
        if is_hybrid and weight.dim() == 1:  # Qwen3.5's norms multiply by 1 + weight.
            name, weight = name.replace("ffn_norm", "post_attention_norm"), weight.float() + 1
        tensors[name] = weight
    return tensors


def write_f16(model: Any, path: Path) -> None:
    config = model.config
    is_hybrid = "linear_attention" in config.layer_types
    writer = gguf.GGUFWriter(path, "qwen35" if is_hybrid else "qwen3")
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
    if is_hybrid:
        _describe_delta_rule(writer, config)
    for name, weight in _tensors(model, is_hybrid).items():
        is_matrix = weight.dim() == 2 and "conv1d" not in name
        writer.add_tensor(name, weight.to(torch.float16 if is_matrix else torch.float32).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
