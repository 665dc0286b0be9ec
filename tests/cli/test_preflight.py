import contextlib
import itertools
import json
import subprocess
import sys
from collections import Counter

import pypto
import pytest
import torch
import transformers

import pypto_ops
from benchmarks import pages
from pypto_ops import charges, npu_wins
from pypto_ops.cli import main
from pypto_ops.core.op import OPS
from pypto_ops.npu.launch import capture, execute, intercept, is_simulated
from pypto_ops.patching.quantized.stacks import stacks
from pypto_ops.preflight import checking, workloads
from pypto_ops.preflight.model import build, read_config
from pypto_ops.preflight.tracing import Launch, Tracer
from pypto_ops.sim._estimate import Rehearser
from pypto_ops.sim._hollow import hollow
from pypto_ops.sim._program import program_for
from scripts import preflight_models
from scripts.preflight_models import MODELS, quantised, write_config

# The widths of the sweep's small member and one launch's layers, so kernels are compiled once.
SMALL = MODELS["Qwen3-0.6B"] | {"num_hidden_layers": 4, "vocab_size": 1000}
DECODING = "decoding, 1 sequence"


@pytest.fixture(autouse=True)
def _simulated(npu):
    if not is_simulated():
        pytest.skip("the simulated device cannot share a process with torch_npu")


@pytest.fixture
def preflight(tmp_path, monkeypatch):
    """A function that runs the command on a config, and returns its status and its report."""
    monkeypatch.setattr(workloads, "OTHER_BATCHES", [])

    def run(config, *flags):
        file = tmp_path / "report.json"
        status = main(["preflight", write_config(config, tmp_path), *flags, "--json", str(file)])
        return status, json.loads(file.read_text())

    return run


@pytest.fixture
def unchecked(monkeypatch):
    """Launches are listed, but none is compiled."""
    monkeypatch.setattr(checking, "check", lambda *_: [])


def uses(report, phase):
    (ops,) = [each["ops"] for each in report["phases"] if each["name"] == phase]
    return {use["op"]: use for use in ops}


def times(report, phase):
    (found,) = [each for each in report["times"] if each["phase"] == phase]
    return found


@pytest.mark.slow
def test_gives_the_time_of_a_token_and_a_step(preflight, capsys, monkeypatch):
    monkeypatch.setattr(workloads, "OTHER_DOCUMENTS", [])
    status, report = preflight(SMALL, "--train")
    assert status == 0
    for phase in DECODING, "training, no fused loss":
        patched, stock = (times(report, phase)[side] for side in ("patched", "stock"))
        ours = uses(report, phase).values()
        assert (patched["launches"], stock["launches"]) == (sum(u["launches"] for u in ours), 0)
        assert patched["aten_ops"] < stock["aten_ops"]
        assert stock["modelled_microseconds"] >= stock["aten_ops"] * charges.SMALLEST_ATEN_US
        cycles = sum(use["modelled_cycles"] for use in ours)
        kernels = charges.Bill(patched["launches"], cycles, patched["steps"]).microseconds
        total = kernels + patched["modelled_aten_microseconds"]
        assert patched["modelled_microseconds"] == pytest.approx(total)
        assert total < stock["modelled_microseconds"]
    assert capsys.readouterr().out.count(" of stock\n") == len(report["times"]) == 6


@pytest.mark.slow
def test_the_sweeps_small_member_passes():
    found = preflight_models.check("Qwen3-0.6B")
    assert (found["faults"], found["skipped"]) == (0, [])
    # One for every four layers, and then the last norm, the head and the sampling.
    assert found["launches"] == 28 // 4 + 3


def test_the_manual_shows_the_sweeps_records():
    assert not pages.stale(preflight_models.texts()), "run scripts.preflight_models --table"


