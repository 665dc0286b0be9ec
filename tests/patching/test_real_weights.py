"""The example, on a small Llama with trained weights."""

import runpy
import sys
from pathlib import Path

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
