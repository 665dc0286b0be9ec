"""The library's ops, a file each. Importing a file declares its ops."""

from pypto_ops.ops import add_rms_norm as add_rms_norm
from pypto_ops.ops import attention as attention
from pypto_ops.ops import axpy as axpy
from pypto_ops.ops import causal_conv1d as causal_conv1d
from pypto_ops.ops import delta_block as delta_block
from pypto_ops.ops import filter_logits as filter_logits
from pypto_ops.ops import gated_delta_rule as gated_delta_rule
from pypto_ops.ops import gated_rms_norm as gated_rms_norm
from pypto_ops.ops import geglu as geglu
from pypto_ops.ops import linear as linear
from pypto_ops.ops import linear_cross_entropy as linear_cross_entropy
from pypto_ops.ops import masked_fill as masked_fill
from pypto_ops.ops import mhc_post as mhc_post
from pypto_ops.ops import mhc_pre as mhc_pre
from pypto_ops.ops import mlp_block as mlp_block
from pypto_ops.ops import moe_experts as moe_experts
from pypto_ops.ops import moe_route as moe_route
from pypto_ops.ops import output_block as output_block
from pypto_ops.ops import paged_attention as paged_attention
from pypto_ops.ops import qk_norm_rope as qk_norm_rope
from pypto_ops.ops import qkv_block as qkv_block
from pypto_ops.ops import quantized_linear as quantized_linear
from pypto_ops.ops import rms_norm as rms_norm
from pypto_ops.ops import rope as rope
from pypto_ops.ops import sinkhorn as sinkhorn
from pypto_ops.ops import swiglu as swiglu
