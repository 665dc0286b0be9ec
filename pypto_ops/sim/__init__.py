"""Run and profile PyPTO kernels without an NPU. All contact with PyPTO's private API is here."""

from pypto_ops.sim._cost_model import Profile, profile
from pypto_ops.sim._device import enable
from pypto_ops.sim._engines import run

__all__ = ["Profile", "enable", "profile", "run"]
