"""docs/custom-op.md, followed step by step."""

import re
from pathlib import Path

import pytest

from pypto_ops.cli import main

PAGE = (Path(__file__).parents[1] / "docs" / "custom-op.md").read_text()
MODULE, *STEPS = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "softsign.py").write_text(MODULE)
    return tmp_path / "softsign.py"


def test_the_op_is_short():
    assert len(MODULE.splitlines()) < 50


def test_the_checker_says_what_the_page_says(module, capsys):
    assert main(["check", module.name]) == 0
    assert f"check {module.name}\n{capsys.readouterr().out}```" in PAGE
    module.write_text(re.sub(r"pypto\.assemble.*", "out = tile", MODULE))
    assert main(["check", module.name]) == 1


def test_the_steps_run(module, npu, capsys):
    # The fixture has chosen between the real NPU and the simulated one.
    exec("\n".join(STEPS).replace("pypto_ops.sim.enable()", ""), {})
    assert re.fullmatch(r"\d+ modelled cycles\n", capsys.readouterr().out)
