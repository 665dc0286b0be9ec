"""The library's ops: a folder for each family, and a file for each op, which declares it."""

# ruff: noqa: F401
import pypto_ops.ops.attention.attention
import pypto_ops.ops.attention.latent_attention
import pypto_ops.ops.attention.paged_attention
import pypto_ops.ops.attention.sparse_attention
import pypto_ops.ops.attention.top_keys
import pypto_ops.ops.decoding.decoder_layers
import pypto_ops.ops.decoding.delta_block
import pypto_ops.ops.decoding.filter_logits
import pypto_ops.ops.decoding.mlp_block
import pypto_ops.ops.decoding.output_block
import pypto_ops.ops.decoding.qkv_block
import pypto_ops.ops.experts.moe_experts
import pypto_ops.ops.experts.moe_route
import pypto_ops.ops.hyper_connections.gated_residual
import pypto_ops.ops.hyper_connections.inject_streams
import pypto_ops.ops.hyper_connections.mhc_post
import pypto_ops.ops.hyper_connections.mhc_pre
import pypto_ops.ops.hyper_connections.mix_streams
import pypto_ops.ops.hyper_connections.sinkhorn
import pypto_ops.ops.linear_attention.causal_conv1d
import pypto_ops.ops.linear_attention.gated_delta_rule
import pypto_ops.ops.loss.linear_cross_entropy
import pypto_ops.ops.loss.linear_log_probs
import pypto_ops.ops.norms.add_rms_norm
import pypto_ops.ops.norms.gated_rms_norm
import pypto_ops.ops.norms.qk_norm_rope
import pypto_ops.ops.norms.rms_norm
import pypto_ops.ops.norms.rope
import pypto_ops.ops.pointwise.axpy
import pypto_ops.ops.pointwise.geglu
import pypto_ops.ops.pointwise.masked_fill
import pypto_ops.ops.pointwise.swiglu
import pypto_ops.ops.products.linear
import pypto_ops.ops.products.lora_linear
import pypto_ops.ops.products.quantized_linear
