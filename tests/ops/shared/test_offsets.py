"""What all the ops that take packed sequences have in common."""

import pytest
import torch

import pypto_ops
from pypto_ops.ops.shared.offsets import offset_rows, read_offsets, send_table, token_documents
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.gradients import gradients
from pypto_ops.testing.maker import copy_to, samples

PACKED = [op for op in library_ops() if op.read_on_host]


def packed_sample(op):
    """A sample's arguments before `offsets`, and its offsets."""
    at = op.argument_names.index("offsets")
    every = map(op.with_defaults, samples(op, torch.float32))
    return next((args[:at], args[at]) for args in every if args[at] is not None)


def bad_values(offsets):
    """Only the last row is wrong."""
    tokens = int(offsets.max())
    for message, place, value in [
        ("start at 0", 0, 1),
        ("start at 0", 0, -1),
        ("never fall", 1, -1),
        ("never fall", 1, 2**32),
        ("end at the number of tokens", -1, tokens + 1),
        ("end at the number of tokens", -1, tokens + 2**32),
    ]:
        wrong = offsets.to(torch.int64, copy=True)
        wrong.view(-1, wrong.shape[-1])[-1, place] = value
        yield f"^offsets must {message}", wrong
    yield "^offsets must end", offsets.clamp(max=tokens - 1)


def test_each_token_finds_its_document(npu):
    def documents(offsets):
        return token_documents(offset_rows(offsets, 5, offsets.device), 5)

    offsets = torch.tensor([[0, 0, 2, 3, 5], [0, 4, 5, 5, 5]], dtype=torch.int32)
    expected = [[1, 1, 2, 3, 3], [0, 0, 0, 0, 1]]
    assert documents(offsets).tolist() == expected
    assert torch.vmap(documents, 1)(offsets.T)[:, 0].tolist() == expected
    assert documents(offsets.to("meta")).shape == (2, 5)
    with pytest.raises(RuntimeError, match="offsets must start"):
        torch.vmap(documents)(offsets + 1)
    table = send_table(read_offsets(offsets[0].long().to(npu), 2, 5), npu)
    assert table.dtype == torch.int32
    assert table.tolist() == [offsets[0].tolist()] * 2


def test_bad_values_are_refused_on_every_path(npu):
    for op in PACKED:
        args, offsets = packed_sample(op)
        first, *rest = args
        for message, wrong in bad_values(offsets):
            for call in (*args, wrong), copy_to((*args, wrong), npu), (*copy_to(args, npu), wrong):
                with pytest.raises(RuntimeError, match=message):
                    op(*call)
            with pytest.raises(RuntimeError, match=message):
                torch.func.vjp(lambda x: op(x, *rest, wrong), first)  # noqa: B023


@pytest.mark.parametrize(("batch", "tokens"), [(1, 0), (0, 2)])
def test_bad_values_are_refused_with_nothing_to_compute(batch, tokens, device):
    x, offsets = torch.ones(batch, tokens, 1, 16, device=device), torch.tensor([0, 3])
    gate, weight, ops = x[..., 0], x.new_ones(16, 4), torch.ops.pypto
    for op, args in [
        (ops.attention, [x.transpose(1, 2)] * 3),
        (ops.causal_conv1d, (x[:, :, 0].mT, weight)),
        (ops.gated_delta_rule, (x, x, x, gate, gate)),
    ]:
        with pytest.raises(RuntimeError, match=r"^offsets must end"):
            op(*args, offsets=offsets)


def test_offsets_may_stay_on_the_cpu(npu):
    for op in PACKED:
        args, offsets = packed_sample(op)
        with pypto_ops.record() as calls:
            actual = gradients(op, op, (*copy_to(args, npu), offsets))
        expected = gradients(op, op, copy_to((*args, offsets), npu))
        assert calls[0].op == op.name
        assert all(map(torch.equal, actual, expected))
