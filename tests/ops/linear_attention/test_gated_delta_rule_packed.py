import math
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from pypto_ops.core.op import OPS
from pypto_ops.testing.maker import copy_to

delta_rule = torch.ops.pypto.gated_delta_rule
BACKWARD = OPS[torch.ops.pypto._gated_delta_rule_backward.default]

# Empty documents first, last and together, single tokens, and ends in and at the edge of a chunk.
ROWS = [[0, 0, 1, 129, 130, 135, 270], [0, 33, 33, 33, 269, 270, 270]]


def packed(offsets, heads=(2, 4), sizes=(16, 12)):
    """The arguments up to the initial state, and the gradients of both results."""
    batch, tokens = len(offsets), offsets[0][-1]
    q, k = torch.randn(2, batch, tokens, heads[0], sizes[0])
    v, d_out = torch.randn(2, batch, tokens, heads[1], sizes[1])
    g, beta = -0.05 * torch.rand(v.shape[:3]), torch.rand(v.shape[:3])
    state, d_state = torch.randn(2, batch * (len(offsets[0]) - 1), heads[1], *sizes)
    return q, k, v, g, beta, state, d_out, d_state


def results(tensors, offsets=None, device="cpu"):
    """What has a value for each token, and what has one for each document, gradients included."""
    *args, d_out, d_state = copy_to(tensors, device)
    out, final = delta_rule(*(x.requires_grad_() for x in args), True, offsets)
    *grads, d_initial = torch.autograd.grad((out, final), args, (d_out, d_state))
    return [x.detach().cpu() for x in (out, *grads)], [final.detach().cpu(), d_initial.cpu()]


def documents(offsets):
    spans = [(b, slice(*span)) for b, row in enumerate(offsets) for span in pairwise(row)]
    return enumerate(spans)


def test_each_document_is_as_it_is_alone(device):
    tensors = *sequences, state, d_out, d_state = packed(ROWS)
    by_token, by_document = results(tensors, torch.tensor(ROWS), device)
    for i, at in documents(ROWS):
        alone = *(x[at] for x in sequences), state[i], d_out[at], d_state[i]
        expected = results([x[None] for x in alone])
        actual = [x[at][None] for x in by_token], [x[i][None] for x in by_document]
        exact = {"rtol": 0, "atol": 0} if device == "cpu" else {}
        assert_close(actual, expected, **exact)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_poison_stays_in_its_document(poison, device):
    tensors, offsets = packed(ROWS), torch.tensor(ROWS)
    clean = results(tensors, offsets, device)
    spoiled = {1, 3, 5, 6, 10}
    *sequences, state, d_out, d_state = tensors
    for i, at in documents(ROWS):
        if i in spoiled:
            for x in (*(x[at] for x in (*sequences, d_out)), state[i], d_state[i]):
                x.fill_(poison)
    dirty = results(tensors, offsets, device)
    for i, at in documents(ROWS):
        for index, before, after in zip((at, i), clean, dirty, strict=True):
            for x, y in zip(before, after, strict=True):
                assert not y[index].isfinite().any() if i in spoiled else x[index].equal(y[index])


def test_the_reference_of_backward_takes_offsets():
    *args, d_out, d_state = packed(ROWS)
    args = d_out, d_state, *args, True, torch.tensor(ROWS)
    assert_close(BACKWARD.reference(*args), BACKWARD(*args))


def test_a_row_of_no_tokens_keeps_its_states(device):
    *_, state, _, d_state = tensors = packed([[0, 0, 0]])
    assert_close(results(tensors, torch.tensor([0, 0, 0]), device)[1], [state, d_state])


@pytest.mark.parametrize("offsets", [[0, 2, 5], [[0, 2, 5]]])
@pytest.mark.parametrize("batch", [1, 2])
def test_vmap_keeps_each_sample_its_states(batch, offsets):
    stacks = [x.unflatten(0, (3, -1)) for x in packed([[0, 2, 5]] * 3 * batch)[:6]]

    def one(*args):
        return delta_rule(*args, True, torch.tensor(offsets))

    expected = zip(*(one(*sample) for sample in zip(*stacks, strict=True)), strict=True)
    assert_close(torch.vmap(one)(*stacks), tuple(map(torch.stack, expected)))
