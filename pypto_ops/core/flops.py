"""Gives `FlopCounterMode` the count of each op that declares one."""

from typing import Any

from pypto_ops._imports import after_import
from pypto_ops.core.op import Op, for_each_op


def _register(op: Op) -> None:
    from torch.utils.flop_counter import register_flop_formula

    if (flops := op.flops) is None:
        return

    @register_flop_formula(op.inner.overloadpacket, get_raw=True)
    def count(*args: Any, out_val: Any = None) -> int:
        return flops(*op.with_defaults(args))


after_import("torch.utils.flop_counter", lambda: for_each_op(_register))
