import math
import time

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import pypto_ops
from pypto_ops.core.maker import Maker
from pypto_ops.npu.launch import capture
from pypto_ops.ops.loss import _token_losses
from pypto_ops.ops.loss.linear_cross_entropy import make_head
from pypto_ops.sim._code import demands
from pypto_ops.sim._hollow import hollow
from pypto_ops.testing.compare import assert_computes
from pypto_ops.testing.maker import copy_to

loss = torch.ops.pypto.linear_cross_entropy
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


def stock(x, weight, target, bias=None, reduction="mean", ignored=-100, smoothing=0.0, cap=None):
    logits = F.linear(x, weight, bias)
    logits = logits if logits.dtype == torch.float64 else logits.float()
    if cap is not None:
        logits = (logits / cap).tanh() * cap
    return F.cross_entropy(
        logits, target, reduction=reduction, ignore_index=ignored, label_smoothing=smoothing
    )


def step(function, *args, scale=1.0):
    """The loss, and the gradients of all floating arguments."""
    leaves = [a.requires_grad_() for a in args if torch.is_tensor(a) and a.is_floating_point()]
    result = function(*args)
    grad = torch.linspace(scale, -2 * scale, result.numel()).view(result.shape).to(result)
    return result.detach(), *torch.autograd.grad(result, leaves, grad)


def assert_steps_like_stock(args, device="cpu", scale=1.0):
    with pypto_ops.record() as calls:
        actual = step(loss, *copy_to(args, device), scale=scale)
    assert not [call.fallback for call in calls if call.fallback]
    assert_computes(actual, lambda *at: step(stock, *at, scale=scale), args)
    return [result.cpu() for result in actual]


def relative_error(actual, truth):
    return ((actual.cpu() - truth).norm() / truth.norm()).item()


def in_fp64(args):
    return [a.detach().double() if a.is_floating_point() else a for a in args]


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize(
    ("tokens", "vocab", "hidden", "options"),
    [
        (1700, 75, 17, ("none", -100, 0.2, 2.0)),
        (21, 3301, 33, ("mean", -100, 0.1)),
        (45, 131, 1091, ("sum",)),
        (1700, 2301, 9, ("none", -100, 0.0, 2.0)),
    ],
)
def test_several_blocks_of_each_axis(product_path, dtype, tokens, vocab, hidden, options):
    make = Maker(dtype)
    head = make_head(make, tokens, vocab=vocab, hidden=hidden)
    assert_steps_like_stock((*head, make(vocab), *options))


def test_on_the_librarys_products(matrix_units):
    assert_steps_like_stock(make_head(Maker(BF16), 70, vocab=600, hidden=64))


@pytest.mark.parametrize("threads", [1, 7, 21])
def test_any_number_of_threads(with_threads, threads):
    make = Maker(FP32)
    args = *make_head(make, 1700, vocab=300), make(300), "none", -100, 0.1
    with_threads(threads, lambda: assert_steps_like_stock(args))


def test_holds_no_logits_and_no_gradient_for_a_frozen_weight(largest_allocation):
    x, weight, target = make_head(Maker(BF16), 100, vocab=20_000, hidden=16)
    x.requires_grad_()
    assert largest_allocation(lambda: loss(x, weight, target).backward()) < weight.nbytes / 4


