import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pypto_ops
from pypto_ops.nn import HyperConnection

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "train_mhc.py")


def test_the_example_learns_as_plain_pytorch_does(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "--steps", "30"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    rows = [line.split()[1:] for line in capsys.readouterr().out.splitlines()[1:-1]]
    ours, plain = torch.tensor([list(map(float, row)) for row in rows]).T
    assert_close(ours, plain, rtol=0, atol=1e-3)
    assert ours[-1] < ours[0] / 2


@pytest.mark.slow_when(device="npu")
def test_results_and_gradients_are_those_of_plain_pytorch(device):
    def run(module, streams):
        result = module(streams.requires_grad_())
        grads = torch.autograd.grad(result.sin().sum(), [streams, *module.parameters()])
        return [tensor.cpu() for tensor in (result, *grads)]

    ours = HyperConnection(nn.Linear(8, 8), 8, num_iters=3, eps=1e-2, norm_eps=0.1)
    plain = runpy.run_path(EXAMPLE)["PlainHyperConnection"](
        nn.Linear(8, 8), 8, num_iters=3, eps=1e-2, norm_eps=0.1
    )
    nn.init.normal_(ours.scale)
    plain.load_state_dict(ours.state_dict())
    streams = torch.randn(2, 3, 4, 8)
    with pypto_ops.record() as calls:
        assert_close(run(ours.to(device), streams.to(device)), run(plain, streams))
    step = ["mhc_pre", "mhc_post", "_mhc_post_backward", "_mhc_pre_backward"] * (device != "cpu")
    assert [(call.op, call.fallback) for call in calls] == [(op, None) for op in step]


@pytest.mark.parametrize("num_streams", [2, 4, 7])
def test_it_starts_close_to_a_residual_connection(num_streams):
    block, x = nn.Linear(32, 32), torch.randn(5, 1, 32)
    streams = HyperConnection(block, 32, num_streams)(x.expand(5, num_streams, 32))
    assert_close(streams, (x + block(x)).expand_as(streams), rtol=0, atol=0.05)
    assert not torch.equal(streams[:, 0], streams[:, 1])


def test_further_arguments_reach_the_block():
    class Scale(nn.Module):
        def forward(self, x, factor, *, offset):
            return x * factor + offset

    layer, streams = HyperConnection(Scale(), 8), torch.randn(3, 4, 8)
    difference = layer(streams, 0, offset=1) - layer(streams, 0, offset=0)
    assert_close(difference, torch.ones_like(streams), rtol=0, atol=0.05)


def test_streams_keep_their_dtype_under_autocast():
    layer, streams = HyperConnection(nn.Linear(8, 8), 8), torch.randn(3, 4, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = layer(streams)
    exact = layer(streams)
    assert_close(mixed, exact, rtol=0, atol=0.02)
    grads = [torch.autograd.grad(result.sum(), streams) for result in (mixed, exact)]
    assert_close(*grads, rtol=0, atol=0.02)


def test_it_traces_as_one_graph():
    layer, streams = HyperConnection(nn.Linear(8, 8), 8), torch.randn(3, 4, 8)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_close(compiled(streams), layer(streams))


@pytest.mark.parametrize(
    ("error", "name", "call"),
    [
        (ValueError, "hidden_size", lambda: HyperConnection(nn.Identity(), 0)),
        (ValueError, "num_streams", lambda: HyperConnection(nn.Identity(), 8, 1)),
        (ValueError, "num_streams", lambda: HyperConnection(nn.Identity(), 8, 33)),
        (ValueError, "streams", lambda: HyperConnection(nn.Identity(), 8)(torch.ones(3, 8))),
        (TypeError, "block", lambda: HyperConnection(nn.GRU(8, 8), 8)(torch.ones(3, 4, 8))),
        (ValueError, "block", lambda: HyperConnection(nn.Linear(8, 7), 8)(torch.ones(3, 4, 8))),
    ],
)
def test_bad_input_is_named(error, name, call):
    with pytest.raises(error, match=f"^{name} must"):
        call()
