"""Runs trials: small computations by which a rule confirms what a library's function computes."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import ParamSpec

P = ParamSpec("P")


def on_own_thread(trial: Callable[P, None]) -> Callable[P, None]:
    """Run a trial on a new thread, away from the caller's autocast and torch modes.

    This also keeps OpenMP off the caller's thread. A thread that has used it hangs in a forked
    child, and servers load a model and then fork.
    """

    @functools.wraps(trial)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        errors: list[BaseException] = []

        def attempt() -> None:
            try:
                trial(*args, **kwargs)
            except BaseException as error:
                errors.append(error)

        # An executor refuses work once the main thread has ended, though others may still run.
        thread = threading.Thread(target=attempt)
        thread.start()
        thread.join()
        if errors:
            raise errors[0]

    return run
