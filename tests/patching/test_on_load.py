"""`patch_on_load` in this process. The tools that load models have tests of their own."""

import concurrent.futures
import copy
import math
import sys

import datasets
import peft
import pytest
import torch
import transformers
import trl
from transformers import AutoModelForCausalLM, PreTrainedModel, Trainer

import pypto_ops
from benchmarks.quantized import save_compressed
from pypto_ops.patching import engine, on_load


@pytest.fixture
def load(tiny, tmp_path):
    tiny().save_pretrained(tmp_path / "model")
    return lambda **options: AutoModelForCausalLM.from_pretrained(tmp_path / "model", **options)


@pytest.fixture
def lines(capsys):
    """A function that returns our lines on stderr since its last call."""
    return lambda: [x for x in capsys.readouterr().err.splitlines() if x.startswith("pypto_ops:")]


def ops_of(model):
    return engine.options_of(model) and {entry.op for entry in pypto_ops.report(model).patched}


def test_a_block_patches_what_is_loaded_in_it(load, logits, calls, close, lines, tmp_path):
    methods = dict(vars(PreTrainedModel)), dict(vars(Trainer))
    with pypto_ops.patch_on_load():
        model = load()
    (line,) = lines()
    assert line.startswith(f"pypto_ops: Qwen3ForCausalLM ({tmp_path / 'model'}) is patched with ")
    assert "swiglu" in line
    stock = load()
    assert (calls(logits, model)["swiglu"], calls(logits, stock), lines()) == (2, {}, [])
    close(logits(model), logits(stock))
    assert methods == (dict(vars(PreTrainedModel)), dict(vars(Trainer)))


def test_the_latest_call_holds_until_it_ends_in_any_order(load):
    with pypto_ops.patch_on_load(iter(["swiglu"])):
        middle = pypto_ops.patch_on_load("rms_norm")
        with pytest.raises(ZeroDivisionError), pypto_ops.patch_on_load("linear"):  # noqa: PT012
            middle.close()
            assert ops_of(load()) == {"linear"}
            raise ZeroDivisionError
        assert ops_of(load()) == ops_of(load()) == {"swiglu"}
    assert not ops_of(load())


def test_bad_ops_raise_at_once(load):
    with pytest.raises(ValueError, match="ops has the unknown name 'swish'"):
        pypto_ops.patch_on_load(["swish"])
    assert not ops_of(load())


def test_each_way_to_load(load, tiny, lines, tmp_path):
    config, tokenizer = tiny().config, transformers.ByT5Tokenizer(extra_ids=0)
    peft.get_peft_model(load(), peft.LoraConfig()).save_pretrained(tmp_path / "adapter")

    def without_weights():
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config)

    def in_a_thread():
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return pool.submit(load).result()

    for way in (
        lambda: load(output_loading_info=True)[0],
        lambda: load(device_map="cpu", dtype=torch.bfloat16),
        lambda: transformers.Qwen3Model.from_pretrained(tmp_path / "model"),
        lambda: AutoModelForCausalLM.from_config(config),
        lambda: AutoModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        lambda: peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        lambda: (
            transformers.pipeline("text-generation", f"{tmp_path}/model", None, tokenizer).model
        ),
        torch.inference_mode()(load),
        without_weights,
        in_a_thread,
    ):
        with pypto_ops.patch_on_load():
            model = way()
        assert "swiglu" in ops_of(model)
        assert len(lines()) == 1


def test_parts_are_patched_only_with_their_model(tiny, lines, tmp_path):
    with pypto_ops.patch_on_load():
        built = tiny("qwen3_5_multimodal")  # Its constructor makes both towers from their configs.
        assert (ops_of(built), lines()) == (None, [])
        built.save_pretrained(tmp_path)
        model = type(built).from_pretrained(tmp_path)
    assert len(lines()) == 1
    assert "swiglu" in ops_of(model.model.language_model)


def test_a_quantised_checkpoint_keeps_its_integers(tiny, logits, calls, tmp_path):
    save_compressed(tiny("qwen2"), {"Linear": "W8A16"}, tmp_path, 16)
    with pypto_ops.patch_on_load():
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert calls(logits, model)["quantized_linear"] == 14


def test_a_skipped_layer_is_named_or_with_strict_raises(load, lines):
    with pypto_ops.patch_on_load():
        load(attn_implementation="eager")
    assert "; skipped attention (attention: " in lines()[0]
    with pypto_ops.patch_on_load(strict=True), pytest.raises(RuntimeError, match="strict=True"):
        load(attn_implementation="eager")


def test_a_failure_of_ours_leaves_a_stock_model(load, logits, calls, lines, monkeypatch):
    monkeypatch.setattr(engine, "_report", lambda *_: 1 / 0)
    with pypto_ops.patch_on_load():
        model = load()
    assert not calls(logits, model)
    assert lines()[0].endswith("was left as it is: ZeroDivisionError: division by zero")


