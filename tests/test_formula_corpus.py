"""`patch` and the compile backend find the same formulas, users' own ops among them."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pypto_ops
from pypto_ops.compile.backend import finders_for
from pypto_ops.compile.rewrite import rewrite

from .patching.conftest import Calls

SOURCE = """
import math, torch
import torch.nn.functional as F

def turn(t):
    half = t.size(-1) // 2
    return torch.cat([-t[..., half:], t[..., :half]], dim=-1)

def norm(t, w):
    return w * (t * (t.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())

class Layer(torch.nn.Module):
    def forward(self, x, y, z, w):
        {}
"""
MEAN = "x.pow(2).mean(-1, keepdim=True)"
WIDE = "h = x.float(); u = h * torch.rsqrt((h * h).mean(dim=-1, keepdim=True) + 1e-5)"
GROUPS = WIDE.replace("x.float()", "x.float().unflatten(-1, (-1, 4))")
APART = "torch.sigmoid(y).unflatten(-1, (2, 4)) * x.unflatten(-1, (2, 4))"
CORPUS = [
    (f"return w * x * ({MEAN} + 1e-6) ** -0.5", "rms_norm"),
    (f"return x / torch.sqrt(1e-6 + {MEAN})", "rms_norm"),
    ("return x * (x.square().mean((-1,), True) + 1e-6).rsqrt() * w", "rms_norm"),
    (f"{WIDE}; return w * u.type_as(x)", "rms_norm"),
    (f"{WIDE}; return (u * w.float()).to(x.dtype)", "rms_norm"),
    (f"{WIDE}; return ((1.0 + w.to(torch.float32)) * u).type(x.dtype)", "rms_norm"),
    ("return (x - y) * torch.rsqrt((x - y).pow(2).mean(-1, True) + 1e-6)", "rms_norm"),
    ("return F.rms_norm(x, (8,), w)", "rms_norm"),
    ("return F.rms_norm(x, [8], eps=0.1)", "rms_norm"),
    (f"return x * torch.rsqrt({MEAN.replace('-1', '-2')} + 1e-6)", ""),
    (f"return x * torch.rsqrt({MEAN.replace('x', 'y')} + 1e-6)", ""),
    (f"return x / ({MEAN}.sqrt() + 1e-6)", ""),
    (f"return x * ({MEAN} + 1e-6) ** -0.51", ""),
    (f"v = {MEAN}; return x * torch.rsqrt(v + 1e-6) + v", ""),
    ("h = x + y; return h - norm(h, w)", "add_rms_norm"),
    (f"{WIDE}; return (w * u.to(x.dtype) * F.silu(y.float())).to(x.dtype)", "gated_rms_norm"),
    ("return x * y + turn(x) * z", "rope"),
    ("a, b = x.chunk(2, dim=-1); return z * torch.concat((-b, a), -1) + y * x", "rope"),
    ("return x * y + torch.stack((-x[..., 1::2], x[..., 0::2]), dim=-1).flatten(-2) * z", "rope"),
    ("a, b = x.chunk(2, -1); c, s = y.chunk(2, -1); "
     "return torch.cat((a * c - b * s, b * c + a * s), -1)", "rope"),
    ("return x * y - turn(x) * z", ""),
    ("return x * w + turn(y) * z", ""),
    ("return x * y[..., :1] + turn(x) * z[..., :1]", ""),
    ("c, s = z[:, 0].unsqueeze(1), z[:, 1].unsqueeze(1); q, k = norm(x, w), norm(y, w); "
     "return q * c + turn(q) * s, k * c + turn(k) * s", "qk_norm_rope"),
    ("return F.silu(x) * y", "swiglu"),
    ("return y.mul(torch.sigmoid(x) * x)", "swiglu"),
    ("return F.silu(x) * w", "swiglu"),
    ("return F.silu(x.clamp(max=0.5)) * torch.clamp(y, min=-0.5, max=0.5)", "swiglu"),
    ("return F.silu(w) * y", ""),
    ("return x * torch.sigmoid(z) * y", ""),
    ("a = F.silu(x); return a * y - a", ""),
    ("a = F.silu(x); x.mul_(2); return a * y", ""),
    ("return F.gelu(x) * y", "geglu"),
    ("return y * F.gelu(x, approximate='tanh')", "geglu"),
    ("return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) * y",
     "geglu"),
    ("return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x**3))) * y", ""),
    ("return y[..., 0].unsqueeze(-1) * x[:, :, 0].unsqueeze(-2) + z[..., :4].mT @ x", "mhc_post"),
    (f"{GROUPS}; return (u.flatten(-2) * (1 + w.float())).type_as(x)", "rms_norm"),
    (f"{WIDE}; return (w * u.to(x.dtype) * y.float().sigmoid()).to(x.dtype)", "gated_rms_norm"),
    (f"return ({APART}).mean(dim=-2)", "mix_streams"),
    (f"return ({APART}).mean(dim=-1)", ""),
    (f"return ({APART.replace('x.', 'w.')}).mean(dim=-2)", ""),
    ("return (y[..., :2].unsqueeze(-1) * z[..., :4].unsqueeze(-2)).flatten(-2) + x",
     "inject_streams"),
    ("return (y[..., :2].unsqueeze(-1) * z[..., :4].unsqueeze(-2)).flatten(-2) + w", ""),
    ("return F.linear(x, y[0, 0], bias=w[:4])", "linear"),
    # A user's ops.
    ("return x / (torch.abs(x) + 1.0)", "softsign"),
    ("return x / (2 + x.abs())", ""),
    ("return y / (1 + x.abs())", ""),
    ("return F.softplus(x).tanh() * 0.25", "scaled_mish"),
    ("return F.softplus(x, beta=2.0).tanh() * 0.25", ""),
    ("return F.softplus(x).tanh() * y", ""),
    ("return torch.tanh(F.softplus(x)) * -1.0", ""),
]  # fmt: skip


def _scale_is_positive(x, scale):
    if scale <= 0:
        raise ValueError("scale must be positive")
    return torch.empty_like(x)


softsign = pypto_ops.define_op(
    "corpus::softsign(Tensor x) -> Tensor", reference=lambda x: x / (1 + x.abs())
)
scaled_mish = pypto_ops.define_op(
    "corpus::scaled_mish(Tensor x, float scale=1.0) -> Tensor",
    reference=lambda x, scale: F.softplus(x).tanh() * scale,
    fake=_scale_is_positive,
)
OWN = [softsign, torch.ops.corpus.scaled_mish]
SHARED = ["rms_norm", "add_rms_norm", "gated_rms_norm", "rope", "qk_norm_rope", "swiglu", "geglu"]
SHARED += ["mhc_post", "mix_streams", "inject_streams", "linear"]


class AllCalls(Calls):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "corpus":
            self.counts[func.overloadpacket.__name__] += 1
        return super().__torch_dispatch__(func, types, args, kwargs)


def by_patch(layer, inputs):
    pypto_ops.patch(layer, [*SHARED, *OWN])
    with AllCalls() as calls:
        return layer(*inputs), set(calls.counts)


def by_backend(layer, inputs):
    decisions = []

    def backend(module, _):
        decisions.extend(rewrite(module, finders_for([*SHARED, *OWN])))
        return module

    torch.compiler.reset()
    result = torch.compile(layer, backend=backend, fullgraph=True)(*inputs)
    return result, {decision.op for decision in decisions if decision.reason is None}


@pytest.mark.parametrize("engine", [by_patch, by_backend])
@pytest.mark.parametrize(("body", "op"), CORPUS, ids=range(len(CORPUS)))
def test_a_spelling_or_a_near_miss(body, op, engine, tmp_path):
    (path := tmp_path / "layer.py").write_text(SOURCE.format(body.replace("; ", "\n        ")))
    exec(compile(path.read_text(), str(path), "exec"), scope := {"__name__": __name__})
    inputs = [*(torch.randn(2, 3, 4, 8) for _ in range(3)), torch.randn(8)]
    expected = scope["Layer"]()(*copy.deepcopy(inputs))
    result, ops = engine(scope["Layer"](), inputs)
    torch.testing.assert_close(result, expected)
    assert ops == set(op.split())


class Soft(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        y = self.layer(x)
        return y / (1 + y.abs())


def test_a_users_op_is_reported_trains_and_survives_a_pickle():
    stock, x = Soft(), torch.randn(3, 8)
    report = pypto_ops.patch(model := copy.deepcopy(stock), ["all", softsign], strict=True)
    assert set(report.patched) == {("", "softsign", None), ("layer", "linear", None)}
    model = pickle.loads(pickle.dumps(model))
    assert pypto_ops.report(model) == report
    with AllCalls() as calls:
        gradients = [torch.autograd.grad(m(x).sum(), m.layer.weight) for m in (model, stock)]
    torch.testing.assert_close(*gradients)
    assert calls.counts["softsign"] == 1
    (skipped,) = pypto_ops.patch(model, scaled_mish).skipped
    assert skipped == ("", "scaled_mish", "none of its code computes the op's reference")


def test_a_users_op_leaves_calls_whose_results_it_would_change():
    class Rectified(nn.Module):
        def forward(self, x, w):
            return F.relu(x @ w), x / (1 + x.abs())

    op = pypto_ops.define_op(
        "corpus::rectified(Tensor x, Tensor w) -> Tensor", reference=lambda x, w: F.relu(x @ w)
    )
    pypto_ops.patch(model := Rectified(), [op, softsign], strict=True)
    x = torch.randn(4, 4)
    with AllCalls() as calls:
        assert model(x.T, x)[1].stride() == x.T.stride()
        with torch.autocast("cpu"):
            assert model(x, x)[0].dtype == torch.bfloat16
    assert calls.counts == {"rectified": 1, "softsign": 1}


def test_the_backend_takes_a_users_op():
    torch.compiler.reset()
    stock, x = Soft(), torch.randn(3, 8)
    compiled = torch.compile(stock, backend="pypto", options={"rewrites": [softsign]})
    with torch.no_grad(), torch.profiler.profile() as profile:
        torch.testing.assert_close(compiled(x), stock(x))
    assert "corpus::softsign" in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("schema", "reference", "why"),
    [
        ("branches(Tensor x) -> Tensor", lambda x: x * 2 if x.dim() else x * 3, "not one formula"),
        ("ignores(Tensor x, Tensor y) -> Tensor", lambda x, y: x * 2, "does not use y"),
        ("drops(Tensor x) -> Tensor", lambda x: F.dropout(x) * 2, "is random"),
        ("writes(Tensor(a!) x) -> ()", lambda x: x.zero_(), "writes to an argument"),
    ],
)
def test_an_op_that_cannot_be_looked_for_is_refused(schema, reference, why):
    op = pypto_ops.define_op(f"corpus::{schema}", reference=reference)
    with pytest.raises(ValueError, match=f"ops cannot take {op.name}, because .*{why}"):
        pypto_ops.patch(Soft(), [op])
    with pytest.raises(ValueError, match=why):
        finders_for([op])