@pytest.mark.slow
def test_finds_the_launches_of_a_real_run(tmp_path):
    config = read_config(write_config(SMALL, tmp_path))
    chosen = workloads.workloads({"top_k": 5}, train=True)[:4]

    def outline(call):
        """Each layer has a view of the paged cache of its own length."""
        is_paged = "paged" in call.kernel.__name__
        return call.variant, *(tensor.shape[is_paged:] for tensor in call.tensors)

    real, launches = {}, []

    def end_phase(name):
        real.setdefault(name, Counter()).update(launches)
        launches.clear()

    model = transformers.AutoModelForCausalLM.from_config(config).to("npu")
    pypto_ops.patch(model, fused_loss=True)
    with intercept(lambda call: launches.append(outline(call)) or execute(call)):
        for workload in chosen:
            workload.run(model, end_phase)

    tracer = Tracer()
    with hollow(), tracer.watching():
        model = build(config)
        pypto_ops.patch(model, fused_loss=True)
        for workload in chosen:
            workload.run(model, tracer.end_phase)
    assert all(real.values())
    assert real == {
        name: Counter(outline(launch.call) for launch in trace.launches.elements())
        for name, trace in tracer.phases.items()
    }


def copying(rows):
    """A host wrapper whose kernel copies whole steps of `rows`, and so overruns a ragged input."""

    @pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
    def planted(
        x: pypto.Tensor([pypto.DYNAMIC, 1024], pypto.DT_BF16),
        out: pypto.Tensor([pypto.DYNAMIC, 1024], pypto.DT_BF16),
    ):
        pypto.set_vec_tile_shapes(rows, 1024)
        for row in pypto.loop(0, x.shape[0], rows):
            part = pypto.view(x, [rows, 1024], [row, 0], valid_shape=[rows, 1024])
            pypto.assemble(part * 2.0, [row, 0], out)

    def wrapper(x, *_):
        flat = x.new_empty(x.numel() // 1024, 1024)
        pypto_ops.launch(planted, flat, torch.empty_like(flat))
        return torch.empty_like(x)

    return wrapper


@contextlib.contextmanager
def planted_in(packet, wrapper):
    op = OPS[packet.default]
    stock = op.npu
    object.__setattr__(op, "npu", wrapper)
    try:
        yield
    finally:
        object.__setattr__(op, "npu", stock)


def test_reports_every_planted_fault(preflight, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    # Only one op with a sound kernel runs beside the two faulty ones, so that little is compiled.
    chosen = itertools.product(["rms_norm", "swiglu", "add_rms_norm"], [False], [False, True])
    monkeypatch.setattr(npu_wins, "OPS", {key: [(None, None)] for key in chosen})
    monkeypatch.setattr(npu_wins, "LAYERS", {})
    overrun, too_large = copying(8), copying(512)
    with (
        planted_in(torch.ops.pypto.rms_norm, overrun),
        planted_in(torch.ops.pypto.swiglu, too_large),
    ):
        status, report = preflight(SMALL)
    assert (status, report["passed"]) == (1, False)
    faults = {fault["op"]: fault for fault in report["faults"]}
    assert faults.keys() == {"rms_norm", "swiglu"}
    assert "PyPTO could not run kernel 'planted'" in faults["swiglu"]["message"]
    assert DECODING in faults["rms_norm"]["phases"]
    decoding = uses(report, DECODING)
    assert decoding["rms_norm"]["modelled_cycles"] is None
    assert decoding["add_rms_norm"]["modelled_cycles"] > 0
    out, err = capsys.readouterr()
    assert times(report, DECODING)["patched"]["modelled_microseconds"] is None
    assert "fault: op rms_norm, kernel planted\n  out-of-bounds" in out
    assert out.splitlines()[-1].startswith("FAILED")
    assert f"[{'#' * 30}] {report['variants']}/{report['variants']}" in err


def test_cycles_are_close_to_the_full_models():
    x = torch.zeros(301, 3072, dtype=torch.bfloat16, device="npu")
    with capture() as calls:
        torch.ops.pypto.swiglu(x, x.clone())
    launch = Launch("swiglu", *calls)
    (verdicts,) = checking.check([[launch]], {launch})
    full = pypto_ops.sim.profile(launch.call.kernel, *launch.call.tensors)
    assert verdicts[launch].bill.cycles == pytest.approx(full.cycles, rel=0.05)


def test_a_graph_with_repeated_edges_is_timed():
    """The loss's steps wait for each other through several tensors."""
    x, weight = (torch.zeros(n, 1024, dtype=torch.bfloat16, device="npu") for n in (301, 1000))
    with capture() as calls:
        target = torch.zeros(301, dtype=torch.long, device="npu")
        torch.ops.pypto.linear_cross_entropy(x.requires_grad_(), weight, target)
    launch = Launch("linear_cross_entropy", *calls)
    tasks = Rehearser().rehearse(launch.call, program_for(launch.call))
    assert any(len(set(task.successors)) < len(task.successors) for task in tasks)
    (verdicts,) = checking.check([[launch]], {launch})
    assert verdicts[launch].bill.cycles > 0


def test_what_the_cost_model_lacks_is_no_fault():
    x, scale = torch.zeros(1, 64, device="npu"), torch.ones(8, 2, device="npu")
    with capture() as calls:
        weight = torch.zeros(8, 8, dtype=torch.int32, device="npu")
        torch.ops.pypto.quantized_linear(x, weight, scale, bits=4)
    launch = Launch("quantized_linear", *calls)
    (verdicts,) = checking.check([[launch]], {launch})
    assert (verdicts[launch].fault, verdicts[launch].bill) == (None, None)
    assert verdicts[launch].untimed == "PyPTO's cost model lacks GATHER_MASK"


def int8_by_torchao():
    from torchao.quantization import Int8WeightOnlyConfig

    scheme = transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2))
    return SMALL | {"quantization_config": scheme.to_dict()}


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: quantised(SMALL, "W8A8", "int-quantized"), marks=pytest.mark.slow),
        pytest.param(lambda: quantised(SMALL, "W8A16", "pack-quantized"), marks=pytest.mark.slow),
        lambda: quantised(SMALL, "W4A16", "pack-quantized"),
        pytest.param(int8_by_torchao, marks=pytest.mark.slow),
    ],
    ids=["W8A8", "W8A16", "W4A16", "torchao"],
)
@pytest.mark.usefixtures("unchecked")
def test_honours_a_quantised_config(preflight, make):
    status, report = preflight(make())
    assert (status, report["skipped"]) == (0, [])
    assert uses(report, "prefill, 1 sequence")["quantized_linear"]["launches"] == 4 * 7


