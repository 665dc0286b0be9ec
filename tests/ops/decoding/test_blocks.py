"""What the contract's samples leave out: int8 inputs after a norm, and overlap with the caches."""

import pytest
import torch

from pypto_ops.core.maker import Maker
from pypto_ops.core.op import OPS
from pypto_ops.ops.decoding import _blocks as blocks
from pypto_ops.testing.maker import copy_to, samples

ops = torch.ops.pypto
DTYPES = [torch.float32, torch.bfloat16]


def w8a8(x, projection):
    return ops.quantized_linear(x, *projection, 8, True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_mlp_rounds_the_inputs_of_its_quantised_products_only(dtype):
    make = Maker(dtype)
    x, norm = make(3, 70), make(70)
    gate, down = blocks.make_int8(make, 90, 70), blocks.make_int8(make, 70, 90)
    up = blocks.make_plain(make, 90, 70)
    normed = ops.rms_norm(x, norm)
    product = w8a8(ops.swiglu(w8a8(normed, gate), ops.linear(normed, up.weight)), down)
    out = ops.mlp_block(x, norm, *gate, *up, *down, quantize_input=True)
    # The parts round the product before the sum, and each rounds the sum.
    bound = torch.finfo(dtype).eps * (product.abs() + (x + product).abs())
    assert ((out - (x + product)).abs() <= bound).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_qkv_with_int8_inputs_is_the_single_ops(dtype):
    make = Maker(dtype)
    x, norm, (cos, sin) = make(2, 1, 70), make(70), make(2, 2, 1, 16)
    q, k, v = (blocks.make_int8(make, 32, 70) for _ in range(3))
    keys, values = make(2, 2, 2, 3, 16)
    query, _ = ops.qkv_block(x, norm, *q, *k, *v, cos, sin, keys, values, 2, quantize_input=True)
    parts = [w8a8(ops.rms_norm(x, norm), p).view(2, 2, 1, 16) for p in (q, k, v)]
    assert torch.equal(query, ops.rope(parts[0], cos[:, None], sin[:, None]))
    assert torch.equal(keys[:, :, 2:], ops.rope(parts[1], cos[:, None], sin[:, None]))
    assert torch.equal(values[:, :, 2:], parts[2])


@pytest.mark.parametrize("name", ["qkv_block", "delta_block"])
def test_inputs_may_lie_in_what_is_written(name):
    op = OPS[getattr(ops, name).default]
    sample = samples(op, torch.float32)[0]
    for written in op.mutated:
        for i, arg in enumerate(sample):
            if i in op.mutated or not torch.is_tensor(arg) or arg.numel() > sample[written].numel():
                continue
            args = list(copy_to(sample, "cpu"))
            args[i] = args[written].view(-1)[-arg.numel() :].view(arg.shape)
            apart = copy_to(tuple(args), "cpu")
            torch.testing.assert_close(op(*args), op(*apart), rtol=0, atol=0)
            assert all(torch.equal(args[each], apart[each]) for each in op.mutated)
