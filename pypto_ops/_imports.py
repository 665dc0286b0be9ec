"""Defers registration with a heavy library until the program itself imports it.

Every Python under the `run` command executes this file as it starts, so it imports next to nothing.
wrapt's post-import hooks do not replace it: they cannot run code before an import as
`during_import` does, and wrapt would have to be installed and loaded in each of those Pythons.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Context = Callable[[], AbstractContextManager[object]]


class _Watcher:
    def __init__(self, name: str, context: Context) -> None:
        self.name = name
        self.context = context
        self.searching = False

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if fullname != self.name or self.searching:
            return None
        import importlib.util

        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _WatchedLoader(spec.loader, self)
        return spec


class _WatchedLoader:
    """Stands in for a loader during one import. The loader itself may serve other modules too."""

    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        if self._watcher not in sys.meta_path:
            self._loader.exec_module(module)
            return
        with self._watcher.context():
            self._loader.exec_module(module)
            sys.meta_path.remove(self._watcher)


def _call_safely(name: str, callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception:
        import logging

        # Logged, because a warning would still break the import under `-W error`.
        logging.getLogger("pypto_ops").warning(
            "pypto_ops could not register with %s, so its ops may be slower or unsupported there",
            name,
            exc_info=True,
        )


class _ThenCall:
    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self.name = name
        self.callback = callback

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: object, *details: object) -> None:
        if failure is None:
            _call_safely(self.name, self.callback)


def after_import(name: str, callback: Callable[[], object]) -> None:
    """Calls `callback` as soon as the module has been imported, which may be now.

    If it fails, the error is logged and the import goes on.
    """
    if name in sys.modules:
        _call_safely(name, callback)
    else:
        during_import(name, lambda: _ThenCall(name, callback))


def during_import(name: str, context: Context) -> None:
    """Wraps the future import of a module in `context()`."""
    sys.meta_path.insert(0, _Watcher(name, context))


def is_starting_command_line() -> bool:
    """Whether `python -m pypto_ops` is importing the package on its way to `__main__`."""
    if sys.argv[:1] != ["-m"]:
        return False
    return sys.orig_argv[-len(sys.argv)] in ("pypto_ops", "-mpypto_ops")
