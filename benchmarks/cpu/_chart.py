"""Draws the headlines as docs/speed.svg."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks.cpu._headlines import Headline
from benchmarks.cpu.records import Record
from benchmarks.pages import DOCS

PATH = DOCS / "speed.svg"


def labels(headline: Headline, record: Record) -> tuple[str, str]:
    """What stands before a bar, and after it."""
    after = f"{headline.ratio(record)}× {headline.against(record)}"
    return headline.label.replace("`", ""), after.replace("`", "")


def draw(bars: list[tuple[Headline, Record]]) -> Figure:
    figure = Figure(figsize=(9.5, 0.9 + 0.34 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for place, (headline, record) in enumerate(bars):
        peer = headline.strongest(record)
        ratio = record.ratio(peer)
        axes.barh(place, ratio, height=0.7, color="#4f9a6b" if record.memory else "#5b93cc")
        end = ratio
        if spread := record.spread(peer):
            axes.plot(spread, [place, place], color="black", linewidth=1, marker="|", markersize=5)
            end = spread[1]
        text = labels(headline, record)[1]
        axes.annotate(text, (max(end, 1), place), (5, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(bars)), [labels(*bar)[0] for bar in bars])
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set(xlabel="the strongest peer's time or memory ÷ ours (CPU, 2 threads)", xmargin=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    return figure


def save(figure: Figure) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(PATH, metadata={"Date": None, "Creator": None})
