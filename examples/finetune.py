"""Fine-tune a model with TRL's SFTTrainer, LoRA and bf16, stock and patched, and compare the runs.

python examples/finetune.py [MODEL] [--steps N] [--tokens N] [--packed]

With --packed, it uses transformers' Trainer with four documents packed into each row, and the
patched model computes its loss without materialising the logits.
"""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise

import datasets
import peft
import transformers
import trl

import pypto_ops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {
    "learning_rate": 1e-3,
    "bf16": True,
    "use_cpu": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def sums(count: int, lines: int) -> datasets.Dataset:
    """Synthetic documents of additions, so that no data set needs downloading."""
    pairs = ([(7 * d + 3 * i, 11 * i + d) for i in range(lines)] for d in range(count))
    texts = [" ".join(f"{a} plus {b} makes {a + b}." for a, b in each) for each in pairs]
    return datasets.Dataset.from_dict({"text": texts})


def lora() -> peft.LoraConfig:
    return peft.LoraConfig(r=8, target_modules="all-linear")


def make_trainer(name: str, folder: str, steps: int, tokens: int) -> transformers.Trainer:
    transformers.set_seed(0)
    settings = trl.SFTConfig(
        folder, max_steps=steps, max_length=tokens, per_device_train_batch_size=1, **SETTINGS
    )
    data = sums(steps, tokens // 8 + 1)
    trainer = trl.SFTTrainer(name, settings, train_dataset=data, peft_config=lora())
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def make_packing_trainer(name: str, folder: str, steps: int, tokens: int) -> transformers.Trainer:
    transformers.set_seed(0)
    settings = transformers.TrainingArguments(
        folder, max_steps=steps, per_device_train_batch_size=4, **SETTINGS
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = list(sums(4 * steps, tokens // 8 + 1)["text"])
    data = [{"input_ids": ids[:tokens]} for ids in tokenizer(texts)["input_ids"]]
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), lora())
    model.activation_checkpointing_enable()
    trainer = transformers.Trainer(model, settings, transformers.DataCollatorWithFlattening(), data)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


class Clock(transformers.TrainerCallback):
    """Notes when each step ends."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.times.append(time.perf_counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "model", nargs="?", default=MODEL, help="a Hub name or a folder (default: %(default)s)"
    )
    parser.add_argument(
        "--steps", type=int, default=6, help="training steps (default: %(default)s)"
    )
    parser.add_argument(
        "--tokens", type=int, default=256, help="tokens in each document (default: %(default)s)"
    )
    parser.add_argument(
        "--packed", action="store_true", help="pack documents and use the fused loss (default: off)"
    )
    options = parser.parse_args()
    make = make_packing_trainer if options.packed else make_trainer
    if options.steps < 2:
        parser.error("--steps must be at least 2, since the first is not timed")
    for label in ("stock", "patched"):
        with tempfile.TemporaryDirectory() as folder:
            trainer = make(options.model, folder, options.steps, options.tokens)
            if label == "patched":
                pypto_ops.patch(trainer, fused_loss=options.packed)
            trainer.add_callback(clock := Clock())
            trainer.train()
        seconds = statistics.median(b - a for a, b in pairwise(clock.times))
        losses = [f"{row['loss']:.3f}" for row in trainer.state.log_history if "loss" in row]
        print(f"{label}: {seconds:.2f} s a step, losses", *losses)
    print(pypto_ops.report(trainer))


if __name__ == "__main__":
    main()
