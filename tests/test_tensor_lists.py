"""Ops over lists of tensors, and ops that are not differentiable."""

import math
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functionalize, grad, jvp, vmap
from torch.optim.adamw import adamw as functional_adamw
from torch.utils.flop_counter import FlopCounterMode

import pypto_ops
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import OPS, map_tensors, tensors_in, with_tensors
from pypto_ops.core.overlap import Footprint
from pypto_ops.ops.decoding import decoder_layers
from pypto_ops.ops.decoding._layers import flattened, layers_of
from pypto_ops.testing import check_op
from pypto_ops.testing.gradients import gradients, pure
from pypto_ops.testing.maker import copy_to, samples
from pypto_ops.testing.values import effects

close = torch.testing.assert_close
SHAPES = (3, 5), (7,), (), (0, 2), (3, 5)
LAYERS = OPS[torch.ops.pypto.decoder_layers.default]


def adamw(params, grads, means, squares, step, lr, betas, eps, decay):
    for param, gradient, mean, square in zip(params, grads, means, squares, strict=True):
        mean.lerp_(gradient, 1 - betas[0])
        square.mul_(betas[1]).addcmul_(gradient, gradient, value=1 - betas[1])
        scale = (square / (1 - betas[1] ** step)).sqrt_().add_(eps)
        param.mul_(1 - lr * decay).addcdiv_(mean, scale, value=-lr / (1 - betas[0] ** step))


def adamw_samples(make):
    for shapes in SHAPES, SHAPES[:1]:
        params, grads, means, squares = ([make(*shape) for shape in shapes] for _ in range(4))
        yield params, grads, means, [square.abs() for square in squares], 3, 0.1


def define_adamw(name, reference=adamw, **fields):
    return pypto_ops.define_op(
        f"listed::{name}(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] means,"
        " Tensor(c!)[] squares, int step, float lr, float[] betas=[0.9, 0.999], float eps=1e-8,"
        " float decay=0.01) -> ()",
        reference=reference,
        samples=adamw_samples,
        **fields,
    )


def blend(xs, shares, bias):
    return (sum(x.tanh() * share for x, share in zip(xs, shares, strict=True)) + bias).tanh()


def blend_backward(needs, result_grad, xs, shares, result):
    inner = result_grad * (1 - result**2)
    each = zip(xs, shares, needs[0], strict=True)
    grads = [inner * share * (1 - x.tanh() ** 2) if need else None for x, share, need in each]
    return grads, None, inner


def define_blend(name, **fields):
    return pypto_ops.define_op(
        f"listed::{name}(Tensor[] xs, float[] shares, Tensor bias) -> Tensor",
        reference=blend,
        samples=lambda make: [
            ([make(2, 4) for _ in range(count)], [0.5, -1.0, 2.0][:count], make(2, 4))
            for count in (3, 1, 0)
        ],
        dtypes=[torch.float32, torch.float64],
        axes="... _, ... _ -> ... _",
        **fields,
    )


ADAMW = define_adamw("adamw", differentiable=False, axes="*, *, *, * ->")
BLEND = define_blend("blend", autocast=["xs", "bias"])
FUSED_BLEND = define_blend(
    "fused_blend",
    save=lambda xs, shares, bias: (xs, shares),
    save_results=[0],
    backward=blend_backward,
)
FROZEN_BLEND = define_blend("frozen_blend", differentiable=False)


def add_all(totals, parts):
    for total, part in zip(totals, parts, strict=True):
        total.add_(part)


ADD_ALL = pypto_ops.define_op(
    "listed::add_all(Tensor(a!)[] totals, Tensor[] parts) -> ()",
    reference=add_all,
    samples=lambda make: [([make(2, 3), make(4, 1)], [make(2, 3), make(4, 1)])],
    dtypes=[torch.float64],
    axes="b _, b _ ->",
)
by_name = partial(pytest.mark.parametrize, "op", ids=lambda op: op.name)


def first_sample(op, device="cpu"):
    return copy_to(samples(op, torch.float32)[0], device)


