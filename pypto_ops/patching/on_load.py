"""`patch_on_load`, which wraps the methods in which transformers loads a model or starts training.

The wrappers are removed when the last active call is closed.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from pypto_ops._imports import after_import
from pypto_ops.patching.engine import options_for, options_of, patch, report
from pypto_ops.patching.report import Report
from pypto_ops.patching.rule import Options
from pypto_ops.patching.training.trainers import models_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Trainer
    from transformers.quantizers import HfQuantizer

_MODELS, _TRAINERS = "transformers.modeling_utils", "transformers.trainer"
_Choice = tuple[frozenset[str], bool] | None

_lock = threading.RLock()
# The arguments of each active call; the latest applies. All threads share them, because servers
# load models in worker threads.
_requests: dict[object, dict[str, Any]] = {}
# By class and method name: the original method, and our wrapper of it.
_wrapped: dict[tuple[type, str], tuple[object, object]] = {}
# The models that have been reported on stderr, and the options that we patched them with.
_told: WeakKeyDictionary[nn.Module, _Choice] = WeakKeyDictionary()
# Set on a trainer once it is patched, so that each evaluation does not patch it again.
_STARTED = "_pypto_started"


def patch_on_load(
    ops: object = None, strict: bool = False, fused_loss: bool = False
) -> contextlib.ExitStack:
    """Call `patch` with these arguments on each model that transformers loads from now on, in any
    thread, and on each `Trainer` as it starts.

    Quantised experts and FP8 weights, which transformers would expand, stay as they are stored.
    Each model gets a line on stderr. Without `strict`, one that cannot be patched is left as it is.
    Use the result in a `with` block, or call its `close`, to stop; the models stay patched.
    """
    if isinstance(ops, Iterable) and not isinstance(ops, str):
        ops = list(ops)
    key, ending = object(), contextlib.ExitStack()
    with _lock:
        options_for(ops, fused_loss)  # Bad `ops` raise here, and not inside some tool.
        _requests[key] = {"ops": ops, "strict": strict, "fused_loss": fused_loss}
        ending.callback(_end, key)
        _watch_imports()
        wrap_methods()
    return ending


@functools.cache
def _watch_imports() -> None:
    for module in dict.fromkeys(module for module, *_ in _METHODS):
        after_import(module, wrap_methods)


def wrap_methods() -> None:
    """Wrap the methods of those classes of transformers that exist by now."""
    with _lock:
        for module, class_name, name, wrap in _METHODS if _requests else ():
            cls = getattr(sys.modules.get(module), class_name, None)
            if cls and name in vars(cls) and (cls, name) not in _wrapped:
                stock = vars(cls)[name]
                _wrapped[cls, name] = stock, (ours := wrap(stock))
                setattr(cls, name, ours)


def _end(key: object) -> None:
    with _lock:
        del _requests[key]
        while _wrapped and not _requests:
            (cls, name), (stock, ours) = _wrapped.popitem()
            # If another library has wrapped our wrapper, ours must stay. It now does nothing.
            now = vars(cls)[name]
            if getattr(now, "__func__", now) is getattr(ours, "__func__", ours):
                setattr(cls, name, stock)


def _wrap_maker(stock: classmethod[PreTrainedModel, ..., PreTrainedModel]) -> object:
    @functools.wraps(stock.__func__)
    def make(cls: type[PreTrainedModel], /, *args: object, **kwargs: object) -> object:
        result = stock.__func__(cls, *args, **kwargs)
        if _requests and not _is_part(inspect.currentframe(), stock.__name__ == "_from_config"):
            _patch(result[0] if isinstance(result, tuple) else result)  # `output_loading_info`
        return result

    return classmethod(make)


def _wrap_quantizers(stock: classmethod[object, ..., HfQuantizer]) -> object:
    @functools.wraps(stock.__func__)
    def make(cls: type, /, *args: object, **kwargs: object) -> HfQuantizer:
        quantizer = stock.__func__(cls, *args, **kwargs)
        with _lock:
            request = next(reversed(_requests.values()), None)
        # A GPU has its own kernels, and older releases of transformers load in another way.
        has_gpu = torch.cuda.is_available() or torch.xpu.is_available()
        if request and not has_gpu and hasattr(quantizer, "get_load_operations"):
            # Imported here, because the module imports transformers.
            from pypto_ops.patching.quantized.loading import keep_quantised

            keep_quantised(quantizer, options_for(request["ops"], False).ops, _tell_expanded)
        return quantizer

    return classmethod(make)


def _tell_expanded(model: nn.Module, why: str) -> None:
    _tell(model, f"is left to transformers to dequantise: {why}")


def _is_part(making: FrameType | None, is_from_config: bool) -> bool:
    """Tell whether the frame `making` builds a part of another model, such as its vision tower."""
    frame = making
    while making and (frame := frame and frame.f_back):
        if frame.f_code is making.f_code:
            return True
        is_constructor = is_from_config and frame.f_code.co_name == "__init__"
        if is_constructor and _is_transformers_model(frame.f_locals.get("self")):
            return True
    return False


def _wrap_start(stock: Callable[..., object], is_training: bool = False) -> Callable[..., object]:
    @functools.wraps(stock)
    def start(trainer: Trainer, /, *args: object, **kwargs: object) -> object:
        if _requests and (is_training or _STARTED not in vars(trainer)):
            _patch(trainer)
            vars(trainer)[_STARTED] = True
        return stock(trainer, *args, **kwargs)

    return start


_METHODS: list[tuple[str, str, str, Callable[[Any], object]]] = [
    (_MODELS, "PreTrainedModel", "from_pretrained", _wrap_maker),
    (_MODELS, "PreTrainedModel", "_from_config", _wrap_maker),
    ("transformers.quantizers.auto", "AutoHfQuantizer", "from_config", _wrap_quantizers),
    # `train` calls this once `model_init` has run, and before it wraps the model.
    (
        _TRAINERS,
        "Trainer",
        "_inner_training_loop",
        functools.partial(_wrap_start, is_training=True),
    ),
    (_TRAINERS, "Trainer", "evaluate", _wrap_start),
    (_TRAINERS, "Trainer", "predict", _wrap_start),
    # These run the reference model while the trainer is built. It must use the same LM head code as
    # the policy.
    ("trl.trainer.dpo_trainer", "DPOTrainer", "_precompute_ref_logps", _wrap_start),
    ("trl.trainer.kto_trainer", "KTOTrainer", "_precompute_ref_logps", _wrap_start),
]


def _is_transformers_model(value: object) -> bool:
    return isinstance(value, sys.modules[_MODELS].PreTrainedModel)


def _core(model: nn.Module) -> nn.Module:
    """Return the model that transformers made, without the wrappers of PEFT and the like."""
    return next(filter(_is_transformers_model, model.modules()), model)


def _choice(options: Options | None) -> _Choice:
    return options and (frozenset(options.ops), options.any_device)


def _patch(target: nn.Module | Trainer) -> None:
    """Patch a model or a trainer, and report each of its models on stderr once."""
    with _lock:
        if not _requests:
            return
        request = next(reversed(_requests.values()))
        models = [_core(model) for model in models_of(target).values()]
        try:
            wanted = _choice(options_for(request["ops"], request["fused_loss"]))
            if any(_choice(options_of(m)) not in (wanted, _told.get(m)) for m in models):
                return  # The program has called `patch`, `tune` or `unpatch` itself.
            result = patch(target, **request)
            for model in models:
                if model not in _told:
                    _tell(model, _summary(result if model is target else report(model)))
        except Exception as error:
            if request["strict"]:
                raise
            _tell(models[0], f"was left as it is: {type(error).__name__}: {error}")
        for model in models:
            for part in {model, *filter(_is_transformers_model, model.modules())}:
                _told[part] = _choice(options_of(part))


def _summary(result: Report) -> str:
    patched, skipped = (sorted({e.op for e in each}) for each in (result.patched, result.skipped))
    text = f"is patched with {', '.join(patched)}" if patched else "has no layer for these ops"
    if skipped:
        _, op, reason = result.skipped[0]
        text += f"; skipped {', '.join(skipped)} ({op}: {reason})"
    return text


def _tell(model: nn.Module, text: str) -> None:
    name = getattr(model, "name_or_path", None)
    line = f"pypto_ops: {type(model).__name__} {f'({name})' if name else ''} {text}"
    # One write, so that the lines of several ranks stay whole. A daemon may have no stderr.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(" ".join(line.split()) + "\n")
        sys.stderr.flush()
