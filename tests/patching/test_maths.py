"""Layers are known by what they compute, however they are written; a near miss is left alone."""

import ast
import copy
import linecache
import random
import re
import runpy
from pathlib import Path

import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import pypto_ops
from pypto_ops.patching.transformers import upstream

LAYER = """
import math, torch
import torch.nn.functional as F
from torch import nn

def swap(t):
    a, b = t.chunk(2, dim=-1)
    return torch.cat([-b, a], dim=-1)

def noted(t):
    SEEN.append(t)
    return t

SEEN = []

class Swish(nn.Module):
    def forward(self, t):
        return t * torch.sigmoid(t)

class Twice(Swish):
    def __call__(self, t):
        return 2 * super().__call__(t)

def gated(a, b):
    return F.silu(a) * b

class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.g, self.tiny, self.flag = nn.Parameter(torch.randn(8)), 0.1, True
        self.f, self.h = nn.Linear(8, 8), nn.Linear(8, 8)
        self.swish, self.gelu, self.twice, self.act = Swish(), nn.GELU("tanh"), Twice(), gated
        self.clip, self.overwrite = nn.Hardtanh(inplace=True), nn.SiLU(inplace=True)
        self.norm, self.kept = nn.RMSNorm(8), nn.Buffer(torch.randn(2, 3, 5, 8))
        self.parts = [nn.ModuleDict(dict(rms_norm=nn.RMSNorm(8), gelu=nn.GELU()))]

    def unit(self, t):
        return t * (t.square().mean(dim=-1, keepdim=True) + self.tiny) ** -0.5

    def forward(self, x, y, z):
        {}
"""
UNIT = "x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.tiny)"
CASES = [
    (f"return self.g * ({UNIT})", "rms_norm"),
    ("return self.g * x / torch.sqrt(1e-3 + torch.mean(x * x, -1, True))", "rms_norm"),
    ("return (self.unit(x.float()) * (self.g.float() + 1)).to(dtype=x.dtype)", "rms_norm"),
    ("u = self.unit(x.float()).type_as(x)\nif self.flag: u = u * self.g\nreturn u", "rms_norm"),
    ("return self.norm(x)", "rms_norm"),
    ("x = y + x\nreturn self.f(self.unit(x) * self.g) + x", "add_rms_norm"),
    ("x = y + x\nreturn self.unit(x) * self.g - self.unit(x) * self.f.bias", "rms_norm"),
    ("return gated(x, y) if self.act is gated else z", "swiglu"),
    ("a = F.silu(self.f(x))\nb = self.h(x)\nreturn b * a", "swiglu"),
    ("a, b = self.f(x).chunk(2, -1)\nreturn self.swish(a).mul(b)", "swiglu"),
    ("for _ in range(2):\n    x += self.swish(y) * z\nreturn x", "swiglu"),
    ("a = F.silu(x)\nfor _ in range(2):\n    y = a * y\n    a = F.silu(y) * z\nreturn a", "swiglu"),
    ("return self.gelu(self.f(x)) * self.h(x)", "geglu"),
    ("return F.gelu(x) * y", "geglu"),
    ("a = F.gelu(x)\nreturn (z if self.f is None else a) * y", "geglu"),
    ("u = math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))\n"
     "return y * (0.5 * x * (1.0 + torch.tanh(u)))", "geglu"),
    ("return swap(x) * z + y * x", "rope"),
    ("u = x[..., :4] * y[..., :4] + swap(x[..., :4]) * z[..., :4]\n"
     "return torch.cat((u, x[..., 4:]), -1)", "rope"),
    ("return F.scaled_dot_product_attention(x, y, z, is_causal=True).view(2, -1)", "attention"),
    # The maths is ours, but not for these operands.
    ("return F.silu(x[:1]) * y", None),
    ("a = F.silu(x[:1])\nreturn (a if self.flag else z) * y", None),
    ("return x[:1] * y + swap(x[:1]) * z", None),
    ("return x * y[..., :1] + swap(x) * z[..., :1]", None),
    ("x, y, z = x[..., :7], y[..., :7], z[..., :7]\nreturn x * y + swap(x) * z", None),
    ("return F.scaled_dot_product_attention(x[0], y[0], z[0])", None),
    # Near misses, some of which no numerical probe would notice.
    (f"return {UNIT.replace('-1', '-2')}", None),
    (f"return {UNIT.replace('x.pow', 'y.pow')}", None),
    (f"return {UNIT.replace('pow(2)', 'pow(2).clamp(max=1e30)')}", None),
    ("return x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-12)", None),
    ("return x * torch.sigmoid(1.000001 * x) * y", None),
    ("return x * torch.sigmoid(z) * y", None),
    ("return F.silu(x, inplace=True) * y + x", None),
    ("return x * y - swap(x) * z", None),
    ("return x * y + swap(z) * z", None),
    ("return x * y + swap(noted(x)) * z", None),
    ("return self.twice(x) * y", None),
    ("return self.parts[0].rms_norm(x) + self.parts[0].gelu(x) * y", None),
    # Other code sees a value inside the formula.
    ("a = F.silu(x)\nb = a * y\nreturn b + sum(a for _ in range(2))", None),
    ("a = F.silu(x)\nreturn a * y + a", None),
    ("a = F.silu(x)\nb = a * y\nself.a = a\nreturn b", None),
    ("a = F.silu(x)\nb = a * y\nif self.flag: b = b - a\nreturn b", None),
    # A name means something else in a scope of its own.
    ("return [gated(x, y) for gated in [torch.add]][0]", None),
    ("return (lambda swap: swap(x) * z + y * x)(torch.neg)", None),
    ("self = self.parts[0]\nreturn self.gelu(x) * y", None),
    # Something changes a tensor on the way.
    ("a = F.silu(x)\nx.mul_(2)\nreturn a * y", None),
    ("a = F.silu(x)\nb = x[0].mul_(2)\nreturn a * y", None),
    ("a = F.silu(x)\nx[0] = 1\nreturn a * y", None),
    ("return F.silu(x) * self.clip(x)", None),
    ("return F.silu(x) * self.overwrite(x)", None),
    ("return F.silu(x) * self.clip(x.data)", None),
    ("return F.silu(x[0]) * self.clip(x)[1]", None),
    ("return F.silu(x.view(-1)) * self.clip(x).view(-1)", None),
    ("return F.silu(self.kept) * self.clip(self.kept)", None),
    ("a = F.silu(x)\nb = self.clip(a)\nreturn a * y", None),
    ("a = F.silu(x)\nb = torch.add(y, z, out=x)\nreturn a * y", None),
]  # fmt: skip


