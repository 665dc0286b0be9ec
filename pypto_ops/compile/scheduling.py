"""Keeps Inductor from fusing a write with a loop that reads other elements of the same tensor.

Inductor checks for that by the tensor's name, but renames the tensor at each write, so its check
sees nothing from the second write on. `axpy_(y, x); y.copy_(y.t() * 2)` would then overwrite
elements of `y` before it read them. Graphs without our in-place ops are scheduled as before.
"""

from typing import Any

from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V

from pypto_ops.core.op import OPS


def _graph_has_our_writes() -> bool:
    writers = {op.inner for op in OPS.values() if op.mutated}
    return any(node.target in writers for node in V.graph.graph.nodes)


def _reads_only_what_is_written(scheduler: Any, written: str, reader: Any, writer: Any) -> bool:
    original_name = scheduler.mutation_real_name
    (write,) = (dep for dep in writer.read_writes.writes if dep.name == written)
    return all(
        isinstance(read, MemoryDep) and (read.index, read.size) == (write.index, write.size)
        for node in reader.get_nodes()
        for read in node.read_writes.reads
        if original_name.get(read.name) == original_name[written]
    )


def register() -> None:
    inductor_allows = Scheduler.fusable_weak_dep

    def fusable_weak_dep(self: Any, weak_dep: Any, node1: Any, node2: Any) -> bool:
        return inductor_allows(self, weak_dep, node1, node2) and (
            _reads_only_what_is_written(self, weak_dep.mutating_buf, node1, node2)
            or not _graph_has_our_writes()
        )

    Scheduler.fusable_weak_dep = fusable_weak_dep  # type: ignore[method-assign]