def kept_bytes(x, weight, target):
    """What a call keeps for its backward, beside its arguments."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss(x.requires_grad_(), weight.requires_grad_(), target)
    return sum(t.nbytes for t in saved) - x.nbytes - weight.nbytes - target.nbytes


@pytest.mark.parametrize(
    ("dtype", "room", "products"), [(BF16, 10**5, 3), (BF16, 10**5 - 1, 4), (FP16, 10**5, 4)]
)
def test_a_trained_head_keeps_its_logits_only_in_bf16_and_within_a_limit(
    monkeypatch, dtype, room, products
):
    monkeypatch.setattr(_token_losses, "MOST_KEPT_LOGITS", room)
    head = make_head(Maker(dtype), 100, vocab=1000, hidden=16)
    with FlopCounterMode(display=False) as counter:
        step(loss, *head)
    assert counter.get_total_flops() == products * 2 * 10**5 * 16
    assert kept_bytes(*head) // 10**5 == (2 if products == 3 else 0)


def test_many_threads_take_no_more_memory_than_eight(with_threads, largest_allocation):
    x, weight, target = make_head(Maker(FP32), 1536, vocab=4096, hidden=32)
    x.requires_grad_()
    few, many = (
        with_threads(count, lambda: largest_allocation(lambda: loss(x, weight, target)))
        for count in (8, 64)
    )
    assert many <= few


def test_the_npu_holds_no_logits_and_no_gradient_for_a_frozen_weight(npu):
    x, weight = (torch.empty(rows, 256, dtype=BF16, device=npu) for rows in (512, 20_000))
    target, bias = torch.zeros(512, dtype=torch.int64, device=npu), weight.new_empty(20_000)
    with capture() as calls:
        loss(x.requires_grad_(), weight, target, bias.requires_grad_()).backward()
    assert len(calls) == 2
    made = [t for call in calls for t in call.tensors if t.data_ptr() != weight.data_ptr()]
    assert max(tensor.nbytes for tensor in made) < weight.nbytes / 10


def test_ignored_tokens_cost_no_product_on_the_cpu(with_threads):
    """One token in 256 counts, so a quarter of the time leaves a wide margin."""
    x, weight, target = make_head(Maker(FP32), 2048, vocab=4096, hidden=32)
    few = target.where(torch.arange(2048) % 256 == 0, -100)

    def seconds(target):
        start = time.thread_time()
        step(loss, x, weight, target)
        return time.thread_time() - start

    sparse, dense = with_threads(
        1, lambda: [min(map(seconds, [t] * 3)) for t in (few, target.abs())]
    )
    assert sparse < dense / 4


@pytest.mark.slow
def test_ignored_tokens_cost_no_step_on_the_npu(npu):
    x, weight, target = make_head(Maker(FP32), 300)
    few = target.where(torch.arange(300) % 4 == 0, -100)

    def steps(target):
        with capture() as calls:
            step(loss, *copy_to((x, weight, target), npu))
        return [pypto_ops.sim.profile(call.kernel, *call.tensors).steps for call in calls]

    assert all(a < b for a, b in zip(steps(few), steps(target.abs() % 37), strict=True))


@pytest.mark.slow_when(device="npu", dtype=FP16)
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_gradients_are_as_accurate_as_stocks(device, dtype):
    """Many blocks of tokens add to each row, and a loss scale lifts fp16's small numbers."""
    head = make_head(Maker(dtype), 3000 if device == "cpu" else 570)
    truth = step(stock, *in_fp64(head), scale=1024)
    ours = step(loss, *copy_to(head, device), scale=1024)
    theirs = step(stock, *copy_to(head, "cpu"), scale=1024)
    assert relative_error(ours[0], truth[0]) < 1e-6
    for index in (1, 2):
        errors = (relative_error(run[index], truth[index]) for run in (ours, theirs))
        assert next(errors) <= next(errors)


@pytest.mark.slow_when(device="npu")
def test_a_loss_scale_rescues_fp16s_unlikely_logits(device):
    """Their probabilities near 1e-7 have no digits in fp16 until they are scaled."""
    x, weight, target = make_head(Maker(FP16), 4)
    x[:, 0], weight[:, 0], weight[0, 0] = 20, 0, 1
    head = x / 1.25, weight, target.clamp(max=0)
    truth = step(stock, *in_fp64(head), None, "sum", scale=2.0**15)
    ours = step(loss, *copy_to(head, device), None, "sum", scale=2.0**15)
    assert relative_error(ours[1][:, 1:], truth[1][:, 1:]) < 0.01
    assert relative_error(ours[2][1:], truth[2][1:]) < 0.01


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("tokens", [0, 3])
def test_no_token_counts(device, reduction, tokens):
    make = Maker(FP32)
    x, weight, target = make_head(make, tokens)
    args = x, weight, target.fill_(-100), make(37), reduction, -100, 0.1, 3.0
    expected = step(stock, *copy_to(args, "cpu"))
    actual = step(loss, *copy_to(args, device))
    torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False)


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_an_ignored_token_is_never_read(device, dtype):
    x, weight, target = make_head(Maker(dtype), 9)
    expected = step(loss, *copy_to((x, weight, target), device))
    x[target == -100] = math.nan
    assert all(map(torch.equal, step(loss, *copy_to((x, weight, target), device)), expected))


