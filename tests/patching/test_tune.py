"""`tune`, against a clock that charges a chosen price for each op."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pypto_ops
from pypto_ops.patching import tuning


class Clock(TorchDispatchMode):
    """A tick for each call; the ops in `slow` take a hundred, and our others are free."""

    def __init__(self, slow):
        super().__init__()
        self.slow, self.now, self.seen = slow, 0, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.seen.add(name)
        self.now += 100 * (name in self.slow) if func.namespace == "pypto" else 1
        return func(*args, **(kwargs or {}))


@pytest.fixture
def clock(monkeypatch):
    with Clock(slow={"attention", "add_rms_norm"}) as mode:
        monkeypatch.setattr(tuning, "perf_counter", lambda: mode.now)
        monkeypatch.setattr(tuning, "_ROUNDS", 1)
        yield mode


def test_keeps_only_the_ops_that_win(tiny, tokens, logits, calls, clock):
    model = tiny("llama", num_hidden_layers=1)
    report = pypto_ops.tune(model, input_ids=tokens)
    assert {entry.op for entry in report.skipped} == clock.slow
    assert "did not make the model faster" in report.skipped[0].reason
    kept = {"linear", "rms_norm", "rope", "swiglu"}
    assert {entry.op for entry in report.patched} == set(calls(logits, model)) == kept


def test_leaves_the_callers_cache_alone(tiny, tokens, clock):
    model = tiny(num_hidden_layers=1)
    with torch.no_grad():
        cache = model(tokens).past_key_values
    pypto_ops.tune(model, input_ids=tokens[:, :1], past_key_values=cache)
    assert cache.get_seq_length() == 9


@pytest.mark.slow
def test_times_a_training_step_and_leaves_no_trace(tiny, tokens, clock):
    model = tiny(num_hidden_layers=1, attention_dropout=0.5).train()
    random_state = torch.get_rng_state()
    pypto_ops.tune(model, input_ids=tokens, labels=tokens)
    assert "embedding_dense_backward" in clock.seen
    assert all(weight.grad is None for weight in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.slow
def test_times_generation(tiny, tokens, clock):
    pypto_ops.tune(tiny(num_hidden_layers=1), input_ids=tokens, max_new_tokens=2)
    assert "argmax" in clock.seen


@pytest.mark.parametrize(
    ("inputs", "error"), [({}, ValueError), ({"input_ids": torch.tensor([[999]])}, IndexError)]
)
def test_a_failure_keeps_the_earlier_choice(inputs, error, pair, logits, calls):
    model = pair(ops="swiglu")[1]
    with pytest.raises(error):
        pypto_ops.tune(model, **inputs)
    assert calls(logits, model) == {"swiglu": 2}
