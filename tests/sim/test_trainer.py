"""`Trainer` and accelerate choose the NPU. A real one must pass these too."""

import accelerate
import pytest
import torch
import transformers

import pypto_ops

TOKENS = torch.randint(96, (4, 9), generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def _forget_the_device():
    """accelerate keeps its first choice for the whole process."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def trainer(folder, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=96, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    pypto_ops.patch(model, "swiglu")
    defaults = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    defaults |= {"report_to": "none", "save_steps": 1, "logging_steps": 1}
    arguments = transformers.TrainingArguments(folder, **defaults | settings)
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    return transformers.Trainer(model, arguments, None, data, data)


def test_trainer_trains_evaluates_and_resumes_there(npu, tmp_path):
    on_cpu = trainer(tmp_path / "cpu", use_cpu=True)
    expected = on_cpu.train().training_loss, on_cpu.evaluate()["eval_loss"]
    assert on_cpu.model.device.type == "cpu"

    on_npu = trainer(tmp_path)
    with pypto_ops.record() as calls:
        losses = on_npu.train().training_loss, on_npu.evaluate()["eval_loss"]
    assert on_npu.model.device.type == npu
    assert [call.op for call in calls].count("_swiglu_backward") == 2
    assert not any(call.fallback for call in calls)
    torch.testing.assert_close(torch.tensor(losses), torch.tensor(expected))

    resumed = trainer(tmp_path)
    resumed.train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.model.state_dict(), on_npu.model.state_dict())


@pytest.mark.parametrize(("flag", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision(flag, dtype, npu, tmp_path):
    made, seen = trainer(tmp_path, **{flag: True}), set()
    before = made.model.lm_head.weight.clone()
    made.model.lm_head.register_forward_hook(lambda *args: seen.add(args[2].dtype))
    made.train()
    after = made.model.lm_head.weight
    assert (after.device.type, seen) == (npu, {dtype})
    assert after.isfinite().all()
    assert not torch.equal(after, before)


def test_an_accelerator_puts_the_model_there(npu):
    assert accelerate.Accelerator().prepare(torch.nn.Linear(2, 2)).weight.device.type == npu
