"""Turns timings into the tables of docs/performance.md and the README's chart."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cpu.harness import OURS, Case

DOCS = Path(__file__).resolve().parents[2] / "docs"
PAGE = DOCS / "performance.md"
HEADER = ["| Case | Ours | Peer's time ÷ ours | Target |", "|---|---|---|---|"]


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


@dataclass(frozen=True)
class Row:
    name: str
    ours: str
    ratios: str
    targets: str

    @staticmethod
    def of(case: Case, seconds: dict[str, float]) -> Row:
        ratio = {peer: time / seconds[OURS] for peer, time in seconds.items() if peer != OURS}
        first, targets = [], []
        for peers, target in case.targets.items():
            fastest = min(peers.split("|"), key=ratio.__getitem__)
            first.append(fastest)
            if target is not None:
                missed = f"**missed by {1 - ratio[fastest] / target:.0%}**"
                verdict = "met" if ratio[fastest] >= target else missed
                targets.append(f"{target:.3g}× {fastest}: {verdict}")
        ratios = [f"{ratio[peer]:.3g}× {peer}" for peer in dict.fromkeys([*first, *ratio])]
        if case.headline:
            ratios[0] = f"**{ratios[0]}**"
        return Row(case.name, duration(seconds[OURS]), ", ".join(ratios), "; ".join(targets))

    def __str__(self) -> str:
        return f"| {self.name} | {self.ours} | {self.ratios} | {self.targets} |"


def publish(topic: str, rows: list[Row], whole: bool) -> None:
    """Rewrites the topic's table, or with `whole` false only these rows of it, and the chart."""
    opening, closing = f"<!-- {topic} -->\n", f"<!-- /{topic} -->\n"
    page = PAGE.read_text()
    if opening not in page:
        page += f"\n## {topic}\n\n{opening}{closing}"
    before, _, rest = page.partition(opening)
    table, _, after = rest.partition(closing)
    old = [] if whole else table.splitlines()[len(HEADER) :]
    lines = {line.split(" | ")[0]: line for line in [*old, *map(str, rows)]}
    page = before + opening + "\n".join([*HEADER, *lines.values(), closing]) + after
    PAGE.write_text(page)
    draw(re.findall(r"^\| (.+?) \| .+? \| \*\*([\d.]+)× (.+?)\*\*", page, re.MULTILINE))


def draw(bars: list[tuple[str, str, str]]) -> None:
    """A bar for each (case, ratio, peer)."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.9 + 0.34 * len(bars)), layout="constrained")
    axes = figure.subplots()
    names = [name.replace("`", "") for name, _, _ in bars]
    drawn = axes.barh(names, [float(ratio) for _, ratio, _ in bars], color="#2a6fb0")
    axes.bar_label(drawn, [f"{ratio}× {peer}" for _, ratio, peer in bars], padding=3, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="times faster than the peer (CPU, 2 threads)", xmargin=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
