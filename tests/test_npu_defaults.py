"""An NPU's defaults follow from the charges: the sums, the limits, and who obeys them."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import pypto_ops
from benchmarks.modelled.harness import report, wins
from benchmarks.modelled.harness.choice import Choice, LayerChoice
from pypto_ops import charges, npu_wins, policy
from pypto_ops.charges import AtenOp, Bill
from pypto_ops.npu.launch import capture
from pypto_ops.policy import LayerSize
from pypto_ops.preflight.aten_ops import aten_ops

BF16, FP32 = torch.bfloat16, torch.float32


def test_a_bill_charges_every_launch_step_and_op():
    smallest = Bill(1, charges.LEAST_CYCLES, 1)
    assert smallest.microseconds == pytest.approx(charges.SMALLEST_LAUNCH_US)
    slow = AtenOp(traffic=30 * charges.BYTES_PER_US), AtenOp(8, flops=70 * charges.FLOPS_PER_US)
    more = Bill(cycles=charges.CYCLES_PER_US, steps=10, aten=Counter([AtenOp(8), AtenOp(8), *slow]))
    expected = 2 * charges.SMALLEST_LAUNCH_US + 1 + 10 * charges.STEP_US
    expected += 2 * charges.SMALLEST_ATEN_US + 30 + 70
    assert (smallest + more + smallest).microseconds == pytest.approx(expected)


def test_every_charge_has_a_source():
    assert {name for name in vars(charges) if name.isupper()} == {*charges.SOURCES, "SOURCES"}


def test_atens_ops_are_counted_as_on_a_card(npu):
    x, weight = torch.ones(1, 2, 4, 8, device=npu), torch.ones(16, 8, device=npu)
    with aten_ops() as ops:
        F.linear(x.view(8, 8), weight)
        F.scaled_dot_product_attention(x, x, x)
        torch.ones(3) + 1
    product, attention = ops.elements()
    assert product == AtenOp(traffic=4 * (64 + 128 + 128), flops=2 * 8 * 8 * 16)
    assert attention.flops == 2 * 2 * x.numel() * 4


def test_a_product_inside_a_host_wrapper_is_charged(npu):
    x, weight, a, b = (torch.ones(n, 16, device=npu) for n in (4, 32, 16, 32))
    with capture(), aten_ops() as ops:
        torch.ops.pypto.lora_linear(x, weight, a, b)
    assert [op.flops for op in ops.elements()] == [2 * 4 * 16 * 32]


def test_limits_end_at_the_last_size_that_wins():
    ratios = dict(enumerate([0.5, 0.9, 0.99, 0.5, 2, 0.5, 0.5, 2, 0.5, 0.5]))
    assert wins.ranges(ratios) == [(None, 1), (5, 6), (8, None)]
    ratios = {(1, 9, 9): 0.5, (4, 9, 9): 0.5, (1, 99, 9): 0.5, (1, 9, 99): 2, (4, 9, 99): 0.5}
    corners = wins.corners({LayerSize(*size): ratio for size, ratio in ratios.items()})
    assert corners == [(1, 99, 9), (4, 9, 9)]


def test_no_modelled_loss_is_a_default():
    verdicts = Counter()
    for case, ratio in report.contests():
        if isinstance(case, Choice):
            op, trains, is_fp32 = case.work
            is_on = not policy.why_off_on_npu(op, case.size, FP32 if is_fp32 else BF16, trains)
        else:
            is_on = policy.layer_wins(case.work, case.size)
        assert ratio < 1 or not is_on, case.name
        verdicts[type(case), is_on] += 1
    assert verdicts.keys() == {(cls, on) for cls in (Choice, LayerChoice) for on in (False, True)}


class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def by_patch(model, is_named):
    pypto_ops.patch(model, "rms_norm" if is_named else None)
    return model


def by_backend(model, is_named):
    options = {"rewrites": ["rms_norm"]} if is_named else None
    return torch.compile(model, backend="pypto", fullgraph=True, dynamic=False, options=options)


def by_patch_and_compile(model, is_named):
    return torch.compile(by_patch(model, is_named), backend="eager", fullgraph=True, dynamic=False)


def launched(model, x):
    with pypto_ops.record() as calls:
        result = model(x)
    torch.testing.assert_close(result.cpu(), Norm()(x.cpu()))
    return [call.op for call in calls if call.launches]


@pytest.fixture
def limits(monkeypatch):
    torch._dynamo.reset()
    table = {("rms_norm", False, True): [(None, 16), (64, 72)], ("rms_norm", True, True): []}
    monkeypatch.setattr(npu_wins, "OPS", table)


@pytest.mark.parametrize("prepare", [by_patch, by_backend, by_patch_and_compile])
@pytest.mark.usefixtures("limits")
def test_an_op_runs_only_where_it_wins_or_is_named(prepare, npu):
    model = prepare(Norm().to(npu), False)
    inputs = {rows: torch.rand(rows, 8).to(npu) for rows in (2, 3, 8, 10)}
    with torch.no_grad():
        assert [rows for rows, x in inputs.items() if launched(model, x)] == [2, 8]
        assert launched(prepare(Norm().to(npu), True), inputs[3]) == ["rms_norm"]
    assert not launched(model, inputs[2].requires_grad_())


@pytest.mark.parametrize("backend", ["pypto", "eager"])
@pytest.mark.usefixtures("limits")
@torch.no_grad()
def test_a_dynamic_size_must_win_at_every_value(backend, npu):
    model = Norm().to(npu) if backend == "pypto" else by_patch(Norm().to(npu), False)
    x = torch.rand(2, 8).to(npu)
    torch._dynamo.mark_dynamic(x, 0)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert not launched(compiled, x)
    npu_wins.OPS["rms_norm", False, True] = [(None, None)]
    torch._dynamo.reset()
    assert launched(compiled, x) == ["rms_norm"]


@torch.no_grad()
def test_a_norm_of_few_launches_is_left_to_stock(npu):
    def short(x):
        return F.rms_norm(x, (8,)), x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    x = torch.ones(1, 8, device=npu)
    assert not pypto_ops.explain(short, x).rewritten
    assert pypto_ops.explain(Norm().to(npu), x).rewritten
    model = by_patch(torch.nn.Sequential(torch.nn.RMSNorm(8, 1e-6)).to(npu), False)
    assert not launched(model, x)


def test_a_packed_batchs_size_is_the_work_that_its_square_mask_wastes():
    assert policy.packed_size(1024 * torch.arange(5)[None]) == 4
    assert policy.packed_size(64 * torch.arange(129)[None]) == 2
    assert policy.packed_size(torch.tensor([[0, 1024, 2048], [0, 2048, 2048]])) == 1
