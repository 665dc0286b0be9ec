"""TRL's trainers on a patched model: the same logs as stock, with their head on our op."""

import copy
import math

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from trl.trainer import utils

import pypto_ops

WORDS = [f"w{index}" for index in range(96)]
HEAD = "linear_cross_entropy"  # The name of the op's inner op.
SETTINGS = {"max_steps": 2, "per_device_train_batch_size": 4, "logging_steps": 1, "use_cpu": True}
SETTINGS |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "bf16": False}
SETTINGS |= {"optim": "sgd", "learning_rate": 0.1}
EVERYTHING = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"


def tokenizer():
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(WORDS, range(96), strict=True)))
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.add_special_tokens(WORDS[:2])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="w0", eos_token="w1"
    )


def texts(*columns):
    def text(row, column):
        return (
            " ".join(WORDS[20 + (7 * row + 11 * i * column) % 70] for i in range(3 + row % 4)) + " "
        )

    rows = [{name: text(row, i) for i, name in enumerate(columns, 1)} for row in range(8)]
    return datasets.Dataset.from_list(rows)


def sft(model, folder, adapter, **settings):
    config = trl.SFTConfig(folder, **SETTINGS | settings)
    data = {"train_dataset": texts("prompt", "completion"), "processing_class": tokenizer()}
    return trl.SFTTrainer(model, config, **data, peft_config=adapter)


def dpo(model, folder, adapter, **settings):
    config = trl.DPOConfig(folder, **SETTINGS | settings)
    data = {"train_dataset": texts("prompt", "chosen", "rejected"), "processing_class": tokenizer()}
    reference = None if adapter else copy.deepcopy(model)
    return trl.DPOTrainer(model, reference, config, **data, peft_config=adapter)


def grpo(model, folder, adapter, **settings):
    def reward(completion_ids, **_):
        return [sum(ids) / 100 for ids in completion_ids]

    settings |= {"num_generations": 2, "max_completion_length": 5, "temperature": 0.8}
    config = trl.GRPOConfig(folder, **SETTINGS | settings)
    data = {"train_dataset": texts("prompt"), "processing_class": tokenizer()}
    return trl.GRPOTrainer(model, reward, config, **data, peft_config=adapter)


def logs(trainer):
    trainer.train()
    timed = "time", "second"
    rows = trainer.state.log_history
    return [{k: v for k, v in row.items() if not any(t in k for t in timed)} for row in rows]


@pytest.fixture
def build(tiny, tmp_path):
    def trainer(kind, lora=False, family="qwen3", **settings):
        adapter = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1) if lora else None
        return kind(tiny(family), str(tmp_path), adapter, **settings)

    return trainer


@pytest.mark.slow_when(settings=[{"lora": True}, {"lora": True, "beta": 0.1}])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (sft, {}),
        (sft, {"lora": True, "family": "granite"}),
        (sft, {"family": "qwen3_moe", "loss_type": "dft", "gradient_accumulation_steps": 2}),
        (dpo, {"use_weighting": True}),
        (dpo, {"lora": True}),
        (grpo, {"entropy_coef": 0.1}),
        (grpo, {"lora": True, "beta": 0.1}),
    ],
)
def test_a_trainer_logs_what_stock_logs(kind, settings, build, calls):
    expected, trainer, actual = logs(build(kind, **settings)), build(kind, **settings), []
    report = pypto_ops.patch(trainer, strict=True)
    assert "linear_log_probs" in {entry.op for entry in report.patched}
    counts = calls(lambda: actual.extend(logs(trainer)))
    assert counts[HEAD] >= 2
    assert bool(counts["lora_linear"]) == ("lora" in settings)
    assert bool(counts["linear_log_probs_backward"]) == ("entropy_coef" in settings)
    assert actual == [pytest.approx(row, rel=1e-4, abs=1e-5, nan_ok=True) for row in expected]
    assert pypto_ops.report(trainer) == report


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dpo_starts_level_with_its_reference(lora, dtype, tiny, tmp_path):
    adapter = peft.LoraConfig(target_modules="all-linear") if lora else None
    trainer = dpo(tiny().to(dtype), str(tmp_path), adapter, bf16=True, max_steps=1)
    report = pypto_ops.patch(trainer)
    assert any(entry.module == "ref_model" for entry in report.patched) != lora
    assert logs(trainer)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.fixture
def score(tokens):
    labels = tokens.masked_fill(torch.arange(9) < 3, -100)
    return lambda model, **more: model(tokens, labels=labels, fused_lm_head=True, **more)


def with_head(model, **settings):
    utils.add_fused_lm_head(model, 0.7, outputs=EVERYTHING, **settings)
    return model


