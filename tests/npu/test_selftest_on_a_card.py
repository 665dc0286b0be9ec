"""What `selftest` adds on hardware: guard bands, torch_npu's fused ops as rivals, the charges."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from pypto_ops import charges
from pypto_ops.cli import fused_ops, main, measured_charges, selftest, trial, user_ops
from pypto_ops.core.op import OPS, tensors_in
from pypto_ops.npu.launch import execute, intercept
from pypto_ops.preflight.aten_ops import aten_ops
from pypto_ops.sim._code import demands
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.guard_bands import guard_bands
from pypto_ops.testing.maker import workload

ops = torch.ops.pypto
NAMED = {op.name: op for op in library_ops()}


def first_check(op):
    """The first check of samples in `selftest --device npu`."""
    result = trial.OpReport(op.name)
    result.run(*trial.plan(op, trial.choose_device("npu"))[1])
    return result


@pytest.mark.parametrize("name", ["masked_fill_gt_", "axpy"])
@pytest.mark.parametrize("side", ["before", "past"])
def test_a_planted_overrun_fails_though_the_values_are_right(name, side, stand_in):
    simulator = stand_in.simulator

    def overrunning(call):
        simulator(call)
        out = call.tensors[-1]
        offset = out.storage_offset() + (out.numel() + 99 if side == "past" else -100)
        out.as_strided([1], [1], offset).fill_(0.1)

    stand_in.simulator = overrunning
    (failure,) = first_check(NAMED[name]).failures.values()
    assert f"wrote up to 400 bytes {side} its argument" in failure["error"]


def test_a_right_kernel_passes_between_bands(stand_in):
    result = first_check(NAMED["masked_fill_gt_"])
    assert (result.passed, result.failures) == (1, {})


def test_bands_keep_aliases_and_versions(backend):
    memory = torch.arange(131.0, device="npu")
    y, x = memory[3:67], torch.ones(64, device="npu")
    version = x._version
    with guard_bands():
        ops.axpy_(y, x, 2)
    assert memory.tolist() == [i + 2 * (3 <= i < 67) for i in range(131)]
    assert x._version == version


def rms_norm(x, gamma, epsilon):
    return F.rms_norm(x, gamma.shape, gamma, epsilon), None


def rotary_mul(x, r1, r2):
    assert x.dim() == r1.dim() == r2.dim() == 4
    first, second = x.chunk(2, -1)
    return r1 * x + r2 * torch.cat([-second, first], -1)


def infer_attention(query, key, value, *, num_heads, num_key_value_heads, input_layout, scale):
    assert (input_layout, num_heads, num_key_value_heads) == ("BNSD", query.shape[1], key.shape[1])
    return F.scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=True), None


def delta_rule(query, key, value, state, *, beta, scale, actual_seq_lengths, ssm_state_indices, g):
    assert (actual_seq_lengths.tolist(), ssm_state_indices.tolist()) == ([1], [0])
    assert state.dtype == beta.dtype == torch.bfloat16
    state = state * g.exp()[..., None, None]  # [sequences, heads, value size, key size]
    update = beta[..., None] * (value - (state * key[:, :, None]).sum(-1))
    state = state + update[..., None] * key[:, :, None]
    return (state * query[:, :, None]).sum(-1) * scale


def dynamic_quant(x):
    steps = x.float().abs().amax(-1) / 127
    return (x / steps[:, None]).round().to(torch.int8), steps


def quant_matmul(x1, x2, scale, *, pertoken_scale, output_dtype):
    assert x1.dtype == x2.dtype == torch.int8
    return (x1.float() @ x2.float() * scale * pertoken_scale[:, None]).to(output_dtype)


def sinkhorn(x, *, eps, num_iters):
    return ops.sinkhorn(x, num_iters, eps), None, None


def mhc_post(x, h_res, h_out, h_post):
    return h_res.mT @ x.float() + h_post[..., None] * h_out[:, None]


class Documented:
    """torch_npu's fused ops, as its documentation defines them."""

    npu_rms_norm = staticmethod(rms_norm)
    npu_add_rms_norm = staticmethod(lambda a, b, *rest: (*rms_norm(a + b, *rest), a + b))
    npu_swiglu = staticmethod(lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1])
    npu_rotary_mul = staticmethod(rotary_mul)
    npu_fused_infer_attention_score = staticmethod(infer_attention)
    npu_recurrent_gated_delta_rule = staticmethod(delta_rule)
    npu_dynamic_quant = staticmethod(dynamic_quant)
    npu_quant_matmul = staticmethod(quant_matmul)
    npu_mhc_sinkhorn = staticmethod(sinkhorn)
    npu_mhc_post = staticmethod(mhc_post)


