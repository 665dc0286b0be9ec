"""`explain` tells what the backend does, and at which line."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from pypto_ops import explain

from . import programs


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + max(index for index, line in enumerate(lines) if text in line)


def two_graphs(x, *, scale):
    mixed = programs.sinkhorn(x) + programs.sinkhorn(-x)
    torch._dynamo.graph_break()
    active = F.silu(mixed)
    return active * x, active, x + scale * mixed


def test_names_the_rule_the_line_and_the_reason():
    found = explain(two_graphs, torch.randn(2, 4, 4), scale=2)
    where = ("sinkhorn", programs.__file__, line_of(programs.sinkhorn, "dim=-2"), None)
    assert [(f.rule, f.file, f.line, f.reason) for f in found.rewritten] == [where] * 2
    last = line_of(two_graphs, "return")
    assert [(f.rule, f.line) for f in found.left] == [("swiglu", last), ("axpy", last)]
    text = str(found).replace(f"{programs.__file__}:{where[2]}", "THERE")
    assert_expected_inline(
        text.replace(f"{__file__}:{last}", "HERE"),
        """\
Rewritten:
  sinkhorn x2 at THERE
      c = c / (c.sum(dim=-2, keepdim=True) + eps)
Left as it is:
  swiglu at HERE (an intermediate value is used elsewhere)
      return active * x, active, x + scale * mixed
  axpy at HERE (Inductor fuses it at least as well on the CPU)
      return active * x, active, x + scale * mixed""",
    )


def test_takes_a_module():
    with torch.no_grad():
        found = explain(torch.nn.Sequential(torch.nn.Linear(512, 512)), torch.randn(1, 512))
    assert [occurrence.rule for occurrence in found.rewritten] == ["linear"]


def test_calls_the_function_once_each_time_without_using_up_its_recompiles():
    def count(x):
        return programs.sinkhorn(x.add_(1))

    x = torch.zeros(2, 2)
    with torch._dynamo.config.patch(recompile_limit=1):
        assert [len(explain(count, x).rewritten) for _ in range(3)] == [1] * 3
    assert x.tolist() == [[3, 3], [3, 3]]


def test_nothing_found():
    assert str(explain(lambda x: x.sin(), torch.ones(2))) == "Nothing to rewrite."


def test_refuses_what_cannot_be_called():
    with pytest.raises(TypeError, match="fn must be"):
        explain(torch.ones(2))
