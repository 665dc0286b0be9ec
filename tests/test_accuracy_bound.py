"""The bound rejects wrong results at any scale, and admits every sound order of arithmetic."""

import pytest
import torch

from pypto_ops.testing.compare import assert_accurate, assert_computes, comparison_with
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.gradients import gradients
from pypto_ops.testing.maker import copy_to, samples
from pypto_ops.testing.rounding import RandomRounding
from pypto_ops.testing.values import effects

FP32, BF16, FP16, FP64 = torch.float32, torch.bfloat16, torch.float16, torch.float64
SCALES = [
    *((dtype, scale) for dtype in (FP32, BF16) for scale in (1e-30, 1e-3, 1e30)),
    *((FP16, scale) for scale in (1e-6, 1e-3, 100)),
    *((FP64, scale) for scale in (1e-250, 1e250)),
]


def product(x, weight):
    return (x @ weight,)


@pytest.mark.parametrize(("dtype", "scale"), SCALES)
@pytest.mark.parametrize("factor", [0, 0.5])
def test_zeroed_and_halved_results_fail_at_any_scale(dtype, scale, factor):
    args = (torch.randn(5, 64, dtype=FP64) * scale).to(dtype), torch.randn(64, 7).to(dtype)
    (right,) = product(*args)
    assert_computes([right], product, args)
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_computes([right * factor], product, args)
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_accurate(right * factor, right, args[0].double() @ args[1].double())


@pytest.mark.parametrize("op", [op for op in library_ops() if not op.exact], ids=lambda op: op.name)
def test_no_result_or_small_gradient_of_an_op_may_be_zeroed_or_halved(op):
    """In bf16, where the bound is widest."""
    args = samples(op, BF16)[0]
    like = effects(op, op.reference, copy_to(args, "cpu"))

    def formula(*at):
        results = effects(op, op.reference, copy_to(at, "cpu"))
        return *results, *(grad * 2**-20 for grad in gradients(op, op.reference, at, like))

    right = formula(*copy_to(args, "cpu"))
    compare = comparison_with(formula, args)
    compare(right)
    for index, tensor in enumerate(right):
        for factor in (0, 0.5) if tensor.any() else ():
            wrong = [*right[:index], (tensor * factor).to(tensor.dtype), *right[index + 1 :]]
            with pytest.raises(AssertionError, match=f"result {index}"):
                compare(wrong)


def test_the_norm_sees_small_values_beside_a_large_one():
    truth = torch.randn(4096, dtype=FP64)
    truth[0] = 200
    wrong = truth.where(truth == 200, 0).to(BF16)
    with pytest.raises(AssertionError, match="the errors have a norm of"):
        assert_accurate(wrong, truth.to(BF16), truth)


def test_the_norm_sees_a_bias_of_two_ulps():
    truth = torch.randn(4096, dtype=FP64)
    with pytest.raises(AssertionError, match="the errors have a norm of"):
        assert_accurate((truth * (1 + 2**-6)).to(BF16), truth.to(BF16), truth)


@pytest.mark.parametrize("mean", [0, 1])
def test_a_sum_may_run_in_any_order_but_not_in_less_precision(mean):
    x = torch.randn(4096, 50) + mean
    one_by_one = sum(x.unbind())
    with pytest.raises(AssertionError):  # ATen adds pairwise, so its own error is no measure.
        assert_accurate(one_by_one, x.sum(0), x.double().sum(0))
    assert_computes([one_by_one], lambda x: [x.sum(0)], (x,))
    with pytest.raises(AssertionError):
        assert_computes([x.bfloat16().float().sum(0)], lambda x: [x.sum(0)], (x,))


def test_a_product_of_fp16_operands_is_no_fp32_product():
    args = torch.randn(8, 1024), torch.randn(1024, 8)
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_computes(product(*(arg.half().float() for arg in args)), product, args)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_what_cancels_is_held_to_the_size_of_its_terms(scale):
    def formula(x):
        return [x * 3 - 3 * x]  # Eager is exact, by luck.

    x = torch.randn(100) * scale
    assert_computes([x * 3 - x - x - x], formula, (x,))
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_computes([x * 1e-4], formula, (x,))


def test_random_rounding_is_seeded_and_spares_inputs_and_choices():
    def run(x):
        with RandomRounding(0):
            return x.exp(), (x >= 1, x.t().clone(), x.where(x > 0, 0), *x.topk(2))

    x = torch.ones(20, 20)
    (first, choices), (second, _) = run(x), run(x)
    assert torch.equal(first, second)
    assert first.unique().numel() > 1
    assert all(tensor.eq(1).all() for tensor in (x, *choices[:4]))
