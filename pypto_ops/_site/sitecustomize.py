"""What each Python under `python -m pypto_ops run` executes as it starts.

It imports the library only once the program imports transformers' models. This Python may be of
another release or environment than the one that started the command.
"""

import os
import sys

_FOLDER = os.path.dirname(__file__)
_OPTIONS = os.environ.get("PYPTO_OPS_RUN")
_is_started = False


def _start() -> None:
    global _is_started
    if _is_started:
        return
    _is_started = True
    import json

    options = json.loads(_OPTIONS or "")
    try:
        from pypto_ops.patching.on_load import patch_on_load

        patch_on_load(**options)
    except Exception as error:
        reason = " ".join(str(error).split())
        sys.stderr.write(f"pypto_ops: cannot patch models in {sys.executable}: {reason}\n")
        if options["strict"]:
            raise SystemExit(1) from error


def _reach_trainer() -> None:
    """Wraps `Trainer` once its module has loaded, which may be after `_start` has run."""
    on_load = sys.modules.get("pypto_ops.patching.on_load")
    if on_load is not None:
        on_load.wrap_methods()


def _watch() -> None:
    # Importing the file by its name would import the package, and so torch.
    path = os.path.join(os.path.dirname(_FOLDER), "_imports.py")
    imports = type(sys)("_pypto_ops_imports")
    type(__spec__.loader)(imports.__name__, path).exec_module(imports)  # type: ignore
    imports.after_import("transformers.modeling_utils", _start)
    imports.after_import("transformers.trainer", _reach_trainer)


def _give_way() -> None:
    """Leave `sys.path` as it would be, and import the `sitecustomize` that this one hides."""
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    try:
        if _OPTIONS:
            _watch()
    finally:
        _give_way()
