"""`--import`, on the AdamW example and on ops that are written here."""

import json
import sys
from pathlib import Path

import pytest
import torch

import pypto_ops
from pypto_ops.cli import main, user_ops
from pypto_ops.npu.launch import is_simulated
from pypto_ops.preflight import workloads
from pypto_ops.testing import check_op

ADAMW = str(Path(__file__).parents[2] / "examples" / "adamw.py")
# Its kernel stores each row one too far.
NORM = """
import pypto, torch, pypto_ops

Rows = pypto.Tensor[[pypto.DYNAMIC, 64], pypto.DT_BF16]

@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def kernel(x: Rows, out: Rows):
    pypto.set_vec_tile_shapes(64, 64)
    for row in pypto.loop(0, x.shape[0], 64):
        tile = pypto.view(x, [64, 64], [row, 0], valid_shape=[(x.shape[0] - row).min(64), 64])
        pypto.assemble(pypto.clone(tile), [row + 1, 0], out)

def on_npu(x, weight, bias, eps):
    out = torch.empty_like(x.view(-1, 64))
    pypto_ops.launch(kernel, x.view(-1, 64), out)
    return out.view(x.shape)

pypto_ops.define_op(
    "overrunning::norm(Tensor x, Tensor weight, Tensor bias, float eps) -> Tensor",
    reference=lambda x, w, b, eps: torch.nn.functional.layer_norm(x, w.shape, w, b, eps),
    npu=on_npu,
)
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(name, source):
        (tmp_path / name).write_text(source)
        return str(tmp_path / name)

    return run


def report_of(folder, *argv):
    status = main([*argv, "--json", str(folder / "report.json")])
    return status, json.loads((folder / "report.json").read_text())


def test_adamw_passes_the_contract(device):
    check_op(*user_ops.load([ADAMW]), device)


def test_adamw_steps_as_torchs_does_with_four_parameters_in_a_launch(npu):
    (step,) = user_ops.load([ADAMW])
    theirs = [torch.randn(size, 3, requires_grad=True) for size in range(1, 9)]
    params = [param.detach().to(npu) for param in theirs]
    means, squares = ([torch.zeros_like(param) for param in params] for _ in range(2))
    optimiser = torch.optim.AdamW(theirs, lr=0.1)
    for count in (1, 2, 3):
        for param in theirs:
            param.grad = torch.randn_like(param)
        optimiser.step()
        grads = [param.grad.to(npu) for param in theirs]
        with pypto_ops.record() as calls:
            step(params, grads, means, squares, count, 0.1)
        # Two kernels, and at most the copy of the step's factors.
        assert calls[0].fallback is None
        assert calls[0].launches in (2, 3)
    torch.testing.assert_close([param.cpu() for param in params], theirs)


def test_selftest_times_only_the_imported_op(tmp_path):
    status, report = report_of(tmp_path, "selftest", "--import", ADAMW, "--device", "cpu")
    (entry,) = report["ops"]
    assert (status, entry["op"], entry["passed"]) == (0, "example::adamw_step", 4)
    assert entry["timing"]["ours_ms"] > 0


def test_selftest_fails_a_wrong_op_that_has_the_name_of_ours(write, tmp_path):
    file = write(
        "wrong_swiglu.py",
        "import pypto_ops, torch\n"
        "op = pypto_ops.define_op('wrong::swiglu(Tensor x) -> Tensor', reference=torch.sin,\n"
        "    backward=lambda needs, grad, x: (grad,), samples=lambda make: [(make(3),)],\n"
        "    dtypes=[torch.float32])\n",
    )
    argv = "--import", file, "--device", "cpu", "--ops", "wrong::swiglu"
    status, report = report_of(tmp_path, "selftest", *argv)
    (entry,) = report["ops"]
    assert (status, list(entry["failures"])) == (1, ["gradients-float32"])


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("no_ops.py", "import pypto_ops", "defines no op"),
        ("raising.py", "\n1 / 0", "raising.py:2: 1 / 0"),
        ("leaving.py", "raise SystemExit(0)", "SystemExit"),
        ("json.py", "", "another module is named json"),
        ("absent.py", None, "no such file"),
        ("no_such_module", None, "No module named"),
        (
            "unsampled.py",
            "import pypto_ops\npypto_ops.define_op('bare::f(Tensor x) -> Tensor', reference=abs)",
            "give samples to define_op for bare::f",
        ),
    ],
)
def test_a_bad_module_is_refused(name, source, message, write, capsys):
    assert main(["selftest", "--import", name if source is None else write(name, source)]) == 2
    error = capsys.readouterr().err
    assert "--import" in error
    assert message in error


def test_preflight_checks_an_op_in_the_model_and_one_by_itself(npu, write, tmp_path, monkeypatch):
    if not is_simulated():
        pytest.skip("the simulated device cannot share a process with torch_npu")
    monkeypatch.setattr(workloads, "OTHER_BATCHES", [])
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 64, "n_head": 2, "vocab_size": 100}
    write("config.json", json.dumps(config))
    argv = "--import", write("overrunning.py", NORM), "--import", ADAMW
    status, report = report_of(tmp_path, "preflight", str(tmp_path), *argv)
    phases = {phase["name"]: phase["ops"] for phase in report["phases"]}
    (alone,), (fault,) = phases["adamw_step by itself"], report["faults"]
    assert (alone["launches"], alone["modelled_cycles"] > 0) == (1, True)
    assert "writes to an argument" in report["not_run"]["adamw_step in the model"]
    assert [(use["op"], use["calls"]) for use in phases["decoding, 1 sequence"]] == [("norm", 3)]
    assert (status, fault["op"]) == (1, "norm")
    assert "out-of-bounds write" in fault["message"]
