import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import pypto_ops
from pypto_ops.core.maker import Maker
from pypto_ops.npu.launch import capture
from pypto_ops.ops.loss.linear_cross_entropy import make_head
from pypto_ops.sim._code import demands
from pypto_ops.sim._hollow import hollow
from pypto_ops.testing.compare import assert_computes
from pypto_ops.testing.maker import copy_to

log_probs = torch.ops.pypto.linear_log_probs
FP32, BF16 = torch.float32, torch.bfloat16


def plain(x, weight, target, bias, ignored, temperature, scale, cap, details):
    logits = F.linear(x, weight, bias)
    logits = scale * (logits if logits.dtype == torch.float64 else logits.float())
    if cap is not None:
        logits = (logits / cap).tanh() * cap
    logits, counts = logits / temperature, target != ignored
    vocab = torch.distributions.Categorical(logits=logits)
    own, entropy = vocab.log_prob(target * counts), vocab.entropy()
    return own * counts, entropy * counts, logits.argmax(-1) == target, logits.mean(-1) * counts


def step(function, used, *args):
    """The floating results, and the gradients through those that are `used`."""
    leaves = [a.requires_grad_() for a in args if torch.is_tensor(a) and a.is_floating_point()]
    results = function(*args)
    outputs = [results[i] for i in used]
    grads = [torch.linspace(1, -2 - i, len(args[0])).to(results[i]) for i in used]
    found = torch.autograd.grad(outputs, leaves, grads)
    return *(results[i].detach() for i in (0, 1, 3)), *found


def assert_steps_like_plain(used, args, device="cpu"):
    with pypto_ops.record() as calls:
        actual = step(log_probs, used, *copy_to(args, device))
    assert not [call.fallback for call in calls if call.fallback]
    assert_computes(actual, lambda *at: step(plain, used, *at), args)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1, 3)])
@pytest.mark.parametrize(
    ("tokens", "vocab", "hidden", "cap"),
    [(1700, 75, 17, 2.0), (21, 3301, 33, None), (45, 131, 1091, None)],
)
def test_several_blocks_of_each_axis(product_path, dtype, used, tokens, vocab, hidden, cap):
    make = Maker(dtype)
    head = make_head(make, tokens, vocab=vocab, hidden=hidden)
    assert_steps_like_plain(used, (*head, make(vocab), -100, 0.7, 1.5, cap, True))


@pytest.mark.slow_when(used=(0,))
@pytest.mark.parametrize("used", [(0,), (0, 1, 3)])
def test_several_blocks_of_each_axis_on_the_npu(npu, used):
    make = Maker(BF16)
    head = make_head(make, 250, vocab=300)
    assert_steps_like_plain(used, (*head, make(300), -100, 0.7, 1.5, None, True), npu)


def assert_the_first_of_equal_logits_is_the_argmax(tokens, vocab, hidden, device="cpu"):
    """Whole numbers tie exactly, within a vocabulary block and across blocks and threads."""
    weight, x = torch.zeros(vocab, hidden), torch.zeros(tokens, hidden)
    weight[:, :4], x[:, :4] = torch.randint(-1, 2, (vocab, 4)), torch.randint(-2, 3, (tokens, 4))
    logits = x @ weight.T
    is_top = logits == logits.amax(-1, keepdim=True)
    first, any_top = logits.argmax(-1), is_top.float().multinomial(1)[:, 0]
    target = torch.stack([first, any_top, torch.randint(vocab, [tokens])]).gather(
        0, torch.arange(tokens)[None] % 3
    )[0]
    results = log_probs(*copy_to((x, weight, target), device), temperature=0.5, details=True)
    assert torch.equal(results[2].cpu(), target == first)


@pytest.mark.parametrize("threads", [1, 7])
def test_of_equal_logits_the_first_is_the_argmax(with_threads, threads):
    with_threads(threads, lambda: assert_the_first_of_equal_logits_is_the_argmax(600, 4000, 4))


@pytest.mark.slow
def test_of_equal_logits_the_first_is_the_argmax_on_the_npu(npu):
    assert_the_first_of_equal_logits_is_the_argmax(200, 380, 48, npu)


@pytest.mark.slow_when(device="npu")
def test_forbidden_logits_add_nothing_to_the_entropy(device):
    make = Maker(FP32)
    x, weight, target = make_head(make, 6, vocab=380)
    bias = make(380).index_fill(0, torch.arange(300), -math.inf)
    target = target.abs() % 80

    def run(x, weight, target, bias):
        own, entropy, is_argmax, _ = log_probs(
            x.requires_grad_(), weight, target, bias, details=True
        )
        return own, entropy, is_argmax, *torch.autograd.grad((own + entropy).sum(), x)

    expected = run(x.clone(), weight[300:], target, bias[300:])
    actual = run(*copy_to((x, weight, target + 300, bias), device))
    torch.testing.assert_close(actual, expected, check_device=False)


def test_a_nearly_sure_word_keeps_its_digits(device):
    x, weight, target = torch.zeros(1, 48), torch.zeros(2, 48), torch.tensor([1])
    x[0, 0], weight[1, 0] = 1, 15
    own, entropy, _, _ = log_probs(*copy_to((x, weight, target), device), scale=2, details=True)
    rest = math.exp(-30)
    assert [own.item(), entropy.item()] == pytest.approx([-rest, 31 * rest], rel=1e-5, abs=0)


@pytest.mark.parametrize(("used", "products"), [((0,), 3), ((0, 1), 6)])
def test_an_entropy_that_is_only_logged_costs_no_product(used, products):
    head = make_head(Maker(BF16), 9)
    with FlopCounterMode(display=False) as counter:
        step(log_probs, used, *head, None, -100, 1.0, 1.0, None, True)
    assert counter.get_total_flops() == products * 2 * 9 * 37 * 48


def test_without_details_they_are_empty():
    x, weight, target = make_head(Maker(FP32), 2, 5)
    own, *details = log_probs(x, weight, target)
    assert torch.equal(own, -torch.ops.pypto.linear_cross_entropy(x, weight, target, None, "none"))
    assert [each.shape for each in details] == [(2, 5, 0)] * 3


def launches_of_a_step(npu, tokens, hidden, vocab, temperature=0.7):
    x, weight = (torch.empty(rows, hidden, dtype=BF16, device=npu) for rows in (tokens, vocab))
    target = torch.zeros(tokens, dtype=torch.int64, device=npu)
    with capture() as calls:
        step(log_probs, (0, 1), x, weight, target, None, -100, temperature, 1.0, None, True)
    assert len(calls) == 3
    return calls


def test_a_new_temperature_needs_no_new_compile(npu):
    first, second = (launches_of_a_step(npu, 9, 48, 37, each) for each in (0.7, 1.3))
    assert [call.variant for call in first] == [call.variant for call in second]


@pytest.mark.slow
def test_a_real_head_fits_a_card(npu, fits_a_card):
    with hollow():
        real, short = (
            launches_of_a_step(npu, tokens, 1024, vocab)
            for tokens, vocab in ((2048, 151_936), (1100, 2129))
        )
    assert [call.variant for call in real] == [call.variant for call in short]
    assert all(demands(call).workspace <= 256 << 20 for call in real)
    fits_a_card(*short)