@pytest.mark.parametrize("bad", [37, -1, 2**32, -(2**63)])
def test_a_target_out_of_range_is_refused_on_the_cpu_and_gives_nan_on_the_npu(npu, bad):
    x, weight, target = make_head(Maker(FP32), 5)
    expected = step(loss, x, weight, target, None, "none")
    target[3] = bad
    with pytest.raises(RuntimeError, match=f"target must be from 0 to 36 .* got {bad}"):
        loss(x, weight, target)
    expected[0][3] = expected[1][3] = expected[2][:] = math.nan
    actual = step(loss, *copy_to((x.detach(), weight.detach(), target), npu), None, "none")
    torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False)


@pytest.mark.slow_when(device="npu")
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_no_token_counts_under_a_large_bias(device, dtype):
    make = Maker(dtype)
    x, weight, target = make_head(make, 3)
    args = x.fill_(math.nan), weight, target.fill_(-100), make(37) + 200, "sum"
    assert not any(each.any() for each in step(loss, *copy_to(args, device)))


@pytest.mark.slow_when(device="npu")
@pytest.mark.parametrize("options", [(-100, 0.1), (-100, 0.1, 3.0)])
def test_logits_that_the_bias_forbids(device, options):
    """Whole blocks of them come first. One token's target is among them."""
    make = Maker(FP32)
    vocab = 1500 if device == "cpu" else 380
    x, weight, target = make_head(make, 6, vocab=vocab)
    target[0], target[2] = vocab - 1, 7
    bias = make(vocab).index_fill(0, torch.arange(vocab - 100), -math.inf)
    losses, *grads = assert_steps_like_stock((x, weight, target, bias, "none", *options), device)
    assert losses[2].isinf() == (len(options) < 3)
    assert all(grad.isfinite().all() for grad in grads)
    plain = copy_to((x, weight, target, bias, "none"), device)
    torch.testing.assert_close(loss(*plain), stock(*copy_to(plain, "cpu")), check_device=False)


@pytest.mark.parametrize("scale", [30, 1e6])
def test_sharp_logits(device, scale):
    x, weight, target = make_head(Maker(FP32), 12)
    target[:6] = (x[:6] @ weight.T).argmax(-1)
    assert_steps_like_stock((x * scale, weight, target, None, "none"), device)


@pytest.mark.slow_when(device="npu")
def test_a_wide_cap_changes_nothing(device):
    assert_steps_like_stock((*make_head(Maker(FP32), 12), None, "none", -100, 0.0, 1e6), device)


def test_the_widest_cap_changes_nothing():
    """Logits divided by it are subnormal, and must not be flushed."""
    assert_steps_like_stock((*make_head(Maker(FP32), 12), None, "none", -100, 0.0, 1e38))


