import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import pypto_ops
from pypto_ops.core.maker import Maker
from pypto_ops.ops.linear_cross_entropy import make_head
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
    words = torch.distributions.Categorical(logits=logits)
    own, entropy = words.log_prob(target * counts), words.entropy()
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
    ("tokens", "words", "hidden", "cap"),
    [(1700, 75, 17, 2.0), (21, 3301, 33, None), (45, 131, 1091, None)],
)
def test_several_blocks_of_each_axis(product_path, dtype, used, tokens, words, hidden, cap):
    make = Maker(dtype)
    head = make_head(make, tokens, words=words, hidden=hidden)
    assert_steps_like_plain(used, (*head, make(words), -100, 0.7, 1.5, cap, True))


@pytest.mark.parametrize("threads", [1, 7])
def test_of_equal_words_the_first_is_the_argmax(with_threads, threads):
    """Whole numbers tie exactly, within a block of words and across blocks and threads."""
    weight = torch.randint(-1, 2, (4000, 4)).float()
    x = torch.randint(-2, 3, (600, 4)).float()
    logits = x @ weight.T
    is_top = logits == logits.amax(-1, keepdim=True)
    first, any_top = logits.argmax(-1), is_top.float().multinomial(1)[:, 0]
    target = torch.stack([first, any_top, torch.randint(4000, [600])]).gather(
        0, torch.arange(600)[None] % 3
    )[0]
    results = with_threads(threads, lambda: log_probs(x, weight, target, details=True))
    assert torch.equal(results[2], target == first)


def test_forbidden_words_add_nothing_to_the_entropy(device):
    make = Maker(FP32)
    x, weight, target = make_head(make, 6, words=380)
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


def test_a_nearly_sure_word_keeps_its_digits():
    x, weight, target = torch.ones(1, 1), torch.tensor([[0.0], [30.0]]), torch.tensor([1])
    own, entropy, _, _ = log_probs(x, weight, target, details=True)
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
