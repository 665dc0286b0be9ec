"""Run and profile PyPTO kernels without an NPU.

- `enable` adds a simulated ``npu`` device, on which ops and whole models run.
- `run` executes one kernel on CPU tensors.
- `saved_tiles` collects intermediate values from inside a kernel.
- `profile` gives cycle counts from PyPTO's cost model.

They need the ``sim`` extra, Linux, and g++ 11 or later (or the compiler in ``CXX``). Compiled
kernels are cached in ``pypto_ops`` under ``XDG_CACHE_HOME`` (default ``~/.cache``), which may be
deleted between runs.
"""

from pypto_ops.sim._device import enable
from pypto_ops.sim._engines import run
from pypto_ops.sim._profile import Profile, profile
from pypto_ops.sim._tiles import saved_tiles

__all__ = ["Profile", "enable", "profile", "run", "saved_tiles"]