@pytest.mark.parametrize("name", fused_ops.FUSED_OPS)
def test_each_fused_op_is_asked_for_what_ours_computes(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", Documented)
    op = NAMED[name]
    args, _ = workload(op)
    assert callable(fused_ops.FUSED_OPS[name].checked_call(args, tensors_in(op(*args))[0]))


@pytest.mark.hardware
@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm", "swiglu", "rope", "attention"])
def test_the_common_fused_ops_are_timed(name):
    _, step = trial.plan(NAMED[name], trial.choose_device("npu"))[0]
    assert step().fused_ms > 0


@pytest.mark.parametrize(
    ("rival", "shown"),
    [
        (rms_norm, "x  npu_rms_norm"),
        (lambda x, *_: (x,), "npu_rms_norm not timed: its result differs from ours"),
        (None, "npu_rms_norm not timed: "),
    ],
)
def test_a_row_shows_the_fused_op_or_why_not(rival, shown, stand_in, monkeypatch):
    op = OPS[ops.rms_norm.default]
    args = torch.randn(4, 40) * 3, torch.randn(40), 1e-6, "cast_first"
    monkeypatch.setattr(trial, "workload", lambda op: (args, op.reference))
    monkeypatch.setattr(trial, "_ROUNDS", 1)
    if rival:
        sys.modules["torch_npu"].npu_rms_norm = rival
    result = trial.OpReport(op.name)
    result.run(*trial.plan(op, trial.choose_device("npu"))[0])
    assert shown in selftest._row(result), result
    assert result.timing.first_call_ms > 0


@pytest.fixture
def small_probes(monkeypatch):
    monkeypatch.setattr(measured_charges, "_STEPS", (2, 6))
    monkeypatch.setattr(measured_charges, "_LARGE_BYTES", 4096)
    monkeypatch.setattr(measured_charges, "_MATRIX", 16)
    monkeypatch.setattr(trial, "plan", lambda *_: [])


def charges_of_selftest(tmp_path):
    file = tmp_path / "report.json"
    assert main(["selftest", "--device", "npu", "--ops", "axpy", "--json", str(file)]) == 0
    return {each["name"]: each for each in json.loads(file.read_text())["charges"]}


@pytest.mark.usefixtures("stand_in", "small_probes")
def test_finds_the_charges_of_a_card_with_a_known_clock(tmp_path, monkeypatch, capsys):
    def milliseconds(call, device):
        with intercept(lambda launched: steps.append(demands(launched).steps) or execute(launched)):
            steps = []
            with aten_ops() as aten:
                call()
        if steps:
            return (30 + steps[0] * (2 + 200 / 1800)) / 1e3
        (op,) = aten
        return (op.flops / 4 if op.flops else max(7, op.traffic / 512)) / 1e3

    monkeypatch.setattr(trial, "_time", milliseconds)
    found = charges_of_selftest(tmp_path)
    assert {name: each["measured"] for name, each in found.items()} == pytest.approx(
        {
            "SMALLEST_LAUNCH_US": 32 + 200 / 1800,
            "STEP_US": 2,
            "SMALLEST_ATEN_US": 7,
            "BYTES_PER_US": 512,
            "FLOPS_PER_US": 4,
        }
    )
    assert all(each["assumed"] == getattr(charges, name) for name, each in found.items())
    assert ["SMALLEST_ATEN_US", "10", "7"] in map(str.split, capsys.readouterr().out.splitlines())


@pytest.mark.usefixtures("small_probes")
def test_a_launch_that_does_nothing_is_not_timed(stand_in, tmp_path):
    stand_in.simulator = lambda call: None
    found = charges_of_selftest(tmp_path)
    assert found["STEP_US"]["measured"] is None
    assert "did not copy" in found["STEP_US"]["why_not"]
    assert found["SMALLEST_ATEN_US"]["measured"] > 0


@pytest.mark.hardware
def test_a_card_gives_every_charge():
    assert all(each.measured > 0 for each in measured_charges.measure(trial.choose_device("npu")))


def test_an_imported_op_is_timed_and_runs_between_bands(stand_in):
    (op,) = user_ops.load([str(Path(__file__).parents[2] / "examples" / "adamw.py")])
    steps = trial.plan(op, trial.choose_device("npu"), is_own=True)
    result, simulator = trial.OpReport(op.name), stand_in.simulator
    for step in steps:
        result.run(*step)
    assert (result.passed, result.failures, result.timing.fallback) == (4, {}, None)

    def overrunning(call):
        simulator(call)
        out = call.tensors[-1]
        out.as_strided([1], [1], out.storage_offset() + out.numel()).fill_(0.1)

    stand_in.simulator = overrunning
    result.run(*steps[1])
    assert "past its argument" in result.failures["values-float32"]["error"]
