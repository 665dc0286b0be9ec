"""No kernel gets slower on PyPTO's cost model unnoticed."""

import pytest

from benchmarks.modelled.harness import records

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


def test_table_shows_the_recorded_counts():
    current = records.PAGE.read_text(encoding="utf-8") == records.page()
    assert current, "run python -m benchmarks.modelled --table"
