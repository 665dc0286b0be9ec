"""The formulas that the backend recognises, by the name of the op that replaces each."""

from pypto_ops.compile.finders import (
    blocks,
    convolution,
    formulas,
    loss,
    matmul,
    mhc,
    pointwise,
    sinkhorn,
)
from pypto_ops.compile.proposals import Finder

# They run in this order, so a formula must come before the smaller ones that it contains.
FINDERS: dict[str, Finder] = {
    "linear_cross_entropy": loss.linear_cross_entropy,
    "mhc_pre": mhc.mhc_pre,
    "mhc_post": formulas.finder_of("mhc_post"),
    "mix_streams": formulas.finder_of("mix_streams"),
    "inject_streams": formulas.finder_of("inject_streams"),
    "sinkhorn": sinkhorn.sinkhorn,
    "mlp_block": blocks.mlp_block,
    "qkv_block": blocks.qkv_block,
    "output_block": blocks.output_block,
    "causal_conv1d_update": convolution.causal_conv1d_update,
    "causal_conv1d": convolution.causal_conv1d,
    "qk_norm_rope": formulas.qk_norm_rope,
    "gated_rms_norm": formulas.finder_of("gated_rms_norm"),
    "add_rms_norm": formulas.finder_of("add_rms_norm"),
    "rms_norm": formulas.rms_norm,
    "rope": formulas.rope,
    "swiglu": formulas.swiglu,
    "geglu": formulas.finder_of("geglu"),
    "linear": matmul.linear,
    "attention": matmul.attention,
    "masked_fill_gt": pointwise.masked_fill_gt,
    "masked_fill": pointwise.masked_fill,
    "axpy": pointwise.axpy,
}
