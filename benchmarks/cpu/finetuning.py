"""A LoRA step on SmolLM2-135M's real weights: rank 8 on every projection, and 512 tokens."""

import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import peft
import torch
import transformers

import pypto_ops
from benchmarks.cpu.harness import OURS, Case, Run
from examples.finetune import MODEL, make_trainer

TOKENS = 512
NO_AUTOCAST = "patched first, without autocast"


def trainer_step() -> dict[str, Run]:
    """`SFTTrainer`'s defaults: fp32 weights under bf16 autocast, with activation checkpointing."""
    runs: dict[str, Run] = {}
    for label in (OURS, "stock"):
        with tempfile.TemporaryDirectory() as folder:
            trainer = make_trainer(MODEL, folder, 1, TOKENS)
            if label == OURS:
                pypto_ops.patch(trainer.model)
            trainer.train()  # Only this prepares the model for `training_step`.
        batch = next(iter(trainer.get_train_dataloader()))
        runs[label] = partial(trainer.training_step, trainer.model, batch)
    return runs


def lora_step() -> dict[str, Run]:
    """bf16 weights and fp32 adapters, as PEFT makes them."""
    tokens = torch.randint(1000, (1, TOKENS))

    def step(model: Any, autocast: bool) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()

    runs: dict[str, Run] = {}
    for label in (OURS, NO_AUTOCAST, "stock"):
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
        if label == NO_AUTOCAST:
            pypto_ops.patch(model)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
        if label == OURS:
            pypto_ops.patch(model)
        runs[label] = partial(step, model.train(), label != NO_AUTOCAST)
    return runs


def cases() -> Iterator[Case]:
    yield Case("SmolLM2-135M SFTTrainer step", trainer_step, {"stock": 1}, 3)
    targets = {"stock": 1, NO_AUTOCAST: 1 / 1.1}
    yield Case("SmolLM2-135M LoRA step under autocast", lora_step, targets, 3)
