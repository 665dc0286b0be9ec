"""Remembers what a module and its parts hold, so that what was found out about them can be reused.

It covers each one's class, attributes, parameters, children and hooks, and the attributes of any
other object that it holds, such as a config. It does not cover classes and globals themselves, or
a tensor's dtype, shape and values.
"""

import weakref
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from pypto_ops.core.native import build

# A module's own dicts that no call of it reads while it has no hooks.
_UNREAD = "state_dict", "_hooks_with_kwargs", "_hooks_always_called"
_OPAQUE = type, FunctionType, MethodType, ModuleType


class Snapshot:
    """`get(module)` returns a list of the `wanted` tensors, or None once anything has changed.

    It keeps neither the module nor a tensor alive. If the module does not itself hold one of the
    tensors, such as a view that was made of a weight, `get` always returns None.
    """

    def __init__(self, module: nn.Module, wanted: list[Tensor]) -> None:
        watched: dict[int, Any] = {}
        others: dict[int, Any] = {}

        def watch(thing: Any, goes_deeper: bool) -> None:
            watched[id(thing)] = thing
            for key, value in (thing if isinstance(thing, dict) else vars(thing)).items():
                others[id(key)] = key
                if not issubclass(cls := type(value), (nn.Module, Tensor, dict)):
                    others[id(value)] = value
                    has_attributes = cls.__dictoffset__ and not issubclass(cls, _OPAQUE)
                    if goes_deeper and has_attributes and id(value) not in watched:
                        watch(value, False)
                elif goes_deeper and id(value) not in watched:
                    if not (type(key) is str and any(part in key for part in _UNREAD)):
                        watch(value, True)

        watch(module, True)
        native = build.Snapshot(list(watched.values()), wanted)
        # A new value could take a freed one's address, so each must live on or be seen to die.
        self._kept = [
            weakref.ref(each, native.spoil) if type(each).__weakrefoffset__ else each
            for each in others.values()
        ]
        self.get = native.get
