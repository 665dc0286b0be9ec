import dataclasses
import json
import subprocess
import sys
import time

import pytest
import torch

from pypto_ops.cli import main, trial
from pypto_ops.core.op import OPS
from pypto_ops.testing import values
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.maker import copy_to, workload
from pypto_ops.testing.values import effects

AXPY = OPS[torch.ops.pypto.axpy.default]


@pytest.fixture
def report(tmp_path):
    return tmp_path / "report.json"


@pytest.mark.slow
def test_checks_times_and_reports_from_another_folder(report):
    argv = ["selftest", "--device", "cpu", "--ops", "swiglu", "--json", report.name]
    result = subprocess.run(
        [sys.executable, "-m", "pypto_ops", *argv],
        cwd=report.parent,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.endswith("x\n\n1 of 1 ops passed\n")
    written = json.loads(report.read_text())
    assert (written["device"], written["simulated"], written["complete"]) == ("cpu", False, True)
    assert written["charges"] == []
    assert written["machine"]["packages"]["torch"] == torch.__version__
    (entry,) = written["ops"]
    assert (entry["op"], entry["failures"]) == ("swiglu", {})
    assert min(entry["timing"]["ours_ms"], entry["timing"]["stock_ms"]) > 0


def test_a_simulated_npu_is_labelled_and_not_timed(npu, report, capsys):
    simulated = trial.is_simulated()
    argv = ["--device", "sim" if simulated else npu, "--ops", "masked_fill_gt_"]
    assert main(["selftest", *argv, "--json", str(report)]) == 0
    written = json.loads(report.read_text())
    assert (written["device"], written["simulated"]) == ("npu:0", simulated)
    assert (written["ops"][0]["timing"] is None) == simulated
    assert [charge["measured"] is None for charge in written["charges"]] == [simulated] * 5
    printed = capsys.readouterr().out
    assert printed.startswith("simulated NPU") == simulated
    assert printed.count("not measured: it needs a real NPU") == 5 * simulated


def test_the_simulated_device_never_settles_for_the_interpreter(monkeypatch):
    asked = []
    monkeypatch.setattr(trial.sim, "enable", lambda engine: asked.append(engine))
    assert trial.choose_device("sim").simulated
    assert asked == ["code"]


def test_a_wrong_result_fails_and_the_other_ops_still_run(report, monkeypatch, capsys):
    swiglu = OPS[torch.ops.pypto.swiglu.default]
    wrong = dataclasses.replace(swiglu, reference=lambda *args: swiglu.reference(*args) * 1.1)
    monkeypatch.setitem(OPS, swiglu.overload, wrong)
    argv = ["--device", "cpu", "--ops", "swiglu", "masked_fill_gt_", "--json", str(report)]
    assert main(["selftest", *argv]) == 1
    printed = capsys.readouterr().out
    for text in ("FAILED", "swiglu values-float32: ", "elements are wrong", "1 of 2 ops passed"):
        assert text in printed
    failed, passed = json.loads(report.read_text())["ops"]
    assert "Traceback" in failed["failures"]["model size"]["traceback"]
    assert (failed["timing"], passed["failures"]) == (None, {})


def test_shows_progress_and_reports_an_interrupted_run(report, monkeypatch, capsys):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(trial, "plan", lambda *_: [("first", lambda: None), ("last", interrupt)])
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with pytest.raises(KeyboardInterrupt):
        main(["selftest", "--ops", "axpy", "--json", str(report)])
    assert f"[{'#' * 15}{'.' * 15}] 1/2 axpy last" in capsys.readouterr().err
    written = json.loads(report.read_text())
    assert (written["complete"], written["ops"][0]["passed"]) == (False, 1)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--ops", "axpy", "gelu"], "--ops: there is no op gelu"),
        (["--device", "cuda"], "--device must be"),
        (["--device", "npu:99"], "--device npu:99: there are"),
        (["--json", "missing/report.json"], "missing/report.json"),
    ],
)
def test_refuses_bad_arguments_before_it_starts(argv, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["selftest", *argv]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out


@pytest.mark.parametrize("op", library_ops(), ids=lambda op: op.name)
def test_the_stock_form_computes_what_the_op_does(op):
    args, rival = workload(op)
    ours, stock = (effects(op, f, copy_to(args, "cpu")) for f in (op, rival))
    for a, b in zip(ours, stock, strict=True):
        assert torch.equal(a.isneginf(), b.isneginf())
        a, b = (t.double().masked_fill(t.isneginf(), 0) for t in (a, b))
        assert (a - b).norm() <= 0.01 * b.norm()


def test_an_op_without_a_workload_is_timed_on_a_sample():
    _, step = trial.plan(dataclasses.replace(AXPY, workload=None), trial.choose_device("cpu"))[0]
    assert step().arguments.startswith("float32[")


def test_the_first_call_is_timed_before_a_sample_can_compile_its_kernel(report, monkeypatch):
    launched = []

    def compile_once(op, function, args):
        if not launched:
            time.sleep(0.2)
        launched.append(op)
        return effects(op, function, args)

    for module in (trial, values):
        monkeypatch.setattr(module, "effects", compile_once)
    argv = ["--device", "cpu", "--ops", "masked_fill_gt_", "--json", str(report)]
    assert main(["selftest", *argv]) == 0
    assert json.loads(report.read_text())["ops"][0]["timing"]["first_call_ms"] >= 200
