"""The side effects of the nodes in a Dynamo graph.

A function's name does not show whether it mutates: `F.relu(x, True)` and `F.batch_norm` both do. So
each call is replayed on fake tensors, and the schemas of the ATen ops that it reaches say what it
writes. A call that cannot be replayed is assumed to write to all its inputs.
"""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import Target, map_arg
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


def _storages(value: object) -> set[StorageWeakRef]:
    return {
        StorageWeakRef(leaf.untyped_storage())
        for leaf in tree_leaves(value)
        if isinstance(leaf, FakeTensor) and leaf.layout == torch.strided
    }


def _read_by(node: Node, apart_from: Collection[Node]) -> set[StorageWeakRef]:
    return _storages([value_of(arg) for arg in node.all_input_nodes if arg not in apart_from])


def _tensors(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class _WriteLog(TorchDispatchMode):
    """Collects the storages that ops write to, and those of the tensors that they may resize."""

    def __init__(self) -> None:
        super().__init__()
        self.written: set[StorageWeakRef] = set()
        self.reshaped: set[StorageWeakRef] = set()

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        formals = {formal.name: formal for formal in func._schema.arguments}
        given = dict(zip(formals, args, strict=False)) | (kwargs or {})
        # Unlike the schema itself, this knows that batch norm writes its running statistics.
        info = torch._C._SchemaInfo(func._schema)
        for name, arg in given.items():
            if info.is_mutable(name):
                self.written |= _storages(arg)
                if formals[name].is_out or torch.Tag.inplace_view in func.tags:
                    self.reshaped |= _storages(arg)
        return func(*args, **(kwargs or {}))


def _layout(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    return [hint_of(size) for size in tensor.shape], [hint_of(step) for step in tensor.stride()]


def _describe(value: object) -> object:
    """The properties of an argument that can affect what a call writes."""
    if not isinstance(value, torch.Tensor):
        return hint_of(value)
    return _layout(value), value.dtype, value.device, value.requires_grad


def _stand_in(floats_as: torch.dtype | None, value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return hint_of(value)
    dtype = floats_as if floats_as and value.is_floating_point() else value.dtype
    tensor = torch.empty_strided(*_layout(value), dtype=dtype, device=value.device)
    # The fake tensor has the flag's value at the end of the graph. Start from the opposite, so that
    # a call that sets the flag shows up as a change.
    return tensor.requires_grad_(dtype.is_floating_point and not value.requires_grad)


def _repeat(node: Node, floats_as: torch.dtype | None) -> _Effect:
    """Replays the node's call on new tensors. Raises if the call does."""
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
        # A call that was traced under autocast may reject its mixed dtypes here, so also try fp32.
        for floats_as in (None, torch.float32):
            with suppress(Exception):
                return _repeat(node, floats_as)
    # The replay can fail before a `resize_`, since a fake tensor has only its final shape.
    return _Effect(written=range(len(node.all_input_nodes)))


class Effects:
    """Answers questions about the writes in one graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # A separate mode, so that nothing here adds a guard or a symbol to the traced graph.
        self._fake_mode = FakeTensorMode(shape_env=ShapeEnv())
        self._observed: dict[tuple[Target, str], _Effect] = {}

    def _of(self, node: Node) -> _Effect:
        if node.op in ("placeholder", "get_attr", "output"):
            return _Effect()
        if node.target is torch._C._log_api_usage_once:  # From a module built inside the function.
            return _Effect()
        inputs = node.all_input_nodes
        values = [value_of(arg) for arg in inputs]
        if not _tensors(values):
            # It creates a tensor or computes a size. Otherwise it is a mode switch, like `no_grad`.
            is_value = isinstance(value_of(node), (torch.Tensor, torch.SymBool, *SYMBOLIC))
            return _Effect(may_switch_mode=not is_value)
        if (
            node.op == "call_module"
            or isinstance(node.target, torch._ops.HigherOrderOperator)
            or not all(map(is_plain, tree_leaves(values)))
        ):
            return _Effect(written=range(len(inputs)))
        # A model's layers repeat the same calls, so replay each only once.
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
        """Whether the tensor is reshaped in place, so that its fake may show a later shape."""
        return id(value_of(node)) in self._reshaped

    def is_written_after(self, operand: Node, position: Node) -> bool:
        storages = _storages(value_of(operand))
        return any(writer > position and storages & written for writer, written in self._writes)

    def interrupt(self, steps: frozenset[Node]) -> bool:
        """Whether replacing the steps by one call at the last step could change any value.

        It could if a node between the steps writes a tensor or switches a mode. It also could if
        memory that a step wrote is read, except by a later step through that step's result.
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
