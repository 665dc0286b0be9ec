"""Derives from the records the sizes at which each op is a default on an NPU."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.modelled.harness.choice import Choice, LayerChoice
from pypto_ops import npu_wins
from pypto_ops.policy import LayerSize, Work

MODULE = Path(npu_wins.__file__)
# A win must be this clear, since it also stands for the sizes between the recorded ones.
AT_MOST = 0.95

# A case, and our time over stock's.
Results = Iterable[tuple[Any, float]]
# Both ends are inclusive, and None is unbounded.
Range = tuple[int | None, int | None]
# By whether an op's only range is open below and above. None stands for any other ranges.
_SIZES = {
    (True, True): "Every size",
    (True, False): "Small sizes",
    (False, True): "Large sizes",
    None: "Some ranges",
}


def _worst(results: Results, cls: type) -> dict[Any, dict[Any, float]]:
    """The highest ratio at each size of each kind of work."""
    found: dict[Any, dict[Any, float]] = defaultdict(dict)
    for case, ratio in results:
        if isinstance(case, cls):
            sizes = found[case.work]  # type: ignore[attr-defined]
            sizes[case.size] = max(ratio, sizes.get(case.size, 0))  # type: ignore[attr-defined]
    return found


def ranges(ratios: dict[int, float]) -> list[Range]:
    """Each run of two or more winning sizes, left open where it reaches the first or last size."""
    sizes = sorted(ratios)
    runs = itertools.groupby(sizes, lambda size: ratios[size] <= AT_MOST)
    return [
        (None if run[0] == sizes[0] else run[0], None if run[-1] == sizes[-1] else run[-1])
        for run in ([*run] for wins, run in runs if wins)
        if len(run) > 1
    ]


def corners(ratios: dict[LayerSize, float]) -> list[LayerSize]:
    """The largest winning sizes that have no losing size below them."""
    safe = [
        size
        for size in sorted(ratios)
        if all(ratios[other] <= AT_MOST for other in ratios if other.is_within(size))
    ]
    return [size for size in safe if sum(map(size.is_within, safe)) == 1]


def _ops(results: Results) -> dict[Work, list[Range]]:
    return {work: ranges(ratios) for work, ratios in _worst(results, Choice).items()}


def _layers(results: Results) -> dict[tuple[str, bool], list[LayerSize]]:
    return {kind: corners(ratios) for kind, ratios in _worst(results, LayerChoice).items()}


def _entries(table: dict[Any, list[Any]]) -> Iterator[str]:
    for key, values in table.items():
        start = f"    {tuple(key)!r}: [".replace("'", '"')
        parts = [repr(tuple(each)) for each in values]
        if len(line := f"{start}{', '.join(parts)}],") <= 100:
            yield line
        else:
            yield from (start, *(f"        {part}," for part in parts), "    ],")


def module(results: Results) -> str:
    lines = [
        '"""Where each op beats stock on an NPU. `python -m benchmarks.modelled` writes this."""',
        "",
        "# By `policy.Work`: the least and the greatest size of each range, or None for no limit.",
        "OPS: dict[tuple[str, bool, bool], list[tuple[int | None, int | None]]] = {",
        *_entries(_ops(results)),
        "}",
        "# By `policy.kind_of`: each `policy.LayerSize` within which `decoder_layers` wins.",
        "LAYERS: dict[tuple[str, bool], list[tuple[int, int, int]]] = {",
        *_entries(_layers(results)),
        "}",
    ]
    return "".join(f"{line}\n" for line in lines)


def _range_text(least: int | None, most: int | None) -> str:
    if least is None:
        return "every size" if most is None else f"up to {most:,}"
    if most is None:
        return f"from {least:,}"
    return f"{least:,} to {most:,}"


def _label(op: str) -> str:
    name, _, form = op.partition(" ")
    return f"`{name}` {form}".strip()


def summary(results: Results) -> Iterator[str]:
    """The ops that are on in bf16, grouped by whether their smallest and largest sizes are."""
    ops, groups = _ops(results), defaultdict(list)
    for work, found in ops.items():
        if found and not (work.is_fp32 and work._replace(is_fp32=False) in ops):
            ends = found[0][0] is None, found[-1][1] is None
            is_plain = len(found) == 1 and any(ends)
            groups[ends if is_plain else None, work.trains].append(_label(work.op))
    yield "| On at | Without gradients | With gradients |"
    yield "|---|---|---|"
    for kind, sizes in _SIZES.items():
        cells = ("; ".join(groups[kind, trains]) for trains in (False, True))
        yield f"| {sizes} | {' | '.join(cells)} |"


def ops_table(results: Results) -> Iterator[str]:
    yield "| Op | Modelled in | Without gradients | Ratios | With gradients | Ratios |"
    yield "|---|---|---|--:|---|--:|"
    worst = _worst(results, Choice)
    for op, is_fp32 in dict.fromkeys((work.op, work.is_fp32) for work in worst):
        cells = [_label(op), "fp32" if is_fp32 else "bf16"]
        for trains in (False, True):
            ratios = worst.get(Work(op, trains, is_fp32), {})
            cells.append(", ".join(_range_text(*each) for each in ranges(ratios)) or "off")
            ends = [f"{end(ratios.values()):.2g}" for end in (min, max) if ratios]
            cells.append(" to ".join(dict.fromkeys(ends)))
        yield f"| {' | '.join(cells)} |"


def layers_table(results: Results) -> Iterator[str]:
    yield "| Layer | Rows | Weights, MiB | Keys | Ratio there |"
    yield "|---|--:|--:|--:|--:|"
    for (parts, is_quantised), ratios in _worst(results, LayerChoice).items():
        name = parts + ", quantised" * is_quantised
        for size in corners(ratios):
            cells = " | ".join(f"{each:,}" if each else "" for each in size)
            yield f"| {name} | {cells} | {ratios[size]:.2g} |"
        if not corners(ratios):
            yield f"| {name} | off | | | {min(ratios.values()):.2g} at best |"