@pytest.mark.parametrize("family", ["llama", "gemma3", "cohere", "phi"])
def test_every_output_with_scales_caps_and_a_bias(family, tiny, score, calls, close):
    cap = {"final_logit_softcapping": 2.0} if family == "gemma3" else {}
    stock, model = (with_head(tiny(family, **cap)) for _ in range(2))
    pypto_ops.patch(model, "linear_log_probs", strict=True)
    close(dict(score(model)), dict(score(stock)))
    assert calls(score, model) == {HEAD: 2}


@pytest.mark.slow
def test_on_an_npu_the_head_is_a_default_and_a_small_adapter_is_not(npu, tiny, tokens, close):
    def adapted():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(with_head(tiny()), config)

    stock, model = adapted(), adapted().to(npu)
    pypto_ops.patch(model)
    with torch.no_grad(), pypto_ops.record() as records:
        actual = model(tokens.to(npu), labels=tokens.to(npu), fused_lm_head=True)
    expected = stock(tokens, labels=tokens, fused_lm_head=True)
    close(dict(actual), dict(expected), check_device=False)
    ops = {call.op for call in records if not call.fallback}
    assert f"_{HEAD}" in ops
    assert "lora_linear" not in ops


def test_a_head_in_fp32_over_a_bf16_model(tiny, score, calls, close):
    stock, model = (with_head(tiny().bfloat16(), cast_lm_head_to_fp32=True) for _ in range(2))
    pypto_ops.patch(model, "linear_log_probs", strict=True)
    with torch.autocast("cpu", torch.bfloat16):
        close(dict(score(model)), dict(score(stock)))
        assert calls(score, model)[HEAD]


def test_what_the_op_does_not_compute_runs_as_stock(tiny, score, tokens, calls, close):
    stock, model = with_head(tiny()), with_head(tiny())
    pypto_ops.patch(model, "linear_log_probs")
    support = {"support_ids": torch.stack([tokens, tokens - 1], -1)}
    close(dict(score(model, **support)), dict(score(stock, **support)))
    assert not calls(score, model, **support)


def test_unpatch_gives_trl_its_code_back(build, score, calls):
    trainer = build(dpo)
    models = trainer.model, trainer.ref_model
    code = [model.forward.__code__ for model in models]
    pypto_ops.patch(trainer)
    assert all(calls(score, model)[HEAD] for model in models)
    pypto_ops.unpatch(trainer)
    assert [model.forward.__code__ for model in models] == code
    assert not any(calls(score, model) for model in models)
    assert not pypto_ops.report(trainer).patched


def test_a_head_that_comes_after_patch_is_reported(pair):
    model = with_head(pair()[1])
    (entry,) = pypto_ops.report(model).skipped
    assert entry.op == "linear_log_probs"
    assert "patch the trainer" in entry.reason


@pytest.mark.parametrize("first", [False, True])
def test_a_replaced_function_keeps_its_meaning(first, tiny, score, calls, monkeypatch):
    class Other(utils._ChunkedLogProbFunction):
        @staticmethod
        def forward(ctx, *args):
            log_probs, *rest = trl.kernels.ChunkedLogProbFunction.forward(ctx, *args)
            return log_probs * 0 + 5, *rest

    model = with_head(tiny())
    steps = [
        lambda: pypto_ops.patch(model, "linear_log_probs"),
        lambda: monkeypatch.setattr(utils, "_ChunkedLogProbFunction", Other),
    ]
    for step in reversed(steps) if first else steps:
        step()
    assert score(model).log_probs[0, -1] == 5
    assert not calls(score, model)
    assert [entry.op for entry in pypto_ops.report(model).skipped] == ["linear_log_probs"]


def test_a_failed_strict_patch_leaves_both_models_stock(build):
    trainer = build(dpo)
    trainer.ref_model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    with pytest.raises(RuntimeError, match=r"ref_model\.model\.layers"):
        pypto_ops.patch(trainer, strict=True)
    assert not pypto_ops.report(trainer).patched


@pytest.mark.slow
def test_the_head_compiles(tiny, score, close):
    stock, model = with_head(tiny()), with_head(tiny())
    pypto_ops.patch(model, "linear_log_probs")
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph)
    close(dict(score(compiled)), dict(score(stock)))
    assert any("pypto.linear_log_probs" in code for code in graphs)


def test_unpatching_a_copy_leaves_the_original_patched(tiny, score, calls):
    model = with_head(tiny())
    code = model.forward.__code__
    pypto_ops.patch(model)
    twin = copy.deepcopy(model)
    pypto_ops.unpatch(twin)
    assert calls(score, model)[HEAD]
    assert not calls(score, twin)[HEAD]
    pypto_ops.unpatch(model)
    assert model.forward.__code__ is code
