"""What a call costs besides its kernel: launches, which `record` counts, and allocations."""

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

import pypto_ops
from pypto_ops.npu.launch import capture, intercept

ops = torch.ops.pypto


def launches(function, *args):
    with capture(), pypto_ops.record() as calls:
        function(*args)
    return [(call.op, call.launches) for call in calls]


def test_launches_include_the_aten_ops_of_a_host_wrapper(npu):
    x, weight = torch.ones(40, 40, device=npu), torch.ones(40, device=npu)
    assert launches(ops.rms_norm, x, weight) == [("rms_norm", 1)]
    assert launches(ops.rms_norm, x.t(), weight) == [("rms_norm", 2)]  # A copy into rows.
    assert launches(ops.rms_norm, x[:0], weight) == [("rms_norm", 0)]


def test_a_fallback_counts_its_aten_ops_and_each_call_its_own(npu):
    x = torch.ones(4, dtype=torch.int64, device=npu)
    assert launches(ops.masked_fill_gt_, x, 0, 1) == [("masked_fill_gt_", 2)]
    y = torch.ones(4, 40, device=npu)
    assert launches(composed, y) == [("composed", 1), ("rms_norm", 1)]


composed = pypto_ops.define_op(
    "costs::composed(Tensor x) -> Tensor", reference=lambda x: ops.rms_norm(x.view(x.shape)) + 1
)


def test_a_launch_that_runs_counts_once(npu):
    with pypto_ops.record() as calls:
        ops.rms_norm(torch.ones(4, 40, device=npu), torch.ones(40, device=npu))
    assert [call.launches for call in calls] == [1]


def test_nothing_is_watched_without_a_record(npu):
    modes = []
    with intercept(lambda call: modes.append(_get_current_dispatch_mode())):
        ops.rms_norm(torch.ones(4, 40, device=npu))
    assert modes == [None]


@pytest.mark.parametrize("rows", [1, 5])
def test_the_fake_allocates_nothing_and_the_result_is_the_kernels_own(rows, npu):
    seen, made = [], []

    def fake(x):
        seen.append(x.device.type)
        return x.new_empty(x.shape)

    def wrapper(x):
        made.append(torch.empty_strided((rows, 8), (8 if rows > 1 else 99, 1), device=x.device))
        return made[-1]

    schema = f"costs::fresh{rows}(Tensor x) -> Tensor"
    op = pypto_ops.define_op(schema, reference=torch.clone, fake=fake, npu=wrapper)
    results = [op(torch.ones(rows, 8, device=npu)) for _ in range(2)]
    assert seen == ["meta"]
    assert [t.data_ptr() for t in results] == [t.data_ptr() for t in made]
    assert results[0].stride() == (8, 1)


def test_a_remembered_check_does_not_pass_another_value(npu):
    x = torch.zeros(0, dtype=torch.float16, device=npu)
    assert ops.masked_fill(x, x > 0, torch.tensor(1.0)).device == x.device
    with pytest.raises(RuntimeError, match="value cannot be converted"):
        ops.masked_fill(x, x > 0, torch.tensor(1e9))
