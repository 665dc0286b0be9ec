"""The attributes that the rules read from each kind of module, for the type checker.

transformers defines a separate class for each model, with no common base, and a rule recognises a
module by its attributes and its code. These classes are never instantiated, and this file is
imported only under `TYPE_CHECKING`.
"""

from collections.abc import Callable

from compressed_tensors.quantization import QuantizationScheme
from torch import Tensor, nn
from transformers import PreTrainedConfig


class Part(nn.Module):
    """A module in which the children that a rule reads are known to exist."""

    _modules: dict[str, "Part"]  # type: ignore[assignment]


class GatedResidual(Part):
    hc_norm: nn.RMSNorm


class DecoderLayer(Part):
    attn_hyper_connection: GatedResidual
    mlp: Part
    input_layernorm: nn.RMSNorm
    post_feedforward_layernorm: nn.RMSNorm


class AttentionModule(Part):
    config: PreTrainedConfig
    layer_idx: int
    head_dim: int
    sinks: Tensor


class LatentAttention(AttentionModule):
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    kv_b_proj: nn.Linear
    expand_kv: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class IndexerModule(Part):
    layer_idx: int
    index_n_heads: int
    index_head_dim: int
    token_budget: int
    compress_ratio: int
    index_qk_proj: nn.Linear
    q_layernorm: nn.Module
    k_layernorm: nn.Module


class Router(Part):
    weight: Tensor
    bias: Tensor
    e_score_correction_bias: Tensor
    hidden_dim: int
    top_k: int
    num_group: int
    topk_group: int
    topk_method: str
    norm_topk_prob: bool
    routed_scaling_factor: float


class ExpertsModule(Part):
    config: PreTrainedConfig
    gate_up_proj: Tensor
    down_proj: Tensor
    gate_up_proj_bias: Tensor
    down_proj_bias: Tensor
    has_bias: bool
    is_transposed: bool
    _apply_gate: Callable[[Tensor], Tensor]


class HyperConnection(Part):
    fn: Tensor
    base: Tensor
    scale: Tensor
    input_norm: nn.Module
    hc_sinkhorn_iters: int
    hc_eps: float


class CompressedLinear(nn.Linear):
    quantization_scheme: QuantizationScheme
    quantization_status: str
    quantization_enabled: bool
