"""Whole steps of TRL's trainers and of transformers' own, in bf16, on about 400 tokens each.

SmolLM2-135M has its real weights, and Qwen3-0.6B random ones. LoRA has rank 8 on every projection.
All other settings are the trainers' defaults.
"""

import copy
import itertools
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

import pypto_ops
from benchmarks.cpu import decode, models
from benchmarks.cpu.harness import OURS, Case, Run
from examples.finetune import MODEL, SETTINGS, lora, sums

TOKENS = 400
Make = Callable[[Any, Any, dict[str, Any], Any], Any]


def texts(tokenizer: Any, count: int, tokens: int) -> list[str]:
    ids = tokenizer(list(sums(count, tokens)["text"]))["input_ids"]
    decoded: list[str] = tokenizer.batch_decode([each[:tokens] for each in ids])
    return decoded


def sft(model: Any, tokenizer: Any, settings: dict[str, Any], adapter: Any) -> Any:
    data = datasets.Dataset.from_dict({"text": texts(tokenizer, 8, TOKENS // 2)})
    config = trl.SFTConfig(per_device_train_batch_size=2, **settings)
    return trl.SFTTrainer(model, config, None, data, None, tokenizer, peft_config=adapter)


def dpo(model: Any, tokenizer: Any, settings: dict[str, Any], adapter: Any) -> Any:
    answers = [f" {text}" for text in texts(tokenizer, 16, 3 * TOKENS // 8)]
    columns = {"prompt": texts(tokenizer, 8, TOKENS // 8), "chosen": answers[:8]}
    data = datasets.Dataset.from_dict(columns | {"rejected": answers[8:]})
    config = trl.DPOConfig(per_device_train_batch_size=1, **settings)
    reference = None if adapter else copy.deepcopy(model)
    return trl.DPOTrainer(
        model, reference, config, None, data, None, tokenizer, peft_config=adapter
    )


def grpo(model: Any, tokenizer: Any, settings: dict[str, Any], adapter: Any) -> Any:
    """Eight completions of 32 tokens, for a prompt of 18."""

    def reward(completions: list[str], **_: Any) -> list[float]:
        return [float(text.count("makes")) for text in completions]

    data = datasets.Dataset.from_dict({"prompt": texts(tokenizer, 8, 18)})
    lengths = {"max_completion_length": 32, "generation_kwargs": {"min_new_tokens": 32}}
    config = trl.GRPOConfig(per_device_train_batch_size=8, **lengths, **settings)
    return trl.GRPOTrainer(model, reward, config, data, None, tokenizer, peft_config=adapter)


def plain(model: Any, tokenizer: Any, settings: dict[str, Any], adapter: Any) -> Any:
    data = [{"input_ids": ids} for ids in tokenizer(texts(tokenizer, 8, TOKENS // 2))["input_ids"]]
    config = transformers.TrainingArguments(per_device_train_batch_size=2, **settings)
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return transformers.Trainer(peft.get_peft_model(model, adapter), config, collate, data)


def trainer_for(name: str, make: Make, has_lora: bool, label: str, steps: int = 1) -> Any:
    transformers.set_seed(0)
    is_real = name.startswith("SmolLM2")
    model = decode.smol("135M") if is_real else models.build(name, torch.bfloat16, None)
    with tempfile.TemporaryDirectory() as folder:
        settings = SETTINGS | {"output_dir": folder, "max_steps": steps, "learning_rate": 1e-4}
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        trainer = make(model, tokenizer, settings, lora() if has_lora else None)
        trainer.remove_callback(transformers.PrinterCallback)
        if label == OURS:
            pypto_ops.patch(trainer, strict=True, fused_loss=make is plain)
        trainer.train()  # Only this prepares the model and the optimiser.
    return trainer


def step_of(trainer: Any) -> Run:
    batches = itertools.cycle(trainer.get_train_dataloader())

    def step() -> None:
        trainer.training_step(trainer.model, next(batches), None)
        trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), 1.0)
        trainer.optimizer.step()
        trainer.model.zero_grad()

    return step


def steps(name: str, make: Make, has_lora: bool) -> dict[str, Run]:
    return {label: step_of(trainer_for(name, make, has_lora, label)) for label in (OURS, "stock")}


RECIPES: dict[str, tuple[Make, bool, float]] = {
    "TRL SFT, LoRA": (sft, True, 2),
    "TRL SFT, full": (sft, False, 1.7),
    "TRL DPO, LoRA": (dpo, True, 1.7),
    "TRL GRPO, LoRA": (grpo, True, 2),
    "TRL GRPO, full": (grpo, False, 2),
    "`Trainer`, LoRA": (plain, True, 1.6),
}


def cases() -> Iterator[Case]:
    for recipe, (make, has_lora, target) in RECIPES.items():
        yield Case(
            f"SmolLM2-135M, {recipe}",
            partial(steps, "SmolLM2-135M", make, has_lora),
            {"stock": target},
            5,
        )
    for recipe in "TRL SFT, LoRA", "TRL SFT, full", "`Trainer`, LoRA":
        setup = partial(steps, "Qwen3-0.6B", *RECIPES[recipe][:2])
        yield Case(f"Qwen3-0.6B, {recipe}", setup, {"stock": 1}, 3, large=True)
