"""No kernel gets slower on PyPTO's cost model unnoticed."""

from collections import Counter

import pytest

from benchmarks import pages
from benchmarks.modelled.harness import Copy, OpByOp, records, report
from pypto_ops.charges import AtenOp, Bill

CASES = [(topic, case) for topic in records.topics() for case in records.case_file(topic).CASES]
# No other quick test compiles the backward kernels of "rows" at a model's width.
QUICK_TOPICS = ["axpy", "linear", "rows"]


@pytest.mark.slow_unless(topic=QUICK_TOPICS)
@pytest.mark.parametrize(
    ("topic", "case"),
    [pytest.param(topic, case, id=case.name) for topic, case in CASES if case.tested],
)
def test_costs_have_not_grown(topic, case, npu):
    now, recorded = case.bill(), records.bill_in(records.load(topic)[case.name])
    assert now.cycles < 1.05 * recorded.cycles
    assert now.microseconds < 1.05 * recorded.microseconds


@pytest.mark.parametrize("topic", records.topics())
def test_every_case_is_recorded_and_one_is_tested(topic):
    cases = records.case_file(topic).CASES
    assert [case.name for case in cases] == list(records.load(topic))
    assert any(case.tested for case in cases)


def test_pages_show_the_recorded_counts():
    assert not pages.stale(report.pages()), "run python -m benchmarks.modelled --table"


def test_no_kernel_is_credited_with_beating_a_copy():
    record = {"cycles": 50, "against": {"copy": 100}}
    assert report.ratio(record, Copy()) == 1
    assert report.ratio(record | {"cycles": 200}, Copy()) == 2


def test_other_launches_are_compared_after_the_charges():
    ours, theirs = Bill(1, 1000, 20), Bill(aten=Counter([AtenOp(8)] * 2))
    record = records.stored(ours) | {"bills": {"op by op": records.stored(theirs)}}
    assert report.ratio(record, OpByOp(abs)) == ours.microseconds / theirs.microseconds
