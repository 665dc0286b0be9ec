"""The contract that every op passes on every device. It needs nothing but torch."""

from pypto_ops.testing.contract import check_op

__all__ = ["check_op"]
