"""Stops Inductor from fusing a write with a loop that reads other elements of the same tensor.

Before torch 2.15, Inductor checks for this by the tensor's name. But it renames the tensor at each
write, so the check misses every write after the first. `axpy_(y, x); y.copy_(y.t() * 2)` would then
overwrite elements of `y` before reading them. A graph in which one of our ops writes gets a
stricter scheduler, and other graphs keep Inductor's.
"""

from typing import TYPE_CHECKING

import torch
from torch._inductor import config
from torch._inductor.dependencies import MemoryDep, WeakDep
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler

if TYPE_CHECKING:  # This file is imported while that module is importing the lowerings.
    from torch._inductor.graph import GraphLowering


class _StrictScheduler(Scheduler):
    def fusable_weak_dep(
        self, weak_dep: WeakDep, node1: BaseSchedulerNode, node2: BaseSchedulerNode
    ) -> bool:
        """Whether node1 reads the tensor only at the element that node2 then writes."""
        if not super().fusable_weak_dep(weak_dep, node1, node2):
            return False
        written, original_name = weak_dep.mutating_buf, self.mutation_real_name
        (write,) = (dep for dep in node2.read_writes.writes if dep.name == written)
        return isinstance(write, MemoryDep) and all(
            isinstance(read, MemoryDep) and (read.index, read.size) == (write.index, write.size)
            for node in node1.get_nodes()
            for read in node.read_writes.reads
            if original_name.get(read.name) == original_name[written]
        )


def order_writes_strictly(graph: "GraphLowering") -> None:
    """Gives the strict scheduler to the one graph that is being lowered."""

    def update_scheduler() -> None:
        with config.patch("triton.store_cubin", False):
            graph.scheduler = _StrictScheduler(graph.operations)

    if torch.__version__ < "2.15":
        vars(graph)["_update_scheduler"] = update_scheduler  # Overrides the method, for this graph.
