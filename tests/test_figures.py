"""The manual's CPU figures are the recorded ones, and the harness measures what it says."""

import html
import subprocess
import sys

import pytest
import torch

from benchmarks import pages
from benchmarks.cpu import _chart, _headlines, report
from benchmarks.cpu.harness import OURS, peak_bytes
from benchmarks.cpu.records import Record

FIX = "run python -m benchmarks.cpu --pages"


def test_pages_show_the_records():
    assert not pages.stale(report.texts()), FIX


def test_chart_shows_ten_headlines():
    chart, shown = html.unescape(_chart.PATH.read_text(encoding="utf-8")), _headlines.shown()
    assert len(shown) == 10
    assert all(f">{text}<" in chart for bar in shown for text in _chart.labels(*bar)), FIX


def test_a_row_pairs_the_rounds_and_leads_with_the_strongest_peer():
    rounds = {OURS: [1.0, 2.0, 4.0], "slow": [9.0, 18.0, 36.0], "quick": [2.0, 8.0, 4.0]}
    record = Record("case", {"slow|quick": 4, "slow": 8}, False, "", rounds)
    assert report.row(record) == (
        "| case | 2 s | 2× quick (1.5 to 3), 9× slow | 4× quick: **missed by 50%**; 8× slow: met |"
    )


@pytest.mark.slow
def test_kept_memory_needs_no_fresh_pages():
    program = """
import resource
from benchmarks.cpu.harness import keep_freed_memory
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * 100_000_000
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
faults()
by_default = faults()
keep_freed_memory()
faults()
assert faults() < by_default / 10
"""
    subprocess.run([sys.executable, "-c", program], cwd=pages.ROOT, check=True)


def temporaries():
    x = torch.ones(10_000_000)
    return {OURS: lambda: x.add_(1), "one": lambda: x + 1, "two": lambda: (x + 1) * 2}


@pytest.mark.slow
def test_peak_memory_counts_temporaries_and_not_inputs():
    assert peak_bytes(temporaries) == pytest.approx({OURS: 0, "one": 40e6, "two": 80e6}, abs=2e6)