@pytest.mark.slow_when(device="npu", op=ADD_ALL)
@pytest.mark.slow_when(device="npu", op=[FUSED_BLEND, FROZEN_BLEND])
@by_name([ADAMW, BLEND, FUSED_BLEND, FROZEN_BLEND, ADD_ALL])
def test_the_contract(op, device):
    check_op(op, device)


def test_the_contract_tells_of_a_reference_that_autograd_cannot_follow():
    with pytest.raises(AssertionError, match="differentiable=False"):
        check_op(define_adamw("unmarked_adamw"))
    with pytest.raises(AssertionError, match="differentiable=False"):
        check_op(define_adamw("unrecorded_adamw", torch.no_grad()(adamw), dtypes=[torch.float64]))


def test_the_contract_names_the_tensor_that_a_kernel_spoils():
    def kernel(xs, shares, bias):
        result = blend(xs, shares, bias)
        xs[-1].zero_()
        return result

    op = define_blend("spoiling_blend")
    torch.library.register_kernel(op.overload, "cpu", kernel)
    with pytest.raises(AssertionError, match=r"wrote to memory of xs\[2\]"):
        check_op(op)


@pytest.mark.parametrize("compiled", [False, True])
def test_adamw_steps_as_torchs_does(compiled):
    theirs = [torch.nn.Parameter(torch.randn(shape)) for shape in SHAPES]
    ours = [torch.nn.Parameter(param.detach().clone()) for param in theirs]
    means, squares = (map_tensors(torch.zeros_like, ours) for _ in range(2))
    optimizer = torch.optim.AdamW(theirs, lr=0.1)

    @torch.no_grad()
    def step(grads, number):
        ADAMW.overload(ours, grads, means, squares, number, 0.1)

    step = torch.compile(step, fullgraph=True) if compiled else step
    for number in 1, 2, 3:
        for param in theirs:
            param.grad = torch.randn_like(param)
        optimizer.step()
        step([param.grad for param in theirs], number)
    close(ours, theirs)


@by_name([BLEND, FUSED_BLEND])
def test_inductor_gives_eagers_gradients(op):
    compiled = torch.compile(lambda *args: op.overload(*args), fullgraph=True)
    close(gradients(op, compiled, first_sample(op)), gradients(op, op, first_sample(op)))


@by_name([BLEND, FUSED_BLEND])
def test_only_some_of_a_list_need_gradients_and_one_comes_twice(op):
    x, fixed = torch.randn(2, 2, 4, dtype=torch.float64)
    args = [x.requires_grad_(), fixed, x], [0.5, 1.0, 2.0], fixed
    close(*(torch.autograd.grad(f(*args).sum(), x) for f in (op, blend)))


def test_a_backward_must_match_the_list():
    op = define_blend("short_blend", backward=lambda needs, grad, *args: ([grad],))
    with pytest.raises(RuntimeError, match="backward must return a list of 3"):
        gradients(op, op, first_sample(op))


def test_a_gradient_is_refused_before_anything_is_written(device):
    args = first_sample(ADAMW, device)
    args[1][1].requires_grad_()
    for function in ADAMW, functionalize(ADAMW):
        with pytest.raises(RuntimeError, match=r"adamw is not differentiable, but grads\[1\] req"):
            function(*args)
    close(args, first_sample(ADAMW, device), rtol=0, atol=0)


