"""No kernel gets slower on PyPTO's cost model unnoticed."""

import pytest

from benchmarks import pages
from benchmarks.modelled.harness import Copy, OpByOp, records, report

CASES = [(topic, case) for topic in records.topics() for case in records.case_file(topic).CASES]


@pytest.mark.parametrize(
    ("topic", "case"),
    [pytest.param(topic, case, id=case.name) for topic, case in CASES if case.tested],
)
def test_cycles_have_not_grown(topic, case, npu):
    assert case.cycles() < 1.05 * records.load(topic)[case.name]["cycles"]


@pytest.mark.parametrize("topic", records.topics())
def test_every_case_is_recorded_and_one_is_tested(topic):
    cases = records.case_file(topic).CASES
    assert [case.name for case in cases] == list(records.load(topic))
    assert any(case.tested for case in cases)


def test_pages_show_the_recorded_counts():
    assert not pages.stale(report.pages()), "run python -m benchmarks.modelled --table"


def test_no_kernel_is_credited_with_beating_a_copy():
    record = {"cycles": 50, "against": {"copy": 100, "op by op": 400}}
    assert report.ratio(record, Copy()) == 1
    assert report.ratio(record, OpByOp(abs)) == 0.25
    assert report.ratio(record | {"cycles": 200}, Copy()) == 2
