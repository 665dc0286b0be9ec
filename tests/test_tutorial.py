"""The tutorial's two pages, followed step by step."""

import importlib
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from pypto_ops import sim
from pypto_ops.cli import main
from pypto_ops.npu.launch import is_simulated

DOCS = Path(__file__).parents[1] / "docs"
PAGE, NEXT_PAGE = ((DOCS / f"custom-{name}.md").read_text() for name in ("op", "layer-norm"))
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
MODULE, *STEPS = BLOCK.findall(PAGE)
KERNEL, OPS, *NEXT_STEPS = BLOCK.findall(NEXT_PAGE)
EXAMPLE = DOCS.parent / "examples" / "layer_norm.py"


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


def test_the_op_imports_in_silence(module):
    program = "import softsign, logging; logging.getLogger('a library').debug('noise')"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_the_page_quotes_the_example():
    assert textwrap.indent(KERNEL, "    ") in EXAMPLE.read_text()
    assert OPS in EXAMPLE.read_text()


@pytest.mark.slow
def test_layer_norm_passes_the_contract_and_runs_in_bert(module, npu, capsys):
    if not is_simulated():
        pytest.skip("the page looks inside a kernel, which takes the simulated device")
    module.with_name("layer_norm.py").write_text(EXAMPLE.read_text())
    assert main(["check", "layer_norm.py"]) == 0
    (command,) = re.findall(r"^python -m pypto_ops (.*)", NEXT_PAGE, re.MULTILINE)
    assert main(command.split()) == 0
    assert re.search(r"tutorial::layer_norm +6/6 +1 +[\d,]+\n", capsys.readouterr().out)
    exec("\n".join(NEXT_STEPS), {})
    assert f"```text\n{capsys.readouterr().out}```" in NEXT_PAGE


def test_the_simulator_refuses_the_kernel_that_the_checker_does(module):
    module.with_name("forgetful.py").write_text(
        re.sub(r"pypto\.assemble.*", "out = tile", MODULE).replace("tutorial::", "forgetful::")
    )
    kernel = importlib.import_module("forgetful").kernel
    with pytest.raises(RuntimeError, match="unwritten output 'out'"):
        sim.run(kernel, torch.ones(1, 9), torch.empty(1, 9))
