"""A model with trained weights generates on the simulated device."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "simulate.py"


@pytest.mark.slow
def test_smollm2_gives_the_cpus_tokens_with_no_fallback():
    env = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    output = subprocess.check_output([sys.executable, EXAMPLE], env=env, text=True)
    assert output.count("'The sky is blue because of a process'") == 2
    assert all(f"x {op} " in output for op in ["linear", "attention", "rope", "swiglu"])
    assert "fell back" not in output
