"""The library's ops, a file each. Importing a file declares its ops."""

from pypto_ops.ops import axpy as axpy
from pypto_ops.ops import causal_conv1d as causal_conv1d
from pypto_ops.ops import gated_delta_rule as gated_delta_rule
from pypto_ops.ops import masked_fill as masked_fill
from pypto_ops.ops import sinkhorn as sinkhorn
