"""Tools that load a model themselves, under `python -m pypto_ops run`, against a stock model."""

import http.client
import json
import signal
import time

import datasets
import pytest
import torch
import trl
from torch.testing import assert_close

TRAINING = {"swiglu", "_swiglu_backward", "qk_norm_rope", "_linear_cross_entropy"}
# It knows nothing of this library. accelerate shards a model itself only on an accelerator.
SHARDED = """
import torch, transformers
from torch.distributed.fsdp import fully_shard

torch.distributed.init_process_group("gloo")
rank, mesh = torch.distributed.get_rank(), torch.distributed.init_device_mesh("cpu", (2,))
model = transformers.AutoModelForCausalLM.from_pretrained("model").train()
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh)
tokens = torch.load("tokens.pt")[rank, None]
model(tokens, labels=tokens).loss.backward()
torch.save([weight.grad.full_tensor() for weight in model.parameters()], f"gradients{rank}.pt")
torch.distributed.destroy_process_group()
"""


def close(actual, expected):
    """For fp32 results that differ only in the order of their sums."""
    assert_close(actual, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.slow
def test_trl_sft(workspace):
    settings = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.1}
    settings |= {"optim": "sgd", "use_cpu": True, "bf16": False, "report_to": "none"}
    flags = " ".join(f"--{name} {value}" for name, value in settings.items())
    (line,) = workspace.run(
        f"-- trl sft --model_name_or_path model --dataset_name data --output_dir out {flags}"
    )
    assert line.startswith("pypto_ops: Qwen3ForCausalLM (model) is patched with ")
    (ops,) = workspace.ops()
    assert ops >= TRAINING  # TRL adds its head after loading, so the trainer was patched too.

    trl.SFTTrainer(
        workspace.stock,
        trl.SFTConfig(workspace.folder / "stock", **settings),
        train_dataset=datasets.Dataset.from_dict({"messages": workspace.chats}),
        processing_class=workspace.tokenizer,
    ).train()
    trained = type(workspace.stock).from_pretrained(workspace.folder / "out")
    close(trained.state_dict(), workspace.stock.state_dict())


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port",
        pytest.param(
            "accelerate launch --use_fsdp --fsdp_version 2 --num_processes 2 "
            "--main_process_ip 127.0.0.1 --main_process_port",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["torchrun", "accelerate"],
)
def test_fsdp2_on_two_ranks(launcher, workspace, port):
    tokens = torch.randint(2, 15, (2, 9))
    torch.save(tokens, workspace.folder / "tokens.pt")
    (workspace.folder / "train.py").write_text(SHARDED)
    assert len(workspace.run(f"--fused-loss --strict -- {launcher} {port} train.py")) == 2
    assert [ops >= TRAINING for ops in workspace.ops()] == [True, True]

    workspace.stock(tokens, labels=tokens).loss.backward()
    for rank in range(2):
        gradients = torch.load(workspace.folder / f"gradients{rank}.pt")
        close(gradients, [weight.grad for weight in workspace.stock.parameters()])


def ask(server, port, request):
    """Returns the server's answer, once it is up."""
    deadline = time.monotonic() + 600
    while True:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
        try:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/chat/completions", json.dumps(request), headers)
            return json.load(connection.getresponse())
        except ConnectionRefusedError:
            assert server.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.2)
        finally:
            connection.close()


@pytest.mark.slow
def test_transformers_serve(workspace, port, capfd):
    messages = workspace.chats[0][:1]
    request = {"model": "model", "messages": messages, "max_tokens": 6, "temperature": 0}
    command = f"-- transformers serve model --host 127.0.0.1 --port {port} --device cpu"
    with workspace.start(command) as server:
        try:
            answer = ask(server, port, request)
            server.terminate()
            assert server.wait(600) in (0, -signal.SIGTERM)
        finally:
            server.kill()
    assert capfd.readouterr().err.count("pypto_ops:") == 1
    (ops,) = workspace.ops()
    assert "decoder_layers" in ops

    prompt = workspace.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = workspace.stock.generate(**prompt, max_new_tokens=6)[0, prompt.input_ids.shape[1] :]
    expected = workspace.tokenizer.decode(tokens, skip_special_tokens=True)
    assert len(expected.split()) == answer["usage"]["completion_tokens"] == 6
    assert answer["choices"][0]["message"]["content"].endswith(expected)


@pytest.mark.slow
def test_lm_eval(workspace):
    workspace.write("pairs.jsonl", *({"asked": a, "answer": b} for a, b in workspace.pairs))
    task = {"task": "counting", "dataset_path": "json", "test_split": "train"}
    task |= {"dataset_kwargs": {"data_files": "pairs.jsonl"}, "output_type": "loglikelihood"}
    task |= {"doc_to_text": "{{asked}}", "doc_to_target": " {{answer}}"}
    workspace.write("tasks/counting.yaml", task | {"metric_list": [{"metric": "perplexity"}]})
    (line,) = workspace.run(
        "--ops swiglu rms_norm -- lm-eval --model hf --model_args pretrained=model --device cpu "
        "--include_path tasks --tasks counting --output_path out"
    )
    assert line.endswith("is patched with rms_norm, swiglu")
    assert workspace.ops() == [{"rms_norm", "swiglu"}]

    total = 0
    for asked, answer in workspace.pairs:
        tokens = workspace.tokenizer(f"{asked} {answer}", return_tensors="pt").input_ids
        labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < len(asked.split()), -100)
        total += workspace.stock(tokens, labels=labels, num_items_in_batch=1).loss.detach()
    (file,) = (workspace.folder / "out").rglob("results*.json")
    perplexity = json.loads(file.read_text())["results"]["counting"]["perplexity,none"]
    close(torch.tensor(perplexity).log(), total / len(workspace.pairs))
