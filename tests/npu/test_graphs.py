"""Calls inside ``torch.npu.graph``: on an NPU, and against a stand-in."""

import pytest
import torch

from pypto_ops.core.maker import FallsBack
from pypto_ops.npu.graphs import once_per_device
from pypto_ops.npu.launch import capture
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.maker import copy_to, samples

ops = torch.ops.pypto


def test_a_replay_computes_on_new_values(backend):
    def step(y, x):
        filled = ops.masked_fill(x, x > 0, torch.tensor(-1.0))
        return ops.axpy(ops.axpy_(y, filled, 0.5), x, 2)

    y, x = torch.zeros(64, device="npu"), torch.zeros(64, device="npu")
    with backend.graph() as graph:
        out = step(y, x)
    expected_y = torch.zeros(64)
    for values in torch.randint(-8, 8, (3, 64)).float():
        x.copy_(values)
        graph.replay()
        assert torch.equal(out.cpu(), step(expected_y, values))
        assert torch.equal(y.cpu(), expected_y)


CAPTURABLE = [op for op in library_ops() if op.npu]


@pytest.mark.parametrize("op", CAPTURABLE, ids=lambda op: op.name)
def test_no_host_wrapper_waits_for_the_device_or_copies_from_the_host(op, stand_in):
    every = [copy_to(args, "npu") for args in samples(op, op.dtypes[0])]
    with capture() as calls, stand_in.graph():
        for args in every:
            is_packed = any(args[i] is not None for i in op.read_on_host)
            if not isinstance(args, FallsBack) and not is_packed:
                op(*args)
    assert calls


@pytest.mark.parametrize("op", [op for op in CAPTURABLE if op.read_on_host], ids=lambda op: op.name)
def test_a_capture_refuses_offsets(op, stand_in):
    (at,) = op.read_on_host
    args = next(args for args in samples(op, op.dtypes[0]) if args[at] is not None)
    moved = [*copy_to(args[:at], "npu"), args[at]]
    with pytest.raises(RuntimeError, match="offsets are read on the host"), stand_in.graph():
        op(*moved)


def test_a_table_made_in_a_capture_is_not_kept(backend):
    table = once_per_device(lambda device: torch.arange(4.0, device=device))
    device = torch.device("npu", 0)
    with backend.graph() as graph:
        captured = table(device)
    assert table(device).tolist() == [0, 1, 2, 3]
    assert table(device) is table(device)
    graph.replay()
    assert captured.tolist() == [0, 1, 2, 3]


def test_the_stand_in_refuses_what_a_capture_would(stand_in):
    x = torch.ones(3, device="npu")
    for forbidden in (lambda: x[0].item(), x.cpu, lambda: torch.ones(3).to("npu")):
        with pytest.raises(AssertionError, match="during a capture"), stand_in.graph():
            forbidden()
