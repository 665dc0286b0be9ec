"""A user's op whose reference is the code of one of torch's own layers."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pypto_ops

SPELLINGS = {
    "last": lambda x, w, b, eps: F.layer_norm(x, x.shape[-1:], w, b, eps),
    "size": lambda x, w, b, eps: F.layer_norm(x, (x.size(-1),), weight=w, bias=b, eps=eps),
    "weights": lambda x, w, b, eps: F.layer_norm(x, w.shape, w, b, eps),
}
OPS = {
    name: pypto_ops.define_op(
        f"own_layers::{name}(Tensor x, Tensor w, Tensor b, float eps) -> Tensor", reference=spelling
    )
    for name, spelling in SPELLINGS.items()
}


class Block(nn.Module):
    def __init__(self, shape=8, **options):
        super().__init__()
        self.norm = nn.LayerNorm(shape, **options)
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        return self.norm(x + 1)


def calls_of(model, x):
    """How often one of these ops runs, once the result is known to be stock's."""
    expected = Block.forward(model, x)
    with torch.profiler.profile() as profiler:
        actual = model(x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    events = (e for e in profiler.events() if e.name.startswith("own_layers::"))
    return sum(event.cpu_parent is None for event in events)


@pytest.fixture
def x():
    return torch.randn(3, 2, 8)


@pytest.mark.parametrize("name", OPS)
def test_it_is_found_however_the_shape_is_spelled(name, x):
    model = Block()
    assert [entry.op for entry in pypto_ops.patch(model, OPS[name], strict=True).patched] == [name]
    assert type(model.norm) is nn.LayerNorm
    assert calls_of(model, x) == calls_of(pickle.loads(pickle.dumps(model)), x) == 1
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize("options", [{"shape": (2, 8)}, {"bias": False}, {"elementwise_affine": 0}])
def test_a_layer_that_the_op_cannot_compute_runs_as_stock(options, x):
    model = Block(**options)
    pypto_ops.patch(model, OPS["last"])
    assert calls_of(model, x) == 0


@pytest.mark.parametrize(
    ("change", "calls"),
    [
        (lambda model: setattr(model.norm, "eps", 0.5), 1),
        (lambda model: model.norm.register_forward_hook(lambda _, args, out: -out), 0),
        (lambda model: setattr(model.norm, "forward", torch.sin), 0),
        (lambda model: setattr(model, "norm", nn.RMSNorm(8)), 0),
    ],
)
def test_later_changes_count(change, calls, x):
    model = Block()
    pypto_ops.patch(model, OPS["last"])
    change(model)
    assert calls_of(model, x) == calls


def test_an_op_is_added_to_an_npus_defaults(npu, x):
    model = nn.Sequential(Block(), nn.RMSNorm(8)).to(npu)
    report = pypto_ops.patch(model, ["default", OPS["last"]])
    with pypto_ops.record() as calls:
        model(x.to(npu))
    assert [call.op for call in calls] == ["last"]
    assert "last" in [entry.op for entry in report.patched]
    with pytest.raises(ValueError, match="only your own ops"):
        pypto_ops.patch(model, ["default", "rms_norm"])


@pytest.mark.slow
def test_the_compile_backend_finds_it_too(x):
    model = Block()
    compiled = torch.compile(model, backend="pypto", options={"rewrites": [OPS["last"]]})
    with torch.no_grad():
        compiled(x)
        with torch.profiler.profile() as profiler:
            torch.testing.assert_close(compiled(x), model(x))
    assert "own_layers::last" in [event.name for event in profiler.events()]
