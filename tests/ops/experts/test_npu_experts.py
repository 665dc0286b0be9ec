"""The routes through the kernels of `moe_experts` that its samples do not take."""

import math
from functools import partial

import pytest
import torch

import pypto_ops
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import OPS
from pypto_ops.kernels.experts import _expert_layer
from pypto_ops.npu.launch import capture
from pypto_ops.ops.decoding import _blocks as blocks
from pypto_ops.ops.experts import moe_experts as samples
from pypto_ops.ops.experts._experts import Mixture
from pypto_ops.sim._hollow import hollow
from pypto_ops.testing.gradients import check_backward
from pypto_ops.testing.maker import copy_to
from pypto_ops.testing.values import check_call

ops = torch.ops.pypto
EXPERTS = OPS[ops.moe_experts.default]


def launches(check, args, npu):
    """Those of each call that the check makes, none of which fell back."""
    with pypto_ops.record() as calls:
        check(EXPERTS, EXPERTS.with_defaults(args), npu)
    assert not [call.fallback for call in calls if call.fallback]
    return [call.launches for call in calls]


def of_ranks(args):
    """The last expert belongs to another rank."""
    return *args[:3], *Mixture(*(stack[:-1] for stack in args[3:5]), expert_parallel=True)


@pytest.mark.parametrize("tokens", [2, pytest.param(9, marks=pytest.mark.slow)])
def test_a_stack_too_large_for_one_launch(npu, monkeypatch, tokens):
    monkeypatch.setattr(_expert_layer, "SHELF_ELEMENTS", 2 * 64 * 48)
    args = samples.make_layer(Maker(torch.float32), tokens, count=6, top_k=3)
    args[1][:2] = torch.tensor([[0, 5, 2], [3, 1, 4]])
    assert launches(check_call, args, npu)
    with capture() as calls:
        EXPERTS(*copy_to(args, npu))
    assert len(calls) == 3 + 1
    assert len({call.variant for call in calls}) == 2
    if tokens > 2:
        assert launches(check_backward, args, npu)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 5])
def test_experts_of_several_loop_steps(npu, monkeypatch, tokens):
    monkeypatch.setattr(_expert_layer, "WHOLE_BYTES", 0)
    args = samples.make_gpt_oss(Maker(torch.float32), tokens, count=3, hidden=32, inner=3104)
    assert launches(check_call, args, npu)
    if tokens > 1:
        assert launches(check_backward, args, npu)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 140])
@pytest.mark.parametrize("form", [blocks.make_int4, blocks.make_fp8])
def test_quantised_experts_of_several_tiles_and_seats(npu, monkeypatch, form, tokens):
    monkeypatch.setattr(_expert_layer, "WHOLE_BYTES", 0)
    args = samples.make_mixture(
        Maker(torch.bfloat16), form, tokens, count=9, hidden=1056, inner=544
    )
    args[1][:, 0] = 8
    assert launches(check_call, args, npu)
    if tokens > 1:
        assert launches(check_backward, args, npu)


@pytest.mark.parametrize("tokens", [2, 9])
def test_another_ranks_expert_adds_nothing_whatever_its_weight(npu, tokens):
    args = _, experts, weights, *_ = of_ranks(
        samples.make_layer(Maker(torch.float32), tokens, count=6)
    )
    experts[:2] = torch.tensor([[5, 1], [5, 5]])
    expected = EXPERTS(*args)
    weights[experts == 5] = math.nan
    torch.testing.assert_close(EXPERTS(*copy_to(args, npu)).cpu(), expected)
    experts[0, 0], expected[0] = 6, math.nan
    torch.testing.assert_close(EXPERTS(*copy_to(args, npu)).cpu(), expected, equal_nan=True)
    experts.fill_(5)
    assert not EXPERTS(*copy_to(args, npu)).any()


def test_a_token_is_rounded_by_each_of_its_experts_own_scale(npu):
    make = Maker(torch.float32)
    x, experts, weights, *rest = samples.make_mixture(
        make, blocks.make_int8, 1, top_k=4, quantize_input=True
    )
    scales = 2.0 ** -torch.arange(2.0, 7.0)
    mixture = Mixture(*rest)._replace(gate_up_input_scale=scales, down_input_scale=scales.flip(0))
    assert launches(check_call, (x, experts, weights, *mixture), npu)


def test_a_quantised_stack_is_never_expanded_whole(npu, largest_allocation):
    args = copy_to(samples.make_mixture(Maker(torch.float32), blocks.make_int4, 30, count=40), npu)

    def both_ways():
        with capture():
            EXPERTS(args[0].requires_grad_(), *args[1:]).sum().backward()

    assert largest_allocation(both_ways) <= 40 * 64 * 64 * 4 // 4


def test_transposed_matrices_are_read_where_they_lie(npu):
    args = copy_to(samples.make_gpt_oss(Maker(torch.float32), 3), npu)
    assert not args[3].is_contiguous()
    with capture() as calls:
        EXPERTS(*args)
    assert {args[3].data_ptr(), args[4].data_ptr()} <= {t.data_ptr() for t in calls[0].tensors}


def stack(form, count, features, size):
    empty = partial(torch.empty, dtype=torch.bfloat16, device="npu")
    shape, groups = (count, features, size), size // 128
    if form == "plain":
        return blocks.Projection(empty(shape))
    if form == "gpt-oss":
        return blocks.Projection(empty(count, size, features).mT, bias=empty(count, features))
    if form.startswith("W8A8"):
        weight, static = empty(shape, dtype=torch.int8), empty(count) if "static" in form else None
        return blocks.Projection(weight, empty(count, features, 1), input_scale=static)
    if form == "FP8":
        scale = empty(count, features // 128, groups, dtype=torch.float32)
        return blocks.Projection(empty(shape, dtype=torch.float8_e4m3fn), scale)
    words = empty(count, features, size // 8, dtype=torch.int32)
    return blocks.Projection(words, empty(count, features, groups))


MODELS = {
    "Qwen3-30B-A3B in W8A8": ("W8A8", 128, 2048, 768, 8),
    "Qwen3-30B-A3B with static scales": ("W8A8, static", 128, 2048, 768, 8),
    "Qwen3-30B-A3B in W4A16": ("W4A16", 128, 2048, 768, 8),
    "Qwen3-30B-A3B in FP8": ("FP8", 128, 2048, 768, 8),
    "DeepSeek-V3 in W8A8": ("W8A8", 256, 7168, 2048, 8),
    "Mixtral-8x7B": ("plain", 8, 4096, 14336, 2),
    "gpt-oss-20b": ("gpt-oss", 32, 2880, 2880, 4),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_real_experts_fit_a_card(npu, fits_a_card, name):
    form, count, hidden, inner, top_k = MODELS[name]
    options = {"quantize_input": form.startswith("W8A8")}
    if form == "gpt-oss":
        options = {"limit": 7.0, "activation": "swiglu_oai", "interleaved": True}
    with hollow():
        stacks = stack(form, count, 2 * inner, hidden), stack(form, count, hidden, inner)
        mixture = Mixture.of(*stacks, **options)
        with capture() as calls, pypto_ops.record() as records:
            for tokens in 1, 300:
                x = torch.empty(tokens, hidden, dtype=torch.bfloat16, device=npu)
                experts = (torch.arange(top_k) * (count // top_k)).repeat(tokens, 1).to(npu)
                out = EXPERTS(x.requires_grad_(), experts, x.new_empty(tokens, top_k), *mixture)
            out.backward(out)
        assert not [each.fallback for each in records if each.fallback]
        fits_a_card(*calls)