def test_a_second_backward_gives_the_same(device):
    x, weight, target = copy_to(make_head(Maker(FP32), 9), device)
    leaves = x.requires_grad_(), weight.requires_grad_()
    result = loss(x, weight, target)
    first = torch.autograd.grad(result * 2, leaves, retain_graph=True)
    second = torch.autograd.grad(result, leaves)
    assert all(torch.equal(a, 2 * b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize(
    ("trained", "products"), [((), 1), ((0,), 2), ((0, 3), 3), ((1, 3), 3), ((0, 1, 3), 4)]
)
def test_only_wanted_gradients_cost_anything(device, trained, products):
    make = Maker(FP32)
    args = *make_head(make, 9), make(37), "mean", -100, 0.1, 3.0
    _, *truth = step(stock, *copy_to(args, "cpu"))
    args = copy_to(args, device)
    leaves = [args[i].requires_grad_() for i in trained]
    with FlopCounterMode(display=False) as counter:
        result = loss(*args)
        grads = torch.autograd.grad(result, leaves) if leaves else ()
    assert counter.get_total_flops() == products * 2 * 9 * 37 * 48
    expected = tuple(truth[min(i, 2)] for i in trained)
    torch.testing.assert_close(grads, expected, check_device=False)


def test_a_program_exported_for_inference_trains():
    class Head(torch.nn.Module):
        def forward(self, *args):
            return loss(*args)

    head = make_head(Maker(FP32), 9)
    program = torch.export.export(Head(), head).run_decompositions()
    torch.testing.assert_close(step(program.module(), *head), step(stock, *head))


def test_one_compiled_graph_takes_any_sizes():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *at: loss(*at), backend=counter, dynamic=True, fullgraph=True)
    for tokens, vocab in (9, 37), (14, 50):
        head = make_head(Maker(FP32), tokens, vocab=vocab)
        torch.testing.assert_close(step(compiled, *head), step(stock, *head))
    assert counter.frame_count == 1


def test_autocast_lowers_the_product_but_not_the_loss(device):
    head = make_head(Maker(FP32), 9)
    with torch.autocast(device, BF16):
        actual = step(loss, *copy_to(head, device))
    x, weight, target = copy_to(head, device)
    expected = step(loss, x.to(BF16), weight.to(BF16), target)
    assert [result.dtype for result in actual] == [FP32] * 3
    assert all(torch.equal(a, b.float()) for a, b in zip(actual, expected, strict=True))


@pytest.mark.slow
def test_the_npus_longest_steps_with_a_ragged_second_one(npu):
    make = Maker(FP16)
    x, weight, target = make_head(make, 3100, vocab=2101, hidden=41)
    target[0] = 2100
    assert_steps_like_stock((x, weight, target, make(2101), "none", -100, 0.1), npu)


def test_a_weight_that_is_read_in_place_and_fills_no_whole_block(npu):
    x, weight, target = make_head(Maker(BF16), 5, vocab=2101)
    target[0], target[2], target[3] = 52, 53, 2100  # The first block has 53 rows.
    assert_steps_like_stock((x, weight, target, None, "none"), npu)


def test_kept_logits_return_to_their_rows_in_several_parts(npu, monkeypatch):
    from pypto_ops.kernels.loss import linear_cross_entropy

    monkeypatch.setattr(linear_cross_entropy, "SPREAD_LOGITS", 1)
    assert_steps_like_stock((*make_head(Maker(BF16), 200, vocab=380), None, "none"), npu)


@pytest.mark.slow_when(device="npu")
def test_a_real_vocabulary(device):
    assert_steps_like_stock(make_head(Maker(BF16), 4, vocab=151_936, hidden=8), device)


def test_a_weight_beyond_the_npus_indices_is_declined(npu):
    from pypto_ops.kernels.loss.linear_cross_entropy import linear_cross_entropy

    x, target = torch.empty(1, 16_384, dtype=BF16, device=npu), torch.zeros(1, device=npu).long()
    with pytest.raises(pypto_ops.Unsupported, match="elements, got 2489319424"):
        linear_cross_entropy(
            x, x.expand(151_936, -1), target, None, -100, 0.0, None, False, 1.0, False, False
        )


def launches_of_a_step(npu, tokens, hidden, vocab, smoothing=0.0):
    """With smoothing there is a bias too."""
    x, weight = (torch.empty(rows, hidden, dtype=BF16, device=npu) for rows in (tokens, vocab))
    target = torch.zeros(tokens, dtype=torch.int64, device=npu)
    bias = weight.new_empty(vocab) if smoothing else None
    with hollow(), capture() as calls:
        step(loss, x, weight, target, bias, "mean", -100, smoothing)
    return calls


@pytest.mark.slow_unless(launches=1)
@pytest.mark.parametrize(("room", "launches"), [(1 << 29, 1), (0, 2)])
def test_a_real_head_fits_a_card(npu, fits_a_card, monkeypatch, room, launches):
    monkeypatch.setattr(_token_losses, "MOST_KEPT_LOGITS", room)
    real, short = (
        launches_of_a_step(npu, tokens, 1024, vocab)
        for tokens, vocab in ((2048, 151_936), (1100, 2129))
    )
    assert len(real) == launches
    assert [call.variant for call in real] == [call.variant for call in short]
    assert all(demands(call).workspace <= 256 << 20 for call in real)
    fits_a_card(*short)


@pytest.mark.slow
def test_a_wide_head_with_a_bias_and_smoothing_fits_the_workspace(npu):
    calls = launches_of_a_step(npu, 2500, 8192, 4096, smoothing=0.1)
    assert len(calls) == 2
    assert all(demands(call).workspace <= 256 << 20 for call in calls)