def layer_with(body, tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(LAYER.format(body.replace("\n", "\n        ")))
    scope = {"__name__": "mine"}
    exec(compile(path.read_text(), str(path), "exec"), scope)
    return scope["Mine"]()


@pytest.mark.parametrize(("body", "op"), CASES, ids=range(len(CASES)))
def test_a_class_of_the_users_own(body, op, tmp_path, calls, close):
    stock = layer_with(body, tmp_path)
    layer, inputs = copy.deepcopy(stock), torch.randn(3, 2, 3, 5, 8)
    report = pypto_ops.patch(layer)
    close(layer(*inputs.clone()), stock(*inputs.clone()))
    expected = set((op or "").split())
    assert calls(layer, *inputs).keys() - {"linear"} == expected
    assert expected <= {entry.op for entry in report.patched}


def test_a_child_that_is_taken_away(tmp_path):
    layer = layer_with("if self.swish:\n    x = self.swish(x) * y\nreturn x", tmp_path)
    pypto_ops.patch(layer)
    layer.swish = None
    assert layer(x := torch.randn(8), x, x) is x
    assert not {entry.op for entry in pypto_ops.report(layer).patched} & {"swiglu"}


def test_other_uses_of_the_table_of_attention_functions(tmp_path):
    layer = layer_with('return TABLE.get("sdpa"), "sdpa" in TABLE', tmp_path)
    type(layer).forward.__globals__["TABLE"] = ALL_ATTENTION_FUNCTIONS
    pypto_ops.patch(layer)
    assert layer(0, 0, 0) == (ALL_ATTENTION_FUNCTIONS["sdpa"], True)


@pytest.mark.parametrize(
    "bodies",
    [
        ("return x[1:]", "return x[:1]"),
        ("if z:\n    x = y\n    y = z", "if z:\n    x = y\nelse:\n    y = z"),
        ("return f(g(x), h())", "return f(g(), h(x))"),
        ("a = x\nreturn self.a", "b = x\nreturn self.b"),
    ],
)
def test_a_digest_tells_these_apart(bodies, tmp_path):
    digests = set()
    for name, body in zip("ab", bodies, strict=True):
        (tmp_path / name).mkdir()
        digests.add(upstream.digest_of(type(layer_with(body, tmp_path / name)).forward))
    assert len(digests) == 2


def test_what_reading_assumed_is_checked_on_every_call(tmp_path, calls, close):
    stock = layer_with("return self.gelu(x) * y + swap(x) * z + (x * y + swap(x) * z)", tmp_path)
    layer, inputs = copy.deepcopy(stock), torch.randn(3, 2, 8)
    pypto_ops.patch(layer)
    assert calls(layer, *inputs) == {"geglu": 1, "rope": 1}
    stock.gelu.approximate = layer.gelu.approximate = "none"
    close(layer(*inputs), stock(*inputs))
    type(stock).forward.__globals__["swap"] = torch.neg
    close(layer(*inputs), stock(*inputs))
    assert "rope" in {entry.op for entry in pypto_ops.report(layer).skipped}


def test_a_class_from_a_notebook(calls, monkeypatch):
    text, scope = LAYER.format("return torch.sigmoid(x) * x * y"), {"__name__": "__main__"}
    monkeypatch.setitem(
        linecache.cache, "<cell>", (len(text), None, text.splitlines(True), "<cell>")
    )
    for statement in ast.parse(text).body:
        exec(compile(ast.Module([statement], []), "<cell>", "exec"), scope)
    layer = scope["Mine"]()
    pypto_ops.patch(layer)
    assert calls(layer, *torch.randn(3, 2, 8)) == {"swiglu": 1}


@pytest.fixture(scope="module")
def sweep():
    return runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "sweep_models.py"))


