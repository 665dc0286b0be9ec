"""What the nodes of a Dynamo graph do besides returning a value.

Names do not tell: `F.relu(x, True)` and `F.batch_norm` write. So each call is made again on fake
tensors, and the schemas of the ops that it reaches say what it writes.
"""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from pypto_ops.compile.nodes import SYMBOLIC, hint_of, invoke, is_plain, value_of


@dataclass(frozen=True)
class _Effect:
    """What one call does. Inputs are given by their positions in `node.all_input_nodes`."""

    written: Collection[int] = ()
    reshaped: Collection[int] = ()  # Their sizes, strides, storage or `requires_grad` change.
    may_switch_mode: bool = False


def _storages(value: Any) -> set[StorageWeakRef]:
    return {
        StorageWeakRef(leaf.untyped_storage())
        for leaf in tree_leaves(value)
        if isinstance(leaf, FakeTensor) and leaf.layout == torch.strided
    }


def _read_by(node: Node, apart_from: Collection[Node]) -> set[StorageWeakRef]:
    return _storages([value_of(arg) for arg in node.all_input_nodes if arg not in apart_from])


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class _WriteLog(TorchDispatchMode):
    """Collects the storages that ops write to, and those of the tensors that they may resize."""

    def __init__(self) -> None:
        super().__init__()
        self.written: set[StorageWeakRef] = set()
        self.reshaped: set[StorageWeakRef] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        formals = {formal.name: formal for formal in func._schema.arguments}
        given = dict(zip(formals, args, strict=False)) | (kwargs or {})
        # Unlike the bare schema, it knows of batch norm's running statistics.
        info = torch._C._SchemaInfo(func._schema)
        for name, arg in given.items():
            if info.is_mutable(name):
                self.written |= _storages(arg)
                if formals[name].is_out or torch.Tag.inplace_view in func.tags:
                    self.reshaped |= _storages(arg)
        return func(*args, **(kwargs or {}))


def _describe(value: Any) -> Any:
    """All that decides what a call does with an argument, in the call being traced."""
    if not isinstance(value, torch.Tensor):
        return hint_of(value)
    shape, strides = (tuple(map(hint_of, sizes)) for sizes in (value.shape, value.stride()))
    return shape, strides, value.dtype, value.device, value.requires_grad


def _stand_in(floats_as: torch.dtype | None, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return hint_of(value)
    shape, strides, dtype, device, requires_grad = _describe(value)
    if floats_as and dtype.is_floating_point:
        dtype = floats_as
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    # `requires_grad` is the flag at the end of the graph. Starting from its opposite makes a call
    # that sets it show as a change.
    return tensor.requires_grad_(dtype.is_floating_point and not requires_grad)


def _repeat(node: Node, floats_as: torch.dtype | None) -> _Effect:
    """Makes the node's call on new tensors. It raises if the call does."""
    stand_in, log = partial(_stand_in, floats_as), _WriteLog()
    inputs = {arg: tree_map(stand_in, value_of(arg)) for arg in node.all_input_nodes}

    def flags() -> list[list[bool]]:
        return [[t.requires_grad for t in _tensors(value)] for value in inputs.values()]

    storages, before = list(map(_storages, inputs.values())), flags()
    with log:
        invoke(node.target, *map_arg((node.args, node.kwargs), inputs.__getitem__))
    changed = {i for i, after in enumerate(flags()) if after != before[i]}
    return _Effect(
        written={i for i, own in enumerate(storages) if own & log.written} | changed,
        reshaped={i for i, own in enumerate(storages) if own & log.reshaped} | changed,
    )


@contextmanager
def _without_fake_tensor_log() -> Iterator[None]:
    """torch logs a traceback for each call that fails on fake tensors, even if it is caught."""
    logger = logging.getLogger(FakeTensor.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _observe(node: Node, fake_mode: FakeTensorMode) -> _Effect:
    with fake_mode, enable_python_dispatcher(), torch.no_grad(), _without_fake_tensor_log():
        # A call that was made under autocast may refuse its own dtypes here.
        for floats_as in (None, torch.float32):
            with suppress(Exception):
                return _repeat(node, floats_as)
    # Such as a call before a `resize_`, since a node's value has the tensor's last shape.
    return _Effect(written=range(len(node.all_input_nodes)))


class Effects:
    """Answers questions about the writes in one graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # A mode of its own, so that nothing here adds a guard or a symbol to the traced graph.
        self._fake_mode = FakeTensorMode(shape_env=ShapeEnv())
        self._observed: dict[tuple[Any, str], _Effect] = {}

    def _of(self, node: Node) -> _Effect:
        if node.op in ("placeholder", "get_attr", "output"):
            return _Effect()
        if node.target is torch._C._log_api_usage_once:  # From a module built inside the function.
            return _Effect()
        inputs = node.all_input_nodes
        values = [value_of(arg) for arg in inputs]
        if not _tensors(values):
            # It makes a tensor, computes a size, or else is there for its effect, as `no_grad` is.
            is_value = isinstance(value_of(node), (torch.Tensor, torch.SymBool, *SYMBOLIC))
            return _Effect(may_switch_mode=not is_value)
        if (
            node.op == "call_module"
            or isinstance(node.target, torch._ops.HigherOrderOperator)
            or not all(map(is_plain, tree_leaves(values)))
        ):
            return _Effect(written=range(len(inputs)))
        # A model's layers repeat their calls, and each is observed once.
        call = map_arg((node.args, node.kwargs), lambda arg: f"input {inputs.index(arg)}")
        key = node.target, repr((call, tree_map(_describe, values)))
        if key not in self._observed:
            self._observed[key] = _observe(node, self._fake_mode)
        return self._observed[key]

    def _written_by(self, node: Node) -> set[StorageWeakRef]:
        return _storages([value_of(node.all_input_nodes[i]) for i in self._of(node).written])

    @cached_property
    def _writes(self) -> list[tuple[Node, set[StorageWeakRef]]]:
        return [
            (node, written) for node in self._graph.nodes if (written := self._written_by(node))
        ]

    @cached_property
    def _reshaped(self) -> set[int]:
        return {
            id(value_of(node.all_input_nodes[i]))
            for node in self._graph.nodes
            for i in self._of(node).reshaped
        }

    def is_reshaped(self, node: Node) -> bool:
        """Whether the node's fake tensor may show a later shape than it had at the node."""
        return id(value_of(node)) in self._reshaped

    def is_written_after(self, operand: Node, position: Node) -> bool:
        storages = _storages(value_of(operand))
        return any(writer > position and storages & written for writer, written in self._writes)

    def interrupt(self, steps: frozenset[Node]) -> bool:
        """Whether one call at the last step would read or write other values than the steps do.

        That is so if a node between them writes or switches a mode, or if what a step wrote is
        read other than by a later step through its result.
        """
        node, last = min(steps), max(steps)
        written: set[StorageWeakRef] = set()
        while node <= last:
            is_step = node in steps
            if written & _read_by(node, apart_from=steps if is_step else ()):
                return True
            if is_step:
                written |= self._written_by(node)
            elif (effect := self._of(node)).written or effect.may_switch_mode:
                return True
            node = node.next
        return False
