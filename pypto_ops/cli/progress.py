"""The progress bar of the commands that take minutes."""

import sys

_WIDTH = 30


def show(done: int, total: int, doing: str) -> None:
    """Redraws the bar on stderr, if that is a terminal."""
    filled = "#" * (_WIDTH * done // max(total, 1))
    _draw(f"[{filled:.<{_WIDTH}}] {done}/{total} {doing:.38}")


def clear() -> None:
    _draw("")


def _draw(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
