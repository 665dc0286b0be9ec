"""Writes a transformers Qwen3, Qwen3-MoE or Qwen3.5 as llama.cpp's file, without a tokenizer."""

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


def _take_experts(weights: dict[str, Tensor], index: int) -> dict[str, Tensor]:
    def take(name: str) -> Tensor:
        return weights.pop(f"model.layers.{index}.mlp.{name}")

    gate, up = take("experts.gate_up_proj").chunk(2, 1)
    taken = {"gate_exps": gate, "up_exps": up, "down_exps": take("experts.down_proj")}
    taken["gate_inp"] = take("gate.weight")
    return {f"blk.{index}.ffn_{name}.weight": each.contiguous() for name, each in taken.items()}


def _is_hybrid(config: Any) -> bool:
    return "linear_attention" in getattr(config, "layer_types", ())


def _has_experts(config: Any) -> bool:
    return bool(config.model_type == "qwen3_moe")


def _tensors(model: Any) -> dict[str, Tensor]:
    config = model.config
    tensors: dict[str, Tensor] = {}
    is_hybrid = _is_hybrid(config)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    for index in range(config.num_hidden_layers):
        if is_hybrid and config.layer_types[index] == "linear_attention":
            tensors |= _take_delta_rule(weights, index)
        if _has_experts(config):
            tensors |= _take_experts(weights, index)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    for name, weight in weights.items():
        name = names.get_name(name, try_suffixes=[".weight"]) or name
        if is_hybrid and weight.dim() == 1:  # Qwen3.5's norms multiply by 1 + weight.
            name, weight = name.replace("ffn_norm", "post_attention_norm"), weight.float() + 1
        tensors[name] = weight
    return tensors


def _writer(config: Any, layers: int, path: Path) -> Any:
    kind = "qwen35" if _is_hybrid(config) else "qwen3moe" if _has_experts(config) else "qwen3"
    writer = gguf.GGUFWriter(path, kind)
    writer.add_block_count(layers)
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
    if _is_hybrid(config):
        _describe_delta_rule(writer, config)
    if _has_experts(config):
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    return writer


def write_f16(model: Any, path: Path) -> None:
    writer = _writer(model.config, model.config.num_hidden_layers, path)
    for name, weight in _tensors(model).items():
        is_matrix = weight.dim() >= 2 and "conv1d" not in name and "gate_inp" not in name
        writer.add_tensor(name, weight.to(torch.float16 if is_matrix else torch.float32).numpy())
    _finish(writer)


def write_repeated(config: Any, source: Path, layers: int, path: Path) -> None:
    """Copies a file of one layer, with that layer as each of `layers`."""
    writer = _writer(config, layers, path)
    for tensor in gguf.GGUFReader(source).tensors:
        for index in range(layers if tensor.name.startswith("blk.") else 1):
            name = tensor.name.replace("blk.0.", f"blk.{index}.")
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    _finish(writer)


def _finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
