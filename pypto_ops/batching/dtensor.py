"""Sharding rules: each rank runs the kernel on its own part.

They are not written with `register_sharding`. That may redistribute the tensor that one of our ops
writes to, and so lose the write; and it cannot require heads to split into whole groups.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from pypto_ops.core.axes import WHOLE, Axes, Label, Signature
from pypto_ops.core.backends import as_meta, run_fake
from pypto_ops.core.define import library_for
from pypto_ops.core.op import Args, Op, tensors_in, with_tensors


def register(op: Op, signature: Signature) -> None:
    rule, library = partial(_dispatch, op, signature), library_for(op.overload.namespace)
    for overload in {op.overload, op.inner}:
        torch.library.register_torch_dispatch(overload, DTensor, rule, lib=library)


@dataclass(frozen=True)
class _Operand:
    name: str
    tensor: DTensor
    axes: Axes
    mutated: bool
    read_on_host: bool

    def axis_of(self, label: Label | None) -> int | None:
        """Where this operand is split when the work is; None if every rank needs all of it."""
        labels = self.axes.labels(self.tensor.dim())
        if label is None or label not in labels:
            return None
        axis = labels.index(label)
        return None if self.axes.broadcasts and self.tensor.shape[axis] == 1 else axis

    def placement(self, label: Label | None) -> Placement:
        axis = self.axis_of(label)
        return Replicate() if axis is None else Shard(axis)

    def sharded_label(self, mesh_dim: int) -> Label | None:
        placement = self.tensor.placements[mesh_dim]
        if type(placement) is not Shard:
            return None
        label = self.axes.labels(self.tensor.dim())[placement.dim]
        return None if label == WHOLE or self.axis_of(label) is None else label


def _dispatch(
    op: Op, signature: Signature, cls: type, overload: Any, types: Any, args: Args, kwargs: Any
) -> Any:
    args = op.with_defaults(args)
    expected = tensors_in(run_fake(op, *as_meta(args)))
    mesh = next(arg.device_mesh for arg in tensors_in(args) if isinstance(arg, DTensor))
    with torch.no_grad():
        operands = [
            _Operand(
                name,
                _on_mesh(op, i, name, t, mesh),
                signature.arguments[i],
                mutated=i in op.mutated,
                read_on_host=i in op.read_on_host,
            )
            for i, name, t in op.named_tensors(args)
        ]
        splits: list[Label | None] = []
        for _ in range(mesh.ndim):
            splits.append(_choose_split(operands, mesh, splits))
        local = [_local_part(operand, splits) for operand in operands]
        parts = tensors_in(op.inner(*with_tensors(args, local)))
        results = tuple(
            _from_parts(*result, mesh, splits)
            for result in zip(parts, expected, signature.results, strict=True)
        )
    if op.in_place:
        return None if overload is op.inner else args[0]
    return results[0] if len(results) == 1 else results or None


def _on_mesh(op: Op, position: int, name: str, tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    if isinstance(tensor, DTensor):
        if tensor.device_mesh != mesh:
            raise RuntimeError(f"{op.name}: {name} is on {tensor.device_mesh}, not on {mesh}")
        return tensor
    # Autograd hands a backward op plain zeros for a result that nothing used.
    in_backward = torch._C._current_graph_task_id() != -1
    implicit = DTensor._op_dispatcher._allow_implicit_replication or position in op.read_on_host
    if position in op.mutated or not (tensor.dim() == 0 or in_backward or implicit):
        raise RuntimeError(f"{op.name}: {name} must be a DTensor, because another argument is one")
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)


def _choose_split(
    operands: list[_Operand], mesh: DeviceMesh, earlier: list[Label | None]
) -> Label | None:
    """The axis to split over the next mesh dimension: the one that leaves most data where it is."""
    mesh_dim = len(earlier)
    mutated = [operand for operand in operands if operand.mutated]
    for leader in mutated or sorted(operands, key=lambda operand: -operand.tensor.numel()):
        label = leader.sharded_label(mesh_dim)
        if label is None:
            continue
        ways = mesh.size(mesh_dim)
        for dim, other in enumerate(earlier):
            ways *= mesh.size(dim) if other == label else 1
        # A table that the host reads may give each row of the batch several rows of a state, as
        # the offsets of packed documents do. Only an even split keeps those with their row.
        even = label == "h" or (label == "b" and any(each.read_on_host for each in operands))
        if all(_can_split(operand, label, ways if even else 1) for operand in operands):
            return label
    return None


def _can_split(operand: _Operand, label: Label, ways: int) -> bool:
    axis = operand.axis_of(label)
    if axis is None:
        return operand.axes.broadcasts or not (operand.axes.leading and isinstance(label, int))
    return operand.tensor.shape[axis] % ways == 0


def _local_part(operand: _Operand, splits: list[Label | None]) -> Tensor:
    tensor, mesh = operand.tensor, operand.tensor.device_mesh
    placements = tuple(operand.placement(label) for label in splits)
    if placements != tuple(tensor.placements):
        if operand.mutated:
            raise RuntimeError(
                f"{operand.name} cannot be written in place while it is {tensor.placements}; "
                f"redistribute it to {placements} first"
            )
        # torch 2.10 fails here on a tensor that requires grad.
        tensor = cast(DTensor, tensor.detach()).redistribute(mesh, placements)
    part = tensor.to_local()
    if operand.axes.added_once:
        summed = [d for d, label in enumerate(splits) if _is_summed(label, operand.axes)]
        if any(mesh.get_local_rank(mesh_dim) for mesh_dim in summed):
            return torch.zeros_like(part)
    return part


def _is_summed(label: Label | None, axes: Axes) -> bool:
    return isinstance(label, str) and label not in axes.named


def _from_parts(
    part: Tensor, whole: Tensor, axes: Axes, mesh: DeviceMesh, splits: list[Label | None]
) -> DTensor:
    labels = axes.labels(whole.dim())
    placements = [
        Replicate()
        if label is None
        else Shard(labels.index(label))
        if label in labels
        else Partial()
        for label in splits
    ]
    return DTensor.from_local(
        part, mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride()
    )
