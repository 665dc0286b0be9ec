"""Runs the small computations by which a rule confirms what a function means."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def on_own_thread(trial: Callable[..., None]) -> Callable[..., None]:
    """Keep a trial apart from its caller's thread, and so from that thread's autocast and modes.

    A thread that has used OpenMP hangs in a forked child, and servers load a model and then fork.
    """

    @functools.wraps(trial)
    def run(*args: Any) -> None:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(trial, *args).result()

    return run
