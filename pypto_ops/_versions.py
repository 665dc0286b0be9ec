"""Which releases of torch and PyPTO fit. setup.py reads this file too."""

import re
from functools import cache
from importlib import metadata

OLDEST_TORCH = (2, 10)
NEWEST_TORCH = (2, 16)
SUPPORTED_TORCH = "torch>={}.{},<{}.{}".format(*OLDEST_TORCH, NEWEST_TORCH[0], NEWEST_TORCH[1] + 1)

# The simulator drives the compiler's internals, which change with every release.
SIMULATED_PYPTO = "0.2.0"
# What CANN bundles from 9.1 on. PyPTO's tag v9.1.0 and its master branch both call themselves so.
BUNDLED_PYPTO = "0.2.1"
FIRST_BUNDLING_CANN = (9, 1)


def release(version: str) -> tuple[int, ...]:
    """(2, 7, 1) for 2.7.1+cpu, 2.7.1rc1 and 2.7.1.post2 alike."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


@cache
def pypto_version() -> str:
    """Of the copy that comes first on Python's path, which may be CANN's."""
    return metadata.version("pypto")


def check_simulated_pypto() -> None:
    if pypto_version() != SIMULATED_PYPTO:
        raise RuntimeError(
            f"the simulator needs pypto {SIMULATED_PYPTO}, but Python finds {pypto_version()}. "
            f"Run pip install pypto=={SIMULATED_PYPTO}, in an environment without CANN's "
            "set_env.sh, which puts CANN's own copy first."
        )
