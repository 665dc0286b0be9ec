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
        ("not decrease", 1, -1),
        ("not decrease", 1, 2**32),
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


def packed_calls():
    """Each op's reference, with an input and a result of shape [batch, tokens, 2, 4]."""
    by_name, weight, bias = {op.name: op.reference for op in PACKED}, torch.ones(8, 3), torch.eye(6)

    def attention(x, offsets):
        heads = [x.transpose(1, 2)] * 3
        return by_name["attention"](*heads, bias, False, None, offsets).transpose(1, 2)

    def causal_conv1d(x, offsets):
        return by_name["causal_conv1d"](x.flatten(2).mT, weight, None, True, offsets).mT.view_as(x)

    def gated_delta_rule(x, offsets):
        gate = x[..., 0].sigmoid()
        return by_name["gated_delta_rule"](x, x, x, -gate, gate, None, True, offsets)[0]

    functions = attention, causal_conv1d, gated_delta_rule
    assert {function.__name__ for function in functions} == by_name.keys()
    return functions


def test_a_reference_keeps_a_nan_in_its_document_with_mapped_offsets():
    x, offsets = torch.randn(2, 1, 6, 2, 4), torch.tensor([[0, 2, 2, 4, 6], [0, 1, 3, 6, 6]])
    others = torch.tensor([[1, 1, 0, 0, 1, 1], [1, 0, 0, 1, 1, 1]]).bool()[:, None]
    poisoned = x.index_fill(2, torch.tensor(2), torch.nan)
    for function in packed_calls():

        def with_gradient(x, offsets, function=function):
            out, pull = torch.func.vjp(lambda x: function(x, offsets), x)
            return torch.stack([out, *pull(out)], -1)

        expected = torch.stack([*map(with_gradient, x, offsets)])
        torch.testing.assert_close(torch.vmap(with_gradient)(x, offsets), expected)
        actual = torch.vmap(with_gradient)(poisoned, offsets)
        assert actual[:, :, 2].isnan().all()
        torch.testing.assert_close(actual[others], expected[others])


def test_the_masks_gradient_keeps_a_nan_in_its_document_with_mapped_offsets():
    def mask_gradient(x, offsets):
        backward = torch.ops.pypto._attention_mask_backward
        return backward(x, x, x, x, torch.eye(5), False, None, offsets)

    x, offsets = torch.randn(2, 1, 2, 5, 4), torch.tensor([[0, 2, 5], [0, 3, 5]])
    x[..., 4, :] = torch.nan
    expected = torch.stack([*map(mask_gradient, x, offsets)])
    assert expected[:, :2, :2].isfinite().all()
    torch.testing.assert_close(torch.vmap(mask_gradient)(x, offsets), expected, equal_nan=True)


@pytest.mark.parametrize("is_expanded", [False, True])
def test_a_huge_batch_of_no_tokens_returns_at_once(is_expanded, npu):
    offsets = torch.zeros(2, dtype=torch.int64).expand((2**40, 2) if is_expanded else 2)
    by_name = {op.name: op for op in PACKED}
    for name, shapes, rest in [
        ("attention", [(2**40, 1, 0, 2)] * 3, (None, True, None)),
        ("causal_conv1d", [(2**40, 2, 0), (2, 4)], (None, True)),
    ]:
        for function, device in (by_name[name].reference, "cpu"), (by_name[name], npu):
            tensors = [torch.ones(shape, device=device, requires_grad=True) for shape in shapes]
            out = function(*tensors, *rest, offsets)
            assert out.shape == shapes[0]
            out.backward(out.detach())
            assert tensors[0].grad.shape == shapes[0]


def test_offsets_may_stay_on_the_cpu(npu):
    for op in PACKED:
        args, offsets = packed_sample(op)
        with pypto_ops.record() as calls:
            actual = gradients(op, op, (*copy_to(args, npu), offsets))
        expected = gradients(op, op, copy_to((*args, offsets), npu))
        assert calls[0].op == op.name
        assert all(map(torch.equal, actual, expected))