def with_tangent(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


ASKS = {
    "grad": lambda f, x: grad(lambda x: f(x).sum())(x),
    "jvp": lambda f, x: jvp(f, (x,), (x,)),
    "dual": with_tangent,
    "vmap": lambda f, x: vmap(f)(x.requires_grad_()),
    "compile": lambda f, x: torch.compile(f, backend="aot_eager")(x.requires_grad_()),
}


@pytest.mark.parametrize("ask", ASKS)
def test_no_transform_differentiates_what_is_not_differentiable(ask):
    with pytest.raises(RuntimeError, match=r"frozen_blend is not differentiable, but xs\[0\]"):
        ASKS[ask](lambda x: FROZEN_BLEND.overload([x], [1.0], x), torch.ones(2, 4))


def test_nor_does_vmap_of_a_reference():
    args = map_tensors(lambda t: torch.stack([t, t]), first_sample(ADAMW))
    args[1][0].requires_grad_()
    with pytest.raises(RuntimeError, match="adamw is not differentiable"):
        vmap(lambda *lists: ADAMW(*lists, 1, 0.1), out_dims=None)(*args[:4])


def test_declarations_that_are_refused():
    with pytest.raises(ValueError, match="backward is of no use"):
        define_blend("refused", backward=blend_backward, differentiable=False)
    for schema in "(Tensor?[] xs) -> Tensor", "(Tensor(a!)[] xs) -> Tensor(a!)", "() -> Tensor[]":
        with pytest.raises(ValueError, match="schema"):
            pypto_ops.define_op(f"listed::refused{schema}", reference=blend)


def test_a_leaf_in_a_written_list_is_refused():
    totals = [torch.zeros(1, 1), torch.zeros(1, 1, requires_grad=True)]
    with pytest.raises(RuntimeError, match=r"totals\[1\]: a leaf Variable"):
        ADD_ALL(totals, [torch.ones(1, 1)] * 2)
    assert not totals[0].any()


def test_inputs_that_overlap_a_written_list_are_read_first(device):
    a, b = torch.tensor([[[1.0]], [[10.0]]], device=device)
    ADD_ALL([a, b], [b, a])
    assert a.item() == b.item() == 11


def test_a_footprint_meets_what_one_of_its_ranges_meets():
    memory, make = torch.empty(40), Maker(torch.float32)

    def draw():
        start = make.size(0, 30)
        part = slice(start, start + make.size(0, 8), make.size(1, 3))
        places = range(40)[part]
        return memory[part], set(range(start, places[-1] + 1) if places else ())

    for _ in range(500):
        (tensor, places), *written = (draw() for _ in range(make.size(1, 5)))
        expected = any(places & covered for _, covered in written)
        assert Footprint(each for each, _ in written).meets(tensor) == expected


def test_lazy_conjugates_and_negations_in_a_written_list():
    a, b = torch.zeros(2, 1, 1, dtype=torch.complex64)
    ADD_ALL([a.conj(), torch._neg_view(b)], [torch.full((1, 1), 1 + 2j).conj()] * 2)
    assert (a.item(), b.item()) == (1 + 2j, -1 + 2j)


def test_devices_in_a_list(npu):
    total = torch.zeros(2, 2, device=npu)
    ADD_ALL([total], [torch.tensor(3.0)])
    assert total.cpu().unique().tolist() == [3]
    with pytest.raises(RuntimeError, match=r"parts\[1\] is on cpu, but totals\[0\] is on npu"):
        ADD_ALL([total, total], [total, torch.ones(2, 2)])


def test_a_host_wrapper_gets_the_lists_themselves(npu):
    seen = []
    op = define_adamw("launched_adamw", npu=lambda *args: seen.extend(tensors_in(args)))
    args = first_sample(op, npu)
    with pypto_ops.record() as calls:
        op(*args)
    assert [call.fallback for call in calls] == [None]
    assert list(map(id, seen)) == list(map(id, tensors_in(args)))


def test_autocast_lowers_a_list():
    with torch.autocast("cpu", torch.bfloat16):
        assert BLEND(*first_sample(BLEND)).dtype == torch.bfloat16


def mapped_and_looped(op, sample, is_mapped):
    """Maps the floating tensors at the chosen places, and those that the op writes."""
    tensors, written = tensors_in(sample), set(map(id, op.written(sample)))
    dims = [
        -1 if t.is_floating_point() and (id(t) in written or is_mapped(n)) else None
        for n, t in enumerate(tensors)
    ]
    pairs = list(zip(tensors, dims, strict=True))
    runs = [[t * factor if dim else t for t, dim in pairs] for factor in (1, 0.5)]
    stacks = [torch.stack([t, t * 0.5], dim) if dim else t for t, dim in pairs]

    def call(*given):
        return pure(op, op, *with_tensors(sample, given))

    looped = map(torch.stack, zip(*(call(*run) for run in runs), strict=True))
    return vmap(call, tuple(dims))(*stacks), tuple(looped)


@by_name([BLEND, ADD_ALL, ADAMW, LAYERS])
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_matches_a_loop(op):
    for sample in samples(op, torch.float64):
        for is_mapped in (lambda n: n == 0), (lambda n: n % 2 == 0), (lambda n: True):
            close(*mapped_and_looped(op, sample, is_mapped))


def twice(op, x, *rest):
    return op(op(x, *rest), *rest)


def test_gradients_pass_through_two_steps_on_one_cache():
    for sample in samples(LAYERS, torch.float64):
        found = gradients(LAYERS, partial(twice, LAYERS.overload), sample)
        assert all(gradient.isfinite().all() for gradient in found)
        assert found[0].any() or not sample[0].numel()


def test_inductor_writes_the_caches_where_they_lie():
    def step(*args):
        return twice(LAYERS.overload, *args)

    def growing(keys):
        x, weights, names, caches, *rest = first_sample(LAYERS)
        buffers = [Maker(torch.float32)(1, 2, 9, 16) for _ in caches]
        return x, weights, names, [buffer[:, :, :keys] for buffer in buffers], *rest

    compiled = torch.compile(step, fullgraph=True)
    for keys in 3, 4, 5:
        with torch.compiler.set_stance("fail_on_recompile" if keys == 5 else "default"):
            actual = effects(LAYERS, compiled, growing(keys))
        close(actual, effects(LAYERS, step, growing(keys)), rtol=0, atol=0)


def test_like_layers_are_checked_once_and_an_unlike_one_is_not_missed(npu, monkeypatch):
    x, weights, names, caches, *rest = first_sample(LAYERS, npu)
    checked, check = [], decoder_layers._check_layer
    monkeypatch.setattr(decoder_layers, "_check_layer", lambda *a: checked.append(check(*a)))
    weights = [weight.clone() for weight in weights * 14]
    weights[-1] = weights[-1][1:]
    with pytest.raises(RuntimeError, match="in layer 27, down_weight"):
        LAYERS(x, weights, "; ".join([names] * 14), map_tensors(torch.clone, caches * 14), *rest)
    assert len(checked) == 1


def test_the_flops_of_layers_are_those_of_their_reference():
    """torch's counter misses the delta rule, and the paged reference does needless work."""
    plain, quantized, (x, *lists), *_ = samples(LAYERS, torch.float32)
    with_experts = x, *flattened(layers_of(*lists[:3])[1:]), *lists[3:]
    for sample in plain, quantized, with_experts:
        with FlopCounterMode(display=False) as counter:
            LAYERS.reference(*sample)
        assert counter.get_total_flops() == LAYERS.flops(*sample)


def torchs_adamw(params, grads, means, squares, steps):
    settings = {"beta1": 0.9, "beta2": 0.999, "lr": 0.1, "weight_decay": 0.01, "eps": 1e-8}
    functional_adamw(
        params, grads, means, squares, [], steps, amsgrad=False, maximize=False, **settings
    )
    return params  # The schema has no result, so this is dropped.


def test_a_reference_that_only_writes_may_read_values(device):
    op = pypto_ops.define_op(
        f"listed::torchs_adamw_{device}(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] means,"
        " Tensor(c!)[] squares, Tensor(d!)[] steps) -> ()",
        reference=torchs_adamw,
        samples=lambda make: [
            ([make(3)], [make(3)], [make(3)], [make(3).abs()], [torch.tensor(2.0)])
        ],
        dtypes=[torch.float32],
        differentiable=False,
    )
    check_op(op, device)


def test_other_references_that_read_values_are_explained():
    scaled = pypto_ops.define_op(
        "listed::scaled(Tensor x) -> Tensor", reference=lambda x: x * x.sum().item()
    )
    with pytest.raises(RuntimeError, match=r"listed::scaled reads .* give define_op a fake"):
        scaled(torch.ones(3))
    decayed = pypto_ops.define_op(
        "listed::decayed(Tensor(a!) x, Tensor step) -> ()",
        reference=lambda x, step: x.mul_(math.sqrt(0.9 ** step.item()) if step > 0 else 1),
        samples=lambda make: [(make(3), torch.tensor(2))],
        dtypes=[torch.float32],
    )
    with pytest.raises(AssertionError, match=r"torch.compile cannot .*differentiable=False"):
        check_op(decayed)
