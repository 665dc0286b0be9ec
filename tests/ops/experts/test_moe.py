"""What is particular to routing and to the experts."""

import math

import pytest
import torch
import torch.nn.functional as F

import pypto_ops
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import OPS
from pypto_ops.npu.launch import capture
from pypto_ops.ops.experts.moe_experts import make_layer
from pypto_ops.testing.compare import assert_computes, same_bits
from pypto_ops.testing.gradients import check_backward, gradients, with_grad
from pypto_ops.testing.maker import copy_to
from pypto_ops.testing.values import check_call

ops = torch.ops.pypto
EXPERTS, ROUTE = OPS[ops.moe_experts.default], OPS[ops.moe_route.default]
BAD_EXPERTS = [-1, 5, 2**31, 2**32 + 1, -(2**63)]


def layer(*tokens, dtype=torch.float32, **sizes):
    return EXPERTS.with_defaults(make_layer(Maker(dtype), *tokens, **sizes))


def with_experts(args, experts):
    return args[0], experts, *args[2:]


def frozen_gradients(args, device):
    """Those of x and the weights; and for `assert_computes`, their formula and its arguments."""

    def formula(x, experts, weights, *rest, function=EXPERTS.reference):
        return gradients(EXPERTS, lambda x, w: function(x, experts, w, *rest), (x, weights))

    return formula(*copy_to(args, device), function=EXPERTS), formula, args


def test_routing_by_hand():
    logits = torch.tensor([1.0, 4.0, 2.0, 3.0]).log()
    for options, weights, experts in [
        ((), [4 / 7, 3 / 7], [1, 3]),
        (("softmax", False), [0.4, 0.3], [1, 3]),
        (("sigmoid", False), [4 / 5, 3 / 4], [1, 3]),
        (("sigmoid", True, torch.tensor([1.0, 0, 0, 0])), [5 / 13, 8 / 13], [0, 1]),
    ]:
        actual = ops.moe_route(logits, 2, *options)
        assert actual[0].tolist() == pytest.approx(weights)
        assert actual[1].tolist() == experts


def test_a_tie_goes_to_the_lower_expert(device):
    logits = torch.zeros(4, 60)
    logits[1, [59, 33, 31, 40, 7]] = 1
    logits[2, ::2] = -0.0
    logits[3], logits[3, 50] = -math.inf, 0
    weights, experts = ops.moe_route(logits.to(device), 4)
    assert experts.tolist() == [[0, 1, 2, 3], [7, 31, 33, 40], [0, 1, 2, 3], [50, 0, 1, 2]]
    assert weights.flatten().tolist() == pytest.approx([0.25] * 12 + [1, 0, 0, 0])


def test_nan_logits_give_real_experts_and_spoil_one_token(device):
    logits = torch.randn(3, 60)
    logits[0], logits[1, 45] = math.nan, math.nan
    weights, experts = ops.moe_route(logits.to(device), 4)
    assert experts[0].tolist() == [0, 1, 2, 3]
    assert experts[1, 0] == 45
    assert weights.isnan().all(-1).tolist() == [True, True, False]


def test_sigmoids_that_all_vanish_give_no_nan():
    assert not ops.moe_route(torch.full((8,), -200.0), 2, "sigmoid")[0].any()


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_every_form_of_routing(isa, scoring, renormalize):
    make = Maker(torch.float32)
    for top_k, bias in (8, None), (8, make(257)), (257, None):
        args = make(40, 257), top_k, scoring, renormalize, bias
        check_call(ROUTE, args, "cpu")
        check_backward(ROUTE, args, "cpu")


@pytest.mark.slow_unless(scoring="softmax", renormalize=True)
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_a_real_router_fits_a_card(npu, fits_a_card, scoring, renormalize):
    logits = torch.zeros(37, 128, dtype=torch.bfloat16, device=npu)
    experts = torch.zeros(37, 8, dtype=torch.int64, device=npu)
    with capture() as calls:
        weights, _ = ops.moe_route(logits, 8, scoring, renormalize)
        ops._moe_route_backward(weights, logits, experts, scoring, renormalize)
    fits_a_card(*calls)


def test_experts_are_a_loop_over_tokens():
    x, experts, weights, gate_up, down, *_ = args = layer(7)
    expected = torch.zeros_like(x)
    for token, slot in torch.ones_like(experts).nonzero():
        gate, up = (gate_up[experts[token, slot]] @ x[token]).chunk(2)
        expected[token] += weights[token, slot] * down[experts[token, slot]] @ (F.silu(gate) * up)
    torch.testing.assert_close(EXPERTS(*args), expected)


def test_an_unchosen_expert_is_not_read_and_gets_zero_gradients(device):
    args = layer(9)
    args = with_experts(args, args[1].where(args[1] != 2, 4))
    args[3][2] = args[4][2] = math.nan
    assert EXPERTS(*copy_to(args, device)).isfinite().all()
    grads = gradients(EXPERTS, EXPERTS, copy_to(args, device))
    assert all(grad.isfinite().all() for grad in grads)
    assert not grads[2][2].any()
    assert not grads[3][2].any()


