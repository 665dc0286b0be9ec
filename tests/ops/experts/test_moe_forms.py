"""Quantised experts, gpt-oss's, those of several ranks, and routing by groups."""

import math

import pytest
import torch
from transformers import DeepseekV2Config, DeepseekV3Config, GptOssConfig
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from pypto_ops.core.maker import Maker
from pypto_ops.core.op import OPS
from pypto_ops.ops.decoding import _blocks as blocks
from pypto_ops.ops.experts._experts import Mixture
from pypto_ops.ops.experts.moe_experts import make_gpt_oss, make_layer, make_mixture
from pypto_ops.testing.compare import same_bits
from pypto_ops.testing.gradients import gradients
from pypto_ops.testing.values import check_call

ops = torch.ops.pypto
EXPERTS, ROUTE = OPS[ops.moe_experts.default], OPS[ops.moe_route.default]


FORMS = {
    "W8A8": (blocks.make_int8, True),
    "static W8A8": (blocks.make_static_int8, True),
    "W8A16": (blocks.make_int8, False),
    "W4A16": (blocks.make_int4, False),
    "FP8": (blocks.make_fp8, False),
}


def quantised(name, tokens, dtype=torch.float32):
    form, rounds = FORMS[name]
    sizes = {"count": 3, "hidden": 192, "inner": 128}
    return make_mixture(Maker(dtype), form, tokens, **sizes, quantize_input=rounds)


def by_expert(x, experts, weights, *args):
    """The same layer on `quantized_linear`."""
    mixture, out = Mixture(*args), torch.zeros_like(x)

    def product(layer, rows):
        options = layer.bits(rows.shape[-1]), mixture.quantize_input, layer.input_scale
        return ops.quantized_linear(rows, *layer, *options)

    for expert, layers in enumerate(zip(*(s.by_expert() for s in mixture.stacks), strict=True)):
        tokens, slots = (experts == expert).nonzero().T
        hidden = ops.swiglu(*product(layers[0], x[tokens]).chunk(2, -1))
        out = out.index_add(0, tokens, weights[tokens, slots, None] * product(layers[1], hidden))
    return out


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("name", FORMS)
def test_quantised_experts_are_quantised_linear_layers(product_path, name, tokens):
    x, experts, weights, *rest = quantised(name, tokens)
    grad, leaves = torch.randn_like(x), (x.requires_grad_(), weights.requires_grad_())
    results = (function(x, experts, weights, *rest) for function in (EXPERTS, by_expert))
    actual, expected = ((out, *torch.autograd.grad(out, leaves, grad)) for out in results)
    for ours, theirs in zip(actual, expected, strict=True):
        # Both add up the same 192 terms or fewer, in different orders.
        bound = 192 * torch.finfo(torch.float32).eps * theirs.abs().max().item()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=bound)


@pytest.mark.parametrize("name", FORMS)
def test_training_over_quantised_experts_expands_none(name, largest_allocation):
    x, *rest = quantised(name, 2)
    x.requires_grad_()
    assert largest_allocation(lambda: EXPERTS(x, *rest).sum().backward()) < rest[3][0].nbytes
    assert x.grad.any()


def test_autocast_leaves_fp8_experts_as_they_are():
    x, *rest = quantised("FP8", 3)
    with torch.autocast("cpu", torch.bfloat16):
        actual = EXPERTS(x, *rest)
    assert same_bits(actual, EXPERTS(x.bfloat16(), *rest))


def test_gpt_oss_experts_are_those_of_transformers(isa):
    x, experts, weights, *rest = make_gpt_oss(Maker(torch.float64), 9, hidden=40, inner=21)
    sizes = {"hidden_size": 40, "intermediate_size": 21, "num_local_experts": 5}
    stock = GptOssExperts(GptOssConfig(**sizes, swiglu_limit=1.5, experts_implementation="eager"))
    gate_up, down = Mixture(*rest).stacks
    own = {"gate_up_proj": gate_up.weight, "gate_up_proj_bias": gate_up.bias}
    own |= {"down_proj": down.weight, "down_proj_bias": down.bias}
    leaves = [tensor.requires_grad_() for tensor in (x, weights, *own.values())]
    turned = {name: each.mT if each.dim() == 3 else each for name, each in own.items()}
    expected = torch.func.functional_call(stock, turned, (x, experts, weights))
    actual, grad = EXPERTS(x, experts, weights, *rest), torch.randn_like(x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad) for y in (actual, expected)))


def test_the_ranks_results_add_up_to_the_whole():
    x, experts, weights, *stacks = make_layer(Maker(torch.float64), 20, count=6)
    total = 0
    for first in 0, 3:
        is_own = (first <= experts) & (experts < first + 3)
        own = Mixture(*(stack[first : first + 3] for stack in stacks), expert_parallel=True)
        args = x, (experts - first).where(is_own, 3), weights.where(is_own, math.nan), *own
        total = total + EXPERTS(*args)
        grads = gradients(EXPERTS, EXPERTS, args)
        assert all(grad.isfinite().all() for grad in grads)
        assert not grads[1][~is_own].any()
    torch.testing.assert_close(total, EXPERTS(x, experts, weights, *stacks))
    assert not EXPERTS(x, torch.full_like(experts, 3), weights, *own).any()
    with pytest.raises(RuntimeError, match="experts must be from 0 to 3, got 4"):
        EXPERTS(x, torch.full_like(experts, 4), weights, *own)


@pytest.mark.parametrize("version", [2, 3])
def test_routing_by_groups_is_deepseeks(isa, version):
    sizes = {"hidden_size": 32, "n_routed_experts": 160, "num_experts_per_tok": 6}
    sizes |= {"n_group": 8, "topk_group": 3, "routed_scaling_factor": 1.0}
    if version == 2:
        router = DeepseekV2TopkRouter(DeepseekV2Config(**sizes, topk_method="group_limited_greedy"))
        options = "softmax", False, None, 8, 3, 1
    else:
        router = DeepseekV3TopkRouter(DeepseekV3Config(**sizes))
        options = "sigmoid", True, router.e_score_correction_bias.normal_(0, 0.3), 8, 3
    torch.nn.init.normal_(router.weight, std=0.2)
    logits, weights, experts = router(torch.randn(200, 32))
    ours, chosen = ops.moe_route(logits, 6, *options)
    assert not torch.equal(chosen, ops.moe_route(logits, 6, *options[:3])[1])
    torch.testing.assert_close(
        torch.zeros(200, 160).scatter(1, chosen, ours),
        torch.zeros(200, 160).scatter(1, experts, weights),
    )


def test_groups_tie_to_the_lower_one_and_hold_the_choice_whatever_the_logits(device):
    logits = torch.zeros(5, 12)
    logits[1], logits[2, 10], logits[3, 5], logits[4, [7, 8]] = -math.inf, math.nan, 9, 1
    args = logits, 3, "sigmoid", False, None, 4, 1, 2
    expected = [[0, 1, 2], [0, 1, 2], [10, 9, 11], [5, 3, 4], [7, 8, 6]]
    assert ROUTE(logits.to(device), *args[1:])[1].tolist() == expected
    check_call(ROUTE, args, device)