USUAL = {"linear", "rms_norm", "add_rms_norm", "attention", "swiglu", "rope"}
FUSED = USUAL - {"rope"} | {"qk_norm_rope"}
PROMISED = {
    **dict.fromkeys(("qwen2_moe", "qwen2_5_vl", "mistral", "mixtral", "glm4", "glm4_moe"), USUAL),
    **dict.fromkeys(("deepseek_v3", "phi3"), USUAL),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), FUSED),
    "gemma3_text": FUSED - {"swiglu"} | {"geglu"},
    "gpt_oss": USUAL | {"moe_experts", "moe_route"},
}


@pytest.mark.slow_unless(model_type=list(PROMISED)[::4])
@pytest.mark.parametrize("model_type", PROMISED)
def test_a_family_gets_its_ops_and_keeps_its_answers(model_type, sweep):
    outcome = sweep["compare"](*sweep["build"](model_type))
    assert not outcome.different
    assert not outcome.untried
    assert set(outcome.ops) >= PROMISED[model_type] - (
        {"swiglu"} if "moe_experts" in outcome.ops else set()
    )


@pytest.mark.slow
def test_a_sample_of_the_model_table(sweep):
    table = sweep["PAGE"].read_text().partition("|---|---|\n")[2]
    rows = [line.split("|")[1:3] for line in table.splitlines() if line.startswith("|")]
    listed = {name.strip(" †"): ops for ops, names in rows for name in names.split(",")}
    for name in random.Random(0).sample(sorted(listed.keys() & sweep["CLASSES"].keys()), 5):
        outcome = sweep["compare"](*sweep["build"](name))
        assert not outcome.different, name
        assert set(outcome.ops) >= set(re.findall("`(.*?)`", listed[name])) - {"swiglu"}, name
