"""Importing pypto turns on debug logging for the whole program, unless it finds a handler."""

import contextlib
import logging
import sys
import traceback
from collections.abc import Iterator

from pypto_ops._imports import during_import


@contextlib.contextmanager
def _placeholder() -> Iterator[None]:
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


def _is_as_pypto_leaves_it() -> bool:
    match logging.root.handlers:
        case [handler] if type(handler) is logging.StreamHandler and handler.stream is sys.stderr:
            is_basic = getattr(handler.formatter, "_fmt", None) == logging.BASIC_FORMAT
            return is_basic and logging.root.level == logging.DEBUG
    return False


def _program_names_debug() -> bool:
    """Whether the program may have turned on debug logging itself, which looks the same."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    others = (code for code in codes if code.co_filename != __file__)
    return any("DEBUG" in (*code.co_names, *code.co_consts) for code in others)


def keep_quiet() -> None:
    """Keeps pypto from turning on debug logging, or undoes it if pypto was imported first."""
    if "pypto" not in sys.modules:
        during_import("pypto", _placeholder)
    elif _is_as_pypto_leaves_it() and not _program_names_debug():
        logging.root.removeHandler(logging.root.handlers[0])
        logging.root.setLevel(logging.WARNING)
