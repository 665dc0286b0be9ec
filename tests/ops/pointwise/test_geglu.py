import math

import pytest
import torch
from torch.testing import assert_close

from pypto_ops.core.op import OPS
from pypto_ops.testing.gradients import check_backward
from pypto_ops.testing.values import check_call

geglu = torch.ops.pypto.geglu
OP = OPS[geglu.default]
both_forms = pytest.mark.parametrize("approximate", ["none", "tanh"])


@both_forms
def test_far_from_zero_and_nan(approximate, device):
    values = torch.tensor([-1e4, -100, -13.5, -5, -1e-3, 0, 0.75, 5, 13.5, 100, 1e4])
    args = (*torch.cartesian_prod(values, values[3:8]).t().contiguous(), approximate)
    check_call(OP, args, device)
    check_backward(OP, args, device)
    gate, up = torch.tensor([[math.nan, 1], [1, math.nan]], device=device)
    assert geglu(gate, up, approximate).cpu().isnan().all()


@both_forms
def test_relative_accuracy_where_eager_pytorch_cancels(approximate, isa):
    gate = torch.linspace(-8, 8, 100_003)
    x = gate.double()
    exponent = (
        math.sqrt(8 / math.pi) * (x + 0.044715 * x**3) if approximate == "tanh" else x * x / 2
    )
    share = exponent.sigmoid() if approximate == "tanh" else torch.special.erfc(-x / 2**0.5) / 2
    # The exponent's rounding error, of up to three ulps, is the result's relative error.
    bound = torch.finfo(torch.float32).eps * (8 + 3 * exponent.abs()) * (x * share).abs()
    assert ((geglu(gate, torch.ones_like(gate), approximate) - x * share).abs() <= bound).all()
    assert_close(geglu(x, torch.ones_like(x), approximate), x * share, rtol=1e-13, atol=0)
