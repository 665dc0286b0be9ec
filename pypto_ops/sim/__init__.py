"""Run and profile PyPTO kernels without an NPU. All contact with PyPTO's private API is here."""

from pypto_ops.sim._device import enable
from pypto_ops.sim._engines import run
from pypto_ops.sim._profile import Profile, profile
from pypto_ops.sim._tiles import saved_tiles

__all__ = ["Profile", "enable", "profile", "run", "saved_tiles"]