def test_one_expert_with_several_blocks_of_tokens(device):
    args = layer(270)
    args = with_experts(args, torch.full_like(args[1], 4))
    check_call(EXPERTS, args, device)
    check_backward(EXPERTS, args, device)


@pytest.mark.slow_when(device="npu", tokens=5)
@pytest.mark.parametrize("tokens", [1, 5])
def test_sizes_of_several_ragged_tiles_with_a_limit(device, tokens):
    args = layer(tokens, dtype=torch.bfloat16, count=3, hidden=528, inner=272)
    args = *args[:5], 0.75, *args[6:]
    with pypto_ops.record() as calls:
        check_call(EXPERTS, args, device)
        if tokens > 1:
            check_backward(EXPERTS, args, device)
    assert not any(call.fallback for call in calls)


def test_gelu(device):
    args = EXPERTS.with_defaults((*layer(2)[:6], "gelu_tanh"))
    with pypto_ops.record() as calls:
        check_call(EXPERTS, args, device)
        assert_computes(*frozen_gradients(args, device))
    assert not any(call.fallback for call in calls)


@pytest.mark.slow_when(device="npu")
def test_frozen_experts_get_no_gradient_memory(device, largest_allocation):
    x, experts, weights, *rest = copy_to(layer(3, count=20), device)
    out = EXPERTS(x.requires_grad_(), experts, weights, *rest)
    assert largest_allocation(out.sum().backward) < rest[1].nbytes
    assert_computes(*frozen_gradients(layer(3, count=20), device))


@pytest.mark.parametrize("bad", BAD_EXPERTS)
def test_a_bad_expert_is_an_error_on_the_cpu(bad):
    args = layer(3)
    args[1][2, 1] = bad
    for call in (
        lambda: EXPERTS(*args),
        lambda: EXPERTS.reference(*args),
        lambda: ops._moe_experts_backward(args[0], *args[:5], False, *args[5:]),
        lambda: ops._moe_route_backward(args[2], torch.ones(3, 5), args[1], "softmax", True),
    ):
        with pytest.raises(RuntimeError, match=f"experts must be from 0 to 4, got {bad}"):
            call()


@pytest.mark.parametrize("tokens", [2, 6])
def test_a_bad_expert_gives_its_token_nan_on_the_npu(npu, tokens):
    args = layer(tokens)
    expected = EXPERTS(*args)
    expected[1] = math.nan
    for bad in BAD_EXPERTS:
        args[1][1, 0] = bad
        torch.testing.assert_close(EXPERTS(*copy_to(args, npu)).cpu(), expected, equal_nan=True)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_layer_is_a_launch_an_op_and_reads_nothing_back(npu, tokens):
    x, _, _, gate_up, down, *_ = with_grad(copy_to(layer(tokens), npu))
    logits, grad = torch.randn(tokens, 5, device=npu, requires_grad=True), torch.ones_like(x)
    with capture() as calls, torch.profiler.profile() as profiler:
        weights, experts = ops.moe_route(logits, 2)
        ops.moe_experts(x, experts, weights, gate_up, down).backward(grad)
    assert len(calls) == 4
    assert not {"aten::item", "aten::nonzero"} & {event.name for event in profiler.events()}


def test_transposed_matrices_are_not_copied_on_the_cpu(largest_allocation):
    x, experts, weights, *matrices = layer(2)[:5]
    turned = [stack.mT.contiguous().mT for stack in matrices]
    assert largest_allocation(lambda: EXPERTS(x, experts, weights, *turned)) < turned[1].nbytes


@pytest.mark.parametrize("tokens", [1, 150])
def test_results_do_not_depend_on_the_thread_count(tokens, with_threads):
    args = layer(tokens, hidden=300, inner=200)

    def run():
        return EXPERTS(*args), *gradients(EXPERTS, EXPERTS, copy_to(args, "cpu"))

    assert all(map(same_bits, with_threads(1, run), with_threads(7, run)))


@pytest.mark.parametrize("size", ["hidden", "inner", "top_k"])
def test_a_size_of_zero_gives_zeros(device, size):
    sizes = {"hidden": 48, "inner": 32, "top_k": 2} | {size: 0}
    hidden, inner, top_k = sizes.values()
    experts = torch.zeros(3, top_k, dtype=torch.int64)
    matrices = torch.ones(5, 2 * inner, hidden), torch.ones(5, hidden, inner)
    args = copy_to((torch.ones(3, hidden), experts, torch.ones(3, top_k), *matrices), device)
    assert not any(t.any() for t in (EXPERTS(*args), *gradients(EXPERTS, EXPERTS, args)))


def test_autocast_lowers_the_products_but_not_the_routers_weights(device):
    x, experts, weights, gate_up, down, *_ = copy_to(layer(3), device)
    with torch.autocast(device, torch.bfloat16):
        actual = ops.moe_experts(x, experts, weights, gate_up, down)
    expected = ops.moe_experts(x.bfloat16(), experts, weights, gate_up.bfloat16(), down.bfloat16())
    assert same_bits(actual, expected)