MIXTURE = MODELS["Qwen3-30B-A3B"] | {"num_hidden_layers": 2, "num_experts": 8, "vocab_size": 1000}


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        (quantised(MIXTURE, "W8A8", "int-quantized"), torch.int8),
        (quantised(MIXTURE, "W4A16", "pack-quantized"), torch.int32),
        (MIXTURE | {"quantization_config": {"quant_method": "fp8"}}, torch.float8_e4m3fn),
    ],
    ids=["W8A8", "W4A16", "fp8"],
)
def test_builds_quantised_experts_from_a_config(config, dtype, tmp_path):
    config = read_config(write_config(config, tmp_path))
    left_out = ["lm_head", "re:model.layers.0.mlp.experts", "model.layers.0.mlp.experts"]
    config.quantization_config[
        "modules_to_not_convert" if dtype.is_floating_point else "ignore"
    ] = left_out
    with hollow():
        model, stock = build(config), build(config, is_stock=True)
        assert not pypto_ops.patch(model, ["moe_experts", "quantized_linear"]).skipped
        found = [stacks(layer.mlp.experts).down.weight for layer in model.model.layers]
        assert [(each.dtype, each.device.type) for each in found] == [
            (torch.bfloat16, "npu"),
            (dtype, "npu"),
        ]
        assert stock.model.layers[1].mlp.experts.down_proj.dtype == torch.bfloat16


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
def test_tells_why_patch_skips_a_scheme(preflight, capsys):
    _, report = preflight(quantised(SMALL, "W6A16", "pack-quantized"))
    assert not report["errors"]
    assert "quantised to int6, not int4, int8 or float8" in capsys.readouterr().out


