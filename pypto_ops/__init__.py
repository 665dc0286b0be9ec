"""PyTorch ops with PyPTO kernels for Ascend NPUs and tuned CPU kernels: `torch.ops.pypto.*`."""

from pypto_ops import ops as ops
from pypto_ops import sim as sim
from pypto_ops.core.define import define_op
from pypto_ops.npu.records import Unsupported, record

__all__ = ["Unsupported", "define_op", "record"]
