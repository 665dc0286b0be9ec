"""The backend finds a linear layer and its cross-entropy, where nothing else reads the logits."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import cross_entropy

from .tracing import Rewriting, assert_trains_like_eager, cases, check

LOSS = "linear_cross_entropy"
WORDS = 6  # As many as there are tokens in a row, so that mixing up the axes raises no error.


def inputs(tokens=WORDS, dtype=torch.float32):
    target = torch.randint(WORDS, (2, tokens))
    target[0, 1] = -100
    return torch.randn(2, tokens, 8, dtype=dtype), torch.randn(WORDS, 8, dtype=dtype), target


def flat(logits, target, **options):
    return cross_entropy(logits.reshape(-1, logits.size(-1)), target.reshape(-1), **options)


def shifted_logits(x, w, t):
    logits = F.linear(x, w).float()[..., :-1, :].contiguous()
    return torch.nn.CrossEntropyLoss()(logits.view(-1, WORDS), t[..., 1:].contiguous().view(-1))


def sizes_from_logits(x, w, t):
    logits = x @ w.T
    batch, tokens, words = logits.shape
    return cross_entropy(logits.view(batch * tokens, words), t.view(batch * tokens))


def capped(logits, inner=3.0, outer=3.0):
    return torch.tanh(logits / inner) * outer


def with_accuracy(x, w, t):
    logits = F.linear(x, w)
    return flat(logits, t), logits.argmax(-1)


def with_a_banned_word(x, w, t):
    logits = F.linear(x, w)
    logits[..., 0] = -9
    return flat(logits, t)


def input_is_overwritten(x, w, t):
    logits = F.linear(x, w)
    x.zero_()
    return flat(logits, t)


FOUND = {
    "plain": lambda x, w, t: cross_entropy(F.linear(x[0], w, w[:, 0]), t[0]),
    "one token": lambda x, w, t: cross_entropy(F.linear(x[0, 0], w), t[0, 0]),
    "shifted logits": shifted_logits,
    "sizes from the logits": sizes_from_logits,
    "a weight by columns": lambda x, w, t: flat(x @ w.t().contiguous(), t),
    "transposed": lambda x, w, t: cross_entropy(
        F.linear(x, w).transpose(1, 2), t, reduction="none"
    ),
    "permuted": lambda x, w, t: cross_entropy(F.linear(x, w).permute(0, 2, 1).float(), t),
    "last token": lambda x, w, t: cross_entropy(F.linear(x, w)[:, -1], t[:, 0]),
    "two selections": lambda x, w, t: cross_entropy(F.linear(x, w)[:, 1:][0], t[1, 1:]),
    "soft cap": lambda x, w, t: flat(capped(F.linear(x, w)).float(), t),
    "options": lambda x, w, t: cross_entropy(
        F.linear(x, w).flatten(0, 1), t.abs().flatten() % 5, None, None, 2, None, "sum", 0.1
    ),
}
LEFT = {
    "logits are read": with_accuracy,
    "logits are written": with_a_banned_word,
    "input is overwritten": input_is_overwritten,
    "a bias for each token": lambda x, w, t: cross_entropy(F.linear(x[0], w, w[:, :6]), t[0]),
    "words are sliced": lambda x, w, t: flat(F.linear(x, w)[..., 1:], t % 5),
    "words are regrouped": lambda x, w, t: flat(F.linear(x, w).view(2, 12, 3)[:, :6], t % 3),
    "sliced after a view": lambda x, w, t: flat(F.linear(x, w).view(6, 2, 6)[1:], t[:, 1:]),
    "not transposed": lambda x, w, t: cross_entropy(F.linear(x, w), t),
    "transposed matrix": lambda x, w, t: cross_entropy(F.linear(x[0], w).t(), t[0]),
    "class weights": lambda x, w, t: flat(F.linear(x, w), t, weight=w[:, 0].abs()),
    "probabilities": lambda x, w, t: cross_entropy(F.linear(x[0], w), x[1, :, :6].softmax(-1)),
    "narrowed": lambda x, w, t: flat(F.linear(x, w).bfloat16().float(), t),
    "uneven cap": lambda x, w, t: flat(capped(F.linear(x, w), outer=4.0), t),
    "two caps": lambda x, w, t: flat(capped(capped(F.linear(x, w))), t),
    "scaled": lambda x, w, t: flat(F.linear(x, w) / 2, t),
    "batched weights": lambda x, w, t: flat(x @ x.mT, t),
}


@cases({name: (fn, [LOSS] * (name in FOUND)) for name, fn in (FOUND | LEFT).items()})
def test_spellings(fn, expected):
    assert check(fn, *inputs(), rewrites=[LOSS]).applied == expected


def test_says_that_the_logits_are_read():
    backend = check(with_accuracy, *inputs(), rewrites=[LOSS])
    assert backend.reasons == {LOSS: "an intermediate value is used elsewhere"}


@pytest.mark.parametrize("fn", [shifted_logits, sizes_from_logits])
def test_trains_with_any_number_of_tokens(fn):
    backend = Rewriting(autograd=True)
    compiled = backend.compile(fn, dynamic=True)
    for tokens in (5, 9):
        assert_trains_like_eager(compiled, fn, *inputs(tokens))
    assert backend.applied == [LOSS]


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_keeps_the_losss_dtype(autocast):
    def fn(x, w, t):
        with torch.autocast("cpu", enabled=autocast):
            return flat(F.linear(x, w), t, reduction="none")

    x, w, t = inputs(16, torch.float32 if autocast else torch.bfloat16)
    assert check(fn, x, w, t, rewrites=[LOSS]).applied == [LOSS]
