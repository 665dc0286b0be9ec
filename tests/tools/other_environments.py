"""Trainers that pin other releases of transformers. `scripts/check-tools` runs each in its own."""

import json
import subprocess

import pytest
import torch

STEPS = (
    "--max_steps 3 --per_device_train_batch_size 2 --gradient_accumulation_steps 1 "
    "--learning_rate 0.01 --logging_steps 1 --use_cpu true --bf16 false --fp16 false "
    "--dataloader_num_workers 0 --report_to none"
)


def losses(folder):
    state = json.loads(min(folder.rglob("trainer_state.json")).read_text())
    return torch.tensor([entry["loss"] for entry in state["log_history"] if "loss" in entry])


def compare(workspace, flags, command):
    """The command's losses are the same with and without `run`."""
    stock = f"{command} {STEPS} --output_dir stock".split()
    subprocess.run(stock, cwd=workspace.folder, env=workspace.environment, check=True)
    assert workspace.ops() == []
    (line,) = workspace.run(f"{flags} -- {command} {STEPS} --output_dir patched")
    (ops,) = workspace.ops()
    expected, found = (losses(workspace.folder / name) for name in ("stock", "patched"))
    print(line, sorted(ops), expected, found, sep="\n")
    assert len(found) == 3
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)
    assert ops >= {"attention", "add_rms_norm", "_add_rms_norm_backward"}
    assert ("_linear_cross_entropy" in ops) == bool(flags)


CASES = pytest.mark.parametrize(("kind", "flags"), [("lora", ""), ("full", "--fused-loss")])


@CASES
def test_llamafactory(kind, flags, workspace):
    pairs = [{"instruction": asked, "input": "", "output": text} for asked, text in workspace.pairs]
    workspace.write("data/pairs.jsonl", *pairs)
    workspace.write("data/dataset_info.json", {"pairs": {"file_name": "pairs.jsonl"}})
    command = (
        "llamafactory-cli train --stage sft --do_train --model_name_or_path model --dataset pairs "
        f"--dataset_dir data --template empty --finetuning_type {kind}"
    )
    compare(workspace, flags, command)


@CASES
def test_ms_swift(kind, flags, workspace):
    workspace.environment["USE_HF"] = "1"  # That hub's client obeys the offline switches.
    command = (
        "swift sft --model model --model_type qwen3 --template default --check_model false "
        f"--dataset data/train.jsonl --torch_dtype float32 --tuner_type {kind}"
    )
    compare(workspace, flags, command)
