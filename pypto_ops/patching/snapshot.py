"""Remembers what a module and its parts hold, so that what was found out about them can be reused.

It covers each one's class, attributes, parameters, children and forward hooks, and the attributes
of any other object that it holds, such as a config. It does not cover buffers, the items of a list,
classes and globals themselves, or a tensor's dtype, shape and values.
"""

import weakref
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from pypto_ops.core.native import build

# A module's own dicts that are left out. A call without gradients and hooks needs none of them.
_UNREAD = "state_dict", "_hooks_with_kwargs", "_hooks_always_called", "_backward_", "_buffers"
_OPAQUE = type, FunctionType, MethodType, ModuleType
# Values that refer to nothing, unlike a list, which might hold the module's own model.
_ATOMS = str, int, float


def _is_read(key: Any) -> bool:
    return not (type(key) is str and any(part in key for part in _UNREAD))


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
            # Another thread may be adding a hook.
            for key, value in list((thing if isinstance(thing, dict) else vars(thing)).items()):
                others[id(key)] = key
                if not issubclass(cls := type(value), (nn.Module, Tensor, dict)):
                    others[id(value)] = value
                    has_attributes = cls.__dictoffset__ and not issubclass(cls, _OPAQUE)
                    if goes_deeper and has_attributes and id(value) not in watched:
                        watch(value, False)
                elif goes_deeper and id(value) not in watched and _is_read(key):
                    watch(value, True)

        watch(module, True)
        native = build.Snapshot(list(watched.values()), wanted)
        # A new value could take a freed one's address, so each that a check may have read must live
        # on or be seen to die.
        self._kept = [
            each if isinstance(each, _ATOMS) else weakref.ref(each, native.spoil)
            for each in others.values()
            if isinstance(each, _ATOMS) or type(each).__weakrefoffset__
        ]
        self.get = native.get
