"""The examples, on a small Llama with trained weights."""

import re
import runpy
import sys
from pathlib import Path

import accelerate
import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "generate.py"


def test_smollm2_gives_the_same_greedy_text(monkeypatch, capsys):
    arguments = ["--prompt", "What is the capital of France?", "--tokens", "16"]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    output = capsys.readouterr().out
    assert output.count("The capital of France is Paris") == 2
    assert "add_rms_norm" in output
    assert "skipped" not in output
    assert output.endswith("The two answers are the same.\n")


@pytest.mark.slow
def test_the_loss_under_sft_trainer_follows_the_stock_one(monkeypatch, capsys):
    example = EXAMPLE.with_name("finetune.py")
    monkeypatch.setattr(sys, "argv", [str(example), "--steps", "3", "--tokens", "32"])
    try:
        with torch.profiler.profile() as profile:
            runpy.run_path(str(example), run_name="__main__")
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    output = capsys.readouterr().out
    stock, patched = ([*map(float, text.split())] for text in re.findall("losses (.*)", output))
    # bf16 has 8 bits, and a loss is a mean of logits' differences that are some ten times as large.
    assert patched == pytest.approx(stock, rel=10 * 2**-8)
    assert "skipped" not in output
    ran = {event.name() for event in profile.profiler.kineto_results.events()}
    assert {"pypto::lora_linear", "pypto::linear_log_probs", "pypto::_swiglu_backward"} <= ran