@pytest.mark.usefixtures("unchecked")
def test_a_multimodal_config_runs_as_its_text_model(preflight):
    config = MODELS["Qwen3.5-9B"]
    text = config["text_config"] | {"num_hidden_layers": 4}
    status, report = preflight(config | {"text_config": text}, "--all-ops")
    assert (status, report["architecture"]) == (0, "Qwen3_5ForCausalLM")
    assert uses(report, DECODING)["decoder_layers"]["launches"] == 1
    assert uses(report, "prefill, 1 sequence")["linear"]["fallbacks"]
    assert list(report["not_run"]) == ["continuous batching"]


def test_spreads_tokens_over_experts_that_take_no_memory(tmp_path):
    config = MODELS["Qwen3-235B-A22B"] | {"num_hidden_layers": 12}
    tracer = Tracer()
    with hollow(), tracer.watching():
        model = build(read_config(write_config(config, tmp_path)))
        pypto_ops.patch(model, "moe_experts")
        workloads.workloads({}, False)[0].run(model, tracer.end_phase)
    launches = tracer.phases["prefill, 1 sequence"].launches
    ((launch, count),) = [pair for pair in launches.items() if pair[0].op == "moe_experts"]
    (starts,) = [tensor for tensor in launch.call.tensors if tensor.shape == (128 + 1,)]
    assert (count, starts[-1].item()) == (12, 8 * sum(workloads.PROMPT))
    assert starts.diff().min() > 0


def test_a_model_that_launches_nothing_is_no_pass(preflight, capsys):
    status, report = preflight({"model_type": "openai-gpt", "n_layer": 1})
    assert (status, report["passed"], report["variants"]) == (2, False, 0)
    assert "NOTHING CHECKED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "vit"}, "not a causal language model"),
        ({"model_type": "no-such-type"}, "cannot read the config"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Mine"}}, "never run here"),
        (SMALL | {"hidden_size": "wide"}, "hidden_size"),
        (SMALL | {"hidden_size": -1}, "cannot build"),
        (SMALL | {"quantization_config": {"quant_method": "awq"}}, "quantised with 'awq'"),
    ],
)
def test_refuses_a_bad_config(preflight, capsys, config, message):
    assert preflight(config) == (2, {"passed": False})
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("unchecked")
def test_what_fails_without_our_ops_too_is_only_left_out(preflight):
    """transformers' GPT-NeoX raises in its first layer under continuous batching."""
    status, report = preflight({"model_type": "gpt_neox", "num_hidden_layers": 1}, "--all-ops")
    assert (status, report["errors"]) == (0, {})
    assert list(report["not_run"]) == ["continuous batching"]


@pytest.mark.parametrize(
    ("error", "message"),
    [(RuntimeError("no compiler"), "no compiler"), (KeyboardInterrupt(), "interrupted")],
)
def test_a_run_that_cannot_finish_blames_no_kernel(preflight, capsys, monkeypatch, error, message):
    def fail(_):
        raise error

    monkeypatch.setattr(checking, "program_for", fail)
    assert preflight(SMALL) == (2, {"passed": False})
    assert capsys.readouterr().err.endswith(f"preflight: {message}\n")


def test_refuses_bad_paths(tmp_path, capsys):
    for argv, message in [
        ([tmp_path], "holds no config.json"),
        ([tmp_path / "missing"], "there is no folder"),
        ([tmp_path, "--json", tmp_path / "missing" / "report.json"], "report.json"),
    ]:
        assert main(["preflight", *map(str, argv)]) == 2
        assert message in capsys.readouterr().err


def test_the_command_line_starts_without_torch():
    code = (
        "import runpy, sys; sys.modules['torch'] = None\n"
        "sys.argv[:], sys.orig_argv[:] = ['-m', '-h'], ['python', '-m', 'pypto_ops', '-h']\n"
        "runpy.run_module('pypto_ops', run_name='__main__')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "preflight" in result.stdout, result.stderr