def test_no_stderr_is_needed(load, monkeypatch):
    with pypto_ops.patch_on_load():
        model = load()
        monkeypatch.setattr(sys, "stderr", None)
        assert "swiglu" in ops_of(AutoModelForCausalLM.from_config(model.config))


def test_another_librarys_wrapper_outlives_the_block(load, lines, monkeypatch):
    seen, stock = [], vars(PreTrainedModel)["from_pretrained"]
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", stock)  # To be put back.
    with pypto_ops.patch_on_load():
        ours = PreTrainedModel.from_pretrained.__func__
        theirs = classmethod(lambda *args, **kwargs: seen.append(1) or ours(*args, **kwargs))
        PreTrainedModel.from_pretrained = theirs
    assert not ops_of(load())
    with pypto_ops.patch_on_load():
        assert ops_of(load())
    assert (len(seen), len(lines())) == (2, 1)


@pytest.fixture
def trainer(tokens, tmp_path):
    data = [{"input_ids": row, "labels": row} for row in tokens]
    settings = {"max_steps": 2, "use_cpu": True, "report_to": "none", "save_strategy": "no"}

    def make(model=None, model_init=None, **more):
        arguments = transformers.TrainingArguments(tmp_path, **settings, **more)
        return Trainer(model, arguments, None, data, data, model_init=model_init)

    return make


@pytest.mark.parametrize("is_made_late", [False, True])
def test_a_trainer_gets_what_was_added_after_loading(is_made_late, load, trainer, calls, lines):
    def adapted():
        model = load()
        model.lm_head = torch.nn.Linear(32, 96, bias=False)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))

    with pypto_ops.patch_on_load(fused_loss=True):
        made = trainer(model_init=adapted) if is_made_late else trainer(adapted())
        counts = calls(made.train)
    assert counts["linear_cross_entropy"]
    assert not pypto_ops.report(made.model).skipped
    assert len(lines()) == 1 + is_made_late  # `model_init` is called twice.


@pytest.mark.parametrize("method", ["train", "evaluate", "predict"])
def test_a_trainer_patches_a_model_that_was_not_loaded(method, tiny, trainer, calls, lines):
    made = trainer(tiny())
    with pypto_ops.patch_on_load():
        arguments = [made.eval_dataset] if method == "predict" else []
        assert calls(getattr(made, method), *arguments)["swiglu"]
    assert len(lines()) == 1


def test_dpo_starts_from_equal_models(tiny, calls, lines, tmp_path):
    tiny(vocab_size=260).save_pretrained(tmp_path)
    data = datasets.Dataset.from_list([{"prompt": "a", "chosen": "bc", "rejected": "def"}])
    settings = {"max_steps": 1, "use_cpu": True, "report_to": "none", "save_strategy": "no"}
    with pypto_ops.patch_on_load():
        made = trl.DPOTrainer(
            str(tmp_path),
            args=trl.DPOConfig(tmp_path, **settings),
            train_dataset=data,
            processing_class=transformers.ByT5Tokenizer(extra_ids=0),
        )
        assert calls(made.train)["linear_cross_entropy"] == 2
    assert made.state.log_history[-1]["train_loss"] == pytest.approx(math.log(2))
    assert len(lines()) == 2


def test_precomputed_references_come_from_our_head(tiny, tmp_path):
    """In bf16 TRL's own head gives other numbers, since it rounds the logits."""
    data = datasets.Dataset.from_list([{"prompt": "a", "chosen": "bc", "rejected": "def"}])
    settings = {"max_steps": 1, "use_cpu": True, "report_to": "none", "save_strategy": "no"}
    with pypto_ops.patch_on_load():
        made = trl.DPOTrainer(
            tiny(vocab_size=260).bfloat16(),
            args=trl.DPOConfig(tmp_path, precompute_ref_log_probs=True, **settings),
            train_dataset=data,
            processing_class=transformers.ByT5Tokenizer(extra_ids=0),
        )
        made.train()
    assert made.state.log_history[-1]["train_loss"] == pytest.approx(math.log(2))


def test_evaluations_do_not_patch_again(tiny, trainer, monkeypatch):
    made, targets = trainer(tiny(), eval_strategy="steps", eval_steps=1), []
    monkeypatch.setattr(
        on_load, "patch", lambda x, **kw: targets.append(x) or engine.patch(x, **kw)
    )
    with pypto_ops.patch_on_load():
        made.train()
        made.evaluate()
    assert targets == [made]


def test_a_copy_gets_its_line_when_it_trains(load, trainer, lines):
    with pypto_ops.patch_on_load():
        trainer(copy.deepcopy(load())).train()
    assert len(lines()) == 2


@pytest.mark.parametrize("ops", [None, {"rms_norm"}])
def test_the_programs_own_choice_stays(ops, load, trainer):
    with pypto_ops.patch_on_load():
        model = load()
        pypto_ops.patch(model, ops) if ops else pypto_ops.unpatch(model)
        trainer(model).train()
    assert ops_of(model) == ops
