"""Detects cheaply whether a module has changed, so that the results of slower checks can be reused.

A snapshot compares by identity the class, attributes, parameters, children and forward hooks of the
module and its submodules, and the attributes of other objects that they hold, such as a config. It
does not cover buffers, list items, the contents of classes and globals, or a tensor's dtype, shape
and values.
"""

from __future__ import annotations

import weakref
from types import FunctionType, MethodType, ModuleType

from torch import Tensor, nn

from pypto_ops.core.native import build

# A module's internal dicts that are not watched. They do not affect a call without gradients.
_UNREAD = "state_dict", "_hooks_with_kwargs", "_hooks_always_called", "_backward_", "_buffers"
_OPAQUE = type, FunctionType, MethodType, ModuleType
# Values that are safe to keep alive. A list is not, since it might refer to the model.
_ATOMS = str, int, float


def _is_read(key: object) -> bool:
    return not (type(key) is str and any(part in key for part in _UNREAD))


class Snapshot:
    """`get(module)` returns a list of the `wanted` tensors, or None once anything has changed.

    It keeps neither the module nor a tensor alive. If the module does not itself hold one of the
    tensors, such as a view that was made of a weight, `get` always returns None.
    """

    def __init__(self, module: nn.Module, wanted: list[Tensor]) -> None:
        watched: dict[int, object] = {}
        others: dict[int, object] = {}

        def watch(thing: object, goes_deeper: bool) -> None:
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
        # A new object could reuse a freed one's address. So each watched value is either kept
        # alive, or has a weak reference that invalidates the snapshot.
        self._kept = [
            each if isinstance(each, _ATOMS) else weakref.ref(each, native.spoil)
            for each in others.values()
            if isinstance(each, _ATOMS) or type(each).__weakrefoffset__
        ]
        self.get = native.get
