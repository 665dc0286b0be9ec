import pytest
import torch

import pypto_ops
from pypto_ops.core.maker import Maker
from pypto_ops.npu.launch import capture
from pypto_ops.ops.products.lora_linear import make_adapter, reference
from pypto_ops.ops.products.quantized_linear import make_weight
from pypto_ops.sim._hollow import hollow
from pypto_ops.testing.compare import assert_computes, same_bits
from pypto_ops.testing.maker import copy_to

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


@pytest.mark.slow
def test_several_steps_and_tiles_on_the_npu(npu):
    """The adapter's gradients are carried to a ragged last step."""
    args = layer(BF16, 600, 1064, 275, 20)
    with pypto_ops.record() as calls:
        actual = step(lora_linear, *copy_to(args, npu))
    assert [(call.fallback, call.launches) for call in calls] == [(None, 2)] * 2
    assert_computes(actual, lambda *at: step(reference, *at), args)


@pytest.mark.slow
def test_an_input_without_a_gradient_on_the_npu(npu):
    args = layer(FP32, 5, 9, 5, 3, drops=False)

    def of_adapter(function, x, weight, a, b, *rest):
        out = function(x, weight, a.requires_grad_(), b.requires_grad_(), *rest)
        return torch.autograd.grad(out.square().sum(), (a, b))

    with pypto_ops.record() as calls:
        actual = of_adapter(lora_linear, *copy_to(args, npu))
    assert [(call.fallback, call.launches) for call in calls] == [(None, 2), (None, 1)]
    assert_computes(actual, lambda *at: of_adapter(reference, *at), args)


def test_a_real_layer_fits_a_card(npu, fits_a_card):
    x, weight = (torch.empty(rows, 1024, dtype=BF16, device=npu) for rows in (1100, 3072))
    a, b = torch.empty(64, 1024, device=npu), torch.empty(3072, 64, device=npu)
    with hollow(), capture() as calls:
        step(lora_linear, x, weight, a, b, None, 2.0, torch.empty_like(x, dtype=torch.bool))
    assert len(calls) == 2
    fits_a_card(*calls)
