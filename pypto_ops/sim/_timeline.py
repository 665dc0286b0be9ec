"""A picture of when each modelled core was busy."""

from pathlib import Path
from typing import NamedTuple

from pypto_ops._extras import require

_COLOURS = {"cube": "tab:orange", "vector": "tab:blue"}


class Core(NamedTuple):
    kind: str
    tasks: list[tuple[int, int]]  # The first and last cycle of each.


def draw(name: str, cycles: int, cores: list[Core], path: Path) -> None:
    require("matplotlib")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 7), layout="constrained")
    axes = figure.subplots()
    for row, core in enumerate(cores):
        spans = [(start, end - start) for start, end in core.tasks]
        colour = _COLOURS[core.kind]
        axes.broken_barh(spans, (row, 0.8), facecolor=colour, edgecolor="white", linewidth=0.3)
    kinds = [core.kind for core in cores]
    axes.set_yticks(
        [kinds.index(kind) + kinds.count(kind) / 2 for kind in _COLOURS],
        [f"{kinds.count(kind)} {kind} cores" for kind in _COLOURS],
    )
    axes.set(xlim=(0, cycles), ylim=(len(cores), 0), xlabel="modelled cycles")
    axes.set_title(f"{name}: {cycles:,} cycles on PyPTO's cost model")
    figure.savefig(path)
