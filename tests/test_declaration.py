"""The optional fields of `define_op`, on ops of a user's and on ours."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import pypto_ops
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import OPS
from pypto_ops.npu import dispatch
from pypto_ops.ops.experts._experts import Mixture
from pypto_ops.testing import check_op
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.gradients import gradients
from pypto_ops.testing.maker import copy_to, samples

ops = torch.ops.pypto
SEEN = []


def project(x, weight, scale):
    SEEN.append((x.shape, x.dtype, weight.dtype, scale.dtype))
    return (x @ weight * scale).to(x.dtype)


PROJECT = pypto_ops.define_op(
    "declared::project(Tensor x, Tensor weight, Tensor scale) -> Tensor",
    reference=project,
    fake=lambda x, weight, scale: x.new_empty(*x.shape[:-1], weight.shape[1]),
    axes="... i, i o, o -> ... o",
    autocast=("x", "weight"),
    flops=lambda x, weight, scale: 2 * x.numel() * weight.shape[1],
)


def counted(function, *args):
    with FlopCounterMode(display=False) as counter:
        function(*args)
    return counter.get_total_flops()


def test_vmap_makes_one_call():
    x, weight, scale = torch.randn(5, 2, 4), torch.randn(4, 3), torch.randn(3)
    SEEN.clear()
    out = torch.vmap(PROJECT, (0, None, None))(x, weight, scale)
    assert [shape for shape, *_ in SEEN] == [x.shape]
    torch.testing.assert_close(out, x @ weight * scale)


def test_vmap_of_a_fixed_rank_op_whose_first_argument_is_a_weight():
    op = pypto_ops.define_op(
        "declared::weigh(Tensor weight, Tensor shift, Tensor x) -> Tensor",
        reference=lambda weight, shift, x: x * weight + shift,
        axes="c, ~b c, b c -> b c",
    )
    weight, shift, x = torch.randn(4), torch.randn(4), torch.randn(5, 2, 4)
    out = torch.vmap(op, (None, None, 0))(weight, shift, x)
    torch.testing.assert_close(out, x * weight + shift)


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
def test_autocast_lowers_only_the_named_arguments(device, low):
    args = copy_to((torch.ones(2, 4), torch.ones(4, 3), torch.ones(3)), device)
    with torch.autocast(device, low):
        assert PROJECT(*args).dtype == low
    assert SEEN[-1][1:] == (low, low, torch.float32)


def test_flops_of_a_users_op():
    assert counted(PROJECT, torch.ones(2, 4), torch.ones(4, 3), torch.ones(3)) == 48


def test_linear_counts_as_atens_does():
    def step(linear):
        x, weight = (torch.ones(n, 8, requires_grad=True) for n in (3, 5))
        linear(x, weight).sum().backward()

    assert counted(step, ops.linear) == counted(step, F.linear) == 720


def test_attention_counts_as_sdpa_does():
    shapes = (2, 4, 3, 8), (2, 4, 5, 8), (2, 4, 5, 6)
    inputs = [torch.ones(shape, requires_grad=True) for shape in shapes]
    expected = sdpa_flop_count(*shapes) + sdpa_backward_flop_count((2, 4, 3, 6), *shapes)
    assert counted(lambda: ops.attention(*inputs).sum().backward()) == expected


@pytest.mark.parametrize("op", [op for op in library_ops() if op.flops], ids=lambda op: op.name)
def test_every_declared_count_is_used_forward_and_backward(op):
    args = samples(op, torch.float32)[0]
    forward = counted(op, *copy_to(args, "cpu"))
    assert forward == op.flops(*args) > 0
    if op.backward:
        assert counted(gradients, op, op, copy_to(args, "cpu")) >= 2 * forward


def test_saved_results_follow_the_saved_values():
    op = pypto_ops.define_op(
        "declared::scaled_exp(Tensor x, float by=2) -> (Tensor, Tensor)",
        reference=lambda x, by: (x.argmax(-1), (x * by).exp()),
        save=lambda x, by: (by,),
        save_results=[1],
        backward=lambda needs, _, grad, by, result: grad * by * result,
        samples=lambda make: [(make(3, 4),)],
        dtypes=[torch.float64],
    )
    x = Maker(torch.float64)(3, 4).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: op(x)[1], x)
    assert torch.autograd.gradgradcheck(lambda x: op(x)[1], x)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        op(x)[1].add_(1).sum().backward()


def test_a_training_op_runs_only_under_autograd_and_its_result_may_be_overwritten():
    calls = []

    def forward(x):
        calls.append("training")
        return x.exp() + 1, x.exp()

    def backward(needs, grad, x, result, slope):
        calls.append("recomputed" if result is None else "saved")
        return grad * (x.exp() if slope is None else slope)

    inner = pypto_ops.define_op(
        "declared::_exp1p_forward(Tensor x) -> (Tensor, Tensor)",
        reference=forward,
        fake=lambda x: (torch.empty_like(x), torch.empty_like(x)),
    )
    fields = {"reference": lambda x: x.exp() + 1, "backward": backward, "training_op": inner}
    with pytest.raises(ValueError, match=r"got <op declared::_exp1p_forward\(Tensor x\) -> "):
        pypto_ops.define_op("declared::exp1p(Tensor y) -> Tensor", save_results=[0], **fields)
    with pytest.raises(ValueError, match="among 2 results"):
        pypto_ops.define_op("declared::exp1p(Tensor x) -> Tensor", save_results=[2], **fields)
    op = pypto_ops.define_op("declared::exp1p(Tensor x) -> Tensor", save_results=[0, 1], **fields)
    x = torch.randn(4, requires_grad=True)
    op(x.detach())
    assert not calls
    for result in op(x), op(x).add_(1):
        torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], x.exp())
    assert calls == ["training", "training", "saved", "recomputed"]
    assert torch.autograd.gradgradcheck(op, x.double())


def test_a_decomposition_passes_the_contract():
    op = pypto_ops.define_op(
        "declared::self_gated(Tensor x, float by=2) -> Tensor",
        reference=lambda x, by: torch.nn.functional.silu(x) * x * by,
        decomposition=lambda x, by: torch.ops.pypto.swiglu(x, x) * by,
        samples=lambda make: [(make(3, 4),)],
        dtypes=[torch.float64],
    )
    check_op(op)


def test_a_tensor_that_is_read_on_the_host_stays_on_the_cpu(npu):
    def declare(name, **fields):
        return pypto_ops.define_op(
            f"declared::{name}(Tensor x, Tensor offsets) -> Tensor",
            reference=lambda x, offsets: x * offsets.tolist()[0],
            fake=lambda x, offsets: torch.empty_like(x),
            **fields,
        )

    args = torch.ones(2, device=npu), torch.tensor([3])
    assert declare("on_host", read_on_host=["offsets"])(*args).tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="same device"):
        declare("on_device")(*args)


def test_an_op_in_place_saves_what_it_wrote():
    op = pypto_ops.define_op(
        "declared::exp_(Tensor(a!) x) -> Tensor(a!)",
        reference=torch.exp_,
        save=lambda x: (),
        save_results=[0],
        backward=lambda needs, grad, result: grad * result,
    )
    x = Maker(torch.float64)(4).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: op(x.clone()), x)


def test_check_op_tries_the_workload():
    op = pypto_ops.define_op(
        "declared::wrong_when_large(Tensor x) -> Tensor",
        reference=torch.neg,
        samples=lambda make: [(make(3),)],
        workload=lambda make: (make(1000),),
        dtypes=[torch.int32],
    )
    torch.library.register_kernel(op.overload, "cpu", lambda x: -x * (len(x) < 1000))
    with pytest.raises(AssertionError, match=r"int32\[1000\]"):
        check_op(op)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("axes", "... -> ..."),
        ("axes", "..., ..."),
        ("axes", "_ ..., _ -> "),
        ("axes", "_ b, _ -> "),
        ("axes", "rows, _ -> "),
        ("axes", "... _, b _ -> "),
        ("autocast", ["y"]),
        ("autocast", ["z"]),
        ("autocast", "x"),
        ("save_results", [1]),
        ("read_on_host", ["y"]),
        ("read_on_host", ["z"]),
        ("training_op", torch.neg),
        ("decomposition", torch.Tensor.add_),
    ],
)
def test_a_bad_field_is_refused_before_the_op_exists(name, value):
    with pytest.raises(ValueError, match=name):
        pypto_ops.define_op(
            "declared::refused_(Tensor(a!) y, Tensor x) -> Tensor(a!)",
            reference=torch.Tensor.add_,
            backward=lambda needs, grad, y, x: (grad, grad),
            **{name: value},
        )
    assert not hasattr(torch.ops.declared, "refused_")


def test_a_result_follows_the_default_dtype():
    op = pypto_ops.define_op("declared::halve(Tensor x) -> Tensor", reference=lambda x: x / 2)
    assert op(torch.arange(3)).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert op(torch.arange(3)).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_no_gradient_for_the_results_gives_none_for_the_inputs():
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    x, y = torch.randn(2, 8, requires_grad=True), torch.randn(2, 8, requires_grad=True)
    Stop.apply(ops.add_rms_norm(ops.rms_norm(x), y)[0]).sum().backward()
    assert x.grad is y.grad is None


def argument_parameters(function):
    if getattr(function, "func", None) is dispatch._call_host_wrapper:
        function = dispatch.load_host_wrapper(*function.args)
    parameters = inspect.signature(function).parameters.values()
    return [each for each in parameters if each.kind is not each.KEYWORD_ONLY]


def test_references_fakes_and_host_wrappers_take_the_schemas_arguments_by_name():
    wrong = []
    for op in (op for op in OPS.values() if op.overload.namespace == "pypto"):
        for field in ("reference", "fake", "npu") if op.npu else ("reference", "fake"):
            parameters = argument_parameters(getattr(op, field))
            is_typed = all(each.annotation is not each.empty for each in parameters)
            if tuple(each.name for each in parameters) != op.argument_names or not is_typed:
                wrong.append((op.name, field))
    assert not wrong
    assert Mixture._fields == OPS[torch.ops.pypto.moe_experts.default].argument_names[3:]
