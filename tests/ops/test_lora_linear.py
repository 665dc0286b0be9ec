import pytest
import torch

from pypto_ops.core.maker import Maker
from pypto_ops.ops.lora_linear import make_adapter, reference
from pypto_ops.ops.quantized_linear import make_weight
from pypto_ops.testing.compare import assert_computes, same_bits

lora_linear = torch.ops.pypto.lora_linear
FP32, BF16 = torch.float32, torch.bfloat16


def step(function, x, weight, a, b, *rest):
    leaves = [each.requires_grad_() for each in (x, a, b)]
    out = function(x, weight, a, b, *rest)
    grad = torch.arange(out.numel()).sin().view(out.shape).bfloat16().to(out)
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


def layer(dtype, tokens, size, features, rank, is_quantized=False, drops=True):
    make = Maker(dtype)
    x, adapter = make(tokens, size), make_adapter(make, size, features, rank)
    weight, *stored = make(features, size), None, None
    if is_quantized:
        weight, *stored = make_weight(make, features, size // 8, 8, bits=4, packed=True)
    keep = make(tokens, size, dtype=torch.bool) if drops else None
    return x, weight, *adapter, make(features), 0.3, keep, *stored, 4, False


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [(1, 8, 1, 1), (3, 40, 139, 17), (70, 2104, 33, 4), (300, 72, 531, 70), (900, 24, 20, 8)],
)
def test_every_routine_and_ragged_edge(product_path, dtype, is_quantized, sizes):
    args = layer(dtype, *sizes, is_quantized)
    assert_computes(step(lora_linear, *args), lambda *at: step(reference, *at), args)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_on_the_librarys_products(matrix_units, is_quantized):
    args = layer(BF16, 300, 64, 100, 8, is_quantized)
    assert_computes(step(lora_linear, *args), lambda *at: step(reference, *at), args)


def test_no_bit_depends_on_the_threads(with_threads):
    args = layer(FP32, 200, 264, 300, 8)
    one, many = (with_threads(n, lambda: step(lora_linear, *args)) for n in (1, 5))
    assert all(map(same_bits, one, many))


@pytest.mark.parametrize("tokens", [2, 300])
def test_a_new_adapter_changes_no_bit(tokens):
    x, weight, a, b, bias, *_ = layer(BF16, tokens, 64, 100, 8)
    expected = torch.ops.pypto.linear(x, weight, bias)
    assert torch.equal(lora_linear(x, weight, a, b * 0, bias), expected)


def test_the_backward_keeps_only_the_arguments():
    x, weight, a, b, *rest = layer(BF16, 50, 64, 100, 8)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        lora_linear(x.requires_grad_(), weight, a.requires_grad_(), b.requires_grad_(), *rest)
    given = {each.data_ptr() for each in (x, weight, a, b, *rest) if torch.is_tensor(each)}
    assert {each.data_ptr() for each in saved} == given
