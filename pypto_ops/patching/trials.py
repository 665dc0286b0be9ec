"""Runs the small computations by which a rule confirms what a function means."""

import functools
import threading
from collections.abc import Callable
from typing import Any


def on_own_thread(trial: Callable[..., None]) -> Callable[..., None]:
    """Keep a trial apart from its caller's thread, and so from that thread's autocast and modes.

    A thread that has used OpenMP hangs in a forked child, and servers load a model and then fork.
    """

    @functools.wraps(trial)
    def run(*args: Any) -> None:
        errors: list[BaseException] = []

        def attempt() -> None:
            try:
                trial(*args)
            except BaseException as error:
                errors.append(error)

        # An executor would refuse this once the main thread has ended, while others still serve.
        thread = threading.Thread(target=attempt)
        thread.start()
        thread.join()
        if errors:
            raise errors[0]

    return run
