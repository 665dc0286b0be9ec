import contextlib
import threading

import pytest
import torch

import pypto_ops
from pypto_ops import override_aten

CALLS = {
    "method": lambda x, mask, value: x.masked_fill(mask, value),
    "in place": lambda x, mask, value: x.masked_fill_(mask, value),
    "function": lambda x, mask, value: torch.masked_fill(x, mask=mask, value=value),
    "operator": lambda x, mask, value: torch.ops.aten.masked_fill_(x, mask, value),
}


@contextlib.contextmanager
def our_calls():
    names = []
    with torch.autograd.profiler.profile() as profile:
        yield names
    names += [event.name for event in profile.function_events if event.name.startswith("pypto::")]


def inputs(device="cpu", dtype=torch.float32):
    return torch.arange(6).view(2, 3).to(device, dtype), torch.tensor([1, 0, 1]).bool().to(device)


def is_overridden():
    with our_calls() as names:
        torch.masked_fill(*inputs(), 0)
    return bool(names)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("tensor_value", [False, True])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_every_spelling_runs_our_op(call, tensor_value, mode, device):
    x, mask = inputs(device)
    value = torch.tensor(-1.0, device=device) if tensor_value else -1
    with override_aten(), mode(), our_calls() as names, pypto_ops.record() as calls:
        result = call(x, mask, value)
    assert result.tolist() == [[-1, 1, -1], [-1, 4, -1]]
    assert names
    assert [call.fallback for call in calls] == ([] if device == "cpu" else [None])
    stock_x, _ = inputs()
    assert (result is x) == (call(stock_x, mask.cpu(), -1) is stock_x)
    assert torch.equal(x.cpu(), stock_x)
    assert x._version == stock_x._version


@pytest.mark.parametrize("name", ["masked_fill", "masked_fill_"])
def test_gradients_are_atens(name, device):
    x, mask = inputs(device)
    value = torch.tensor(2.0, device=device, requires_grad=True)
    with override_aten():
        getattr(x.requires_grad_() * 3, name)(mask, value).sum().backward()
        with pytest.raises(RuntimeError, match="leaf Variable"):
            x.masked_fill_(mask, 0)
    assert x.grad.tolist() == [[0, 3, 0], [0, 3, 0]]
    assert value.grad.item() == 4


def test_reaches_calls_inside_torch():
    attention = torch.nn.MultiheadAttention(4, 1)
    x, padding = torch.randn(3, 4), torch.tensor([False, False, True])
    with override_aten(), our_calls() as names:
        actual, _ = attention(x, x, x, key_padding_mask=padding)
    assert names
    assert torch.equal(actual, attention(x, x, x, key_padding_mask=padding)[0])


def test_falling_back_to_aten_on_the_npu_does_not_recurse(npu):
    with override_aten(), pypto_ops.record() as calls:
        result = torch.masked_fill(*inputs(npu, torch.int64), 2**53 + 1)
    assert result.tolist() == [[2**53 + 1, 1, 2**53 + 1], [2**53 + 1, 4, 2**53 + 1]]
    (call,) = calls
    assert "int64" in call.fallback


def test_falling_back_to_aten_on_the_cpu_does_not_recurse():
    base = torch.zeros(4)
    with override_aten():
        base.unfold(0, 2, 1).masked_fill_(torch.tensor([[0, 1], [0, 0], [0, 0]]).bool(), 7)
    assert base.tolist() == [0, 7, 0, 0]


def test_other_devices_keep_atens_kernel():
    with override_aten(), our_calls() as names:
        assert torch.masked_fill(*inputs("meta"), 0).shape == (2, 3)
    assert not names


def test_compiles_and_transforms_inside_the_block():
    x, mask = inputs()
    expected = x.masked_fill(mask, -1)
    with override_aten():
        compiled = torch.compile(CALLS["method"], backend="aot_eager", fullgraph=True)
        assert torch.equal(compiled(x, mask, -1), expected)
        assert torch.equal(torch.vmap(lambda row: row.masked_fill(mask, -1))(x), expected)


@pytest.mark.filterwarnings("error")
def test_nests_and_leaves_the_dispatcher_as_it_was():
    def tables():
        names = [f"masked_fill{end}.{form}" for end in ("", "_") for form in ("Scalar", "Tensor")]
        return [torch._C._dispatch_dump_table(f"aten::{name}") for name in names]

    before = tables()
    for _ in range(2):
        with override_aten():
            with override_aten():
                assert is_overridden()
            assert is_overridden()
        assert not is_overridden()
    assert tables() == before


def test_errors_neither_end_it_early_nor_leave_it_on():
    x, mask = inputs(dtype=torch.float16)
    with override_aten():
        with pytest.raises(RuntimeError, match="overflow"):
            x.masked_fill_(mask, -1e9)
        assert is_overridden()
    with pytest.raises(KeyError), override_aten():
        raise KeyError
    assert not is_overridden()


def test_lasts_until_the_last_thread_leaves():
    entered, leave = threading.Event(), threading.Event()

    def other():
        with override_aten():
            entered.set()
            leave.wait()

    thread = threading.Thread(target=other)
    with override_aten():
        thread.start()
        entered.wait()
    outlasted = is_overridden()
    leave.set()
    thread.join()
    assert outlasted
    assert not is_overridden()
