"""What the nodes of a Dynamo graph do besides returning a value."""

import inspect
import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from pypto_ops.compile.nodes import value_of

_PLAIN_MODULES = {
    "_operator",
    "math",
    "torch",
    "torch._C._fft",
    "torch._C._linalg",
    "torch._C._nn",
    "torch._C._special",
    "torch.functional",
    "torch.nn.functional",
}

# `setitem`, and `iadd`, `iand` and the other augmented assignments.
_WRITING_OPERATORS = {"setitem"} | {f"i{name.strip('_')}" for name in operator.__all__}

# Functions that can write to an argument although their names do not say so.
_HIDDEN_WRITERS = ("batch_norm", "instance_norm", "embedding", "rrelu", "fused_moving_avg")


def _asks_for_inplace(node: Node) -> bool:
    arguments: dict[str, Any] = dict(node.kwargs)
    if inspect.isfunction(node.target):
        arguments |= zip(inspect.signature(node.target).parameters, node.args, strict=False)
    return bool(arguments.get("inplace")) or arguments.get("out") is not None


def has_effect(node: Node) -> bool:
    """Whether the node may write to a tensor or switch a mode. An unknown function may."""
    if node.op in ("placeholder", "get_attr", "output"):
        return False
    target = node.target
    if isinstance(target, torch._ops.OpOverload):
        return bool(target._schema.is_mutable)
    if isinstance(target, torch._ops.OpOverloadPacket):
        return any(schema.is_mutable for schema in target._schemas.values())
    if node.op != "call_method" and getattr(target, "__module__", None) not in _PLAIN_MODULES:
        return True
    name = target if isinstance(target, str) else target.__name__
    return (
        value_of(node) is None
        or name.endswith("_")
        or name in _WRITING_OPERATORS
        or any(writer in name for writer in _HIDDEN_WRITERS)
        or _asks_for_inplace(node)
    )


def _changes_metadata(node: Node) -> bool:
    """`t_()`, `resize_()`, `set_()` and the like."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    name = name.partition(".")[0]
    if not name.endswith("_") or name.startswith("__") or not hasattr(torch.ops.aten, name):
        return False
    packet = getattr(torch.ops.aten, name)
    return name == "requires_grad_" or any(
        torch.Tag.inplace_view in getattr(packet, overload).tags for overload in packet.overloads()
    )


def _storages(node: Node) -> set[StorageWeakRef]:
    return {
        StorageWeakRef(leaf.untyped_storage())
        for leaf in tree_leaves(value_of(node))
        if isinstance(leaf, torch._subclasses.FakeTensor) and leaf.layout == torch.strided
    }


class Effects:
    """Answers questions about the writes in one graph."""

    def __init__(self, graph: Graph) -> None:
        writers = [node for node in graph.nodes if has_effect(node)]
        self._writes = [
            (node, set().union(*map(_storages, self._destinations(node)))) for node in writers
        ]
        self._reshaped = {
            id(value_of(arg))
            for node in writers
            if _changes_metadata(node) or node.kwargs.get("out") is not None
            for arg in node.all_input_nodes
        }

    @staticmethod
    def _destinations(node: Node) -> list[Node]:
        writes_to_first = node.op == "call_method" or (
            getattr(node.target, "__module__", None) == "_operator"
        )
        return node.all_input_nodes[:1] if writes_to_first else node.all_input_nodes

    def is_reshaped(self, node: Node) -> bool:
        """Whether the node's fake tensor shows a later shape than the one it had at the node."""
        return id(value_of(node)) in self._reshaped

    def is_written_after(self, operand: Node, position: Node) -> bool:
        storages = _storages(operand)
        return any(writer > position and storages & written for writer, written in self._writes)


def interrupted(nodes: frozenset[Node]) -> bool:
    """Whether another node with an effect runs between the first and the last of `nodes`."""
    node, last = min(nodes), max(nodes)
    while node is not last:
        if node not in nodes and has_effect(node):
            return True
        node = node.next
    return False
