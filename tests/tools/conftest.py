"""A folder with a tiny chat model and some data, in which tools run as their users run them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

ROOT = Path(__file__).parents[2]
WORDS = "<pad> <end> user assistant system one two three four five six seven eight nine ten".split()  # noqa: SIM905
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
OFFLINE = (
    *("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_EVALUATE_OFFLINE", "DO_NOT_TRACK"),
    *("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK", "DISABLE_TELEMETRY"),
)


class Workspace:
    def __init__(self, folder):
        self.folder, self.witness = folder, folder / "witness"
        self.witness.mkdir()
        vocabulary = {word: index for index, word in enumerate(WORDS)}
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE
        )
        sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": len(WORDS)}
        config = transformers.Qwen3Config(
            **sizes, max_position_embeddings=128, initializer_range=0.15, pad_token_id=0
        )
        torch.manual_seed(0)
        self.stock = transformers.Qwen3ForCausalLM(config).eval()
        for part in (self.stock, self.tokenizer):
            part.save_pretrained(folder / "model")
        self.pairs = [(" ".join(WORDS[n : n + 3]), " ".join(WORDS[n + 3 :])) for n in range(5, 9)]
        self.chats = [
            [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
            for asked, answer in self.pairs
        ]
        self.write("data/train.jsonl", *({"messages": chat} for chat in self.chats))
        self.environment = os.environ | dict.fromkeys(OFFLINE, "1")
        self.environment |= {
            "HF_HOME": str(folder / "hub"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": f"{Path(__file__).parent / 'witness'}:{ROOT}",
            "WITNESS": str(self.witness),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }

    def write(self, name, *records):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text("".join(json.dumps(each) + "\n" for each in records))

    def start(self, line, **options):
        """Starts `python -m pypto_ops run` with the words of `line`."""
        argv = [sys.executable, "-m", "pypto_ops", "run", *line.split()]
        return subprocess.Popen(argv, cwd=self.folder, env=self.environment, text=True, **options)

    def run(self, line):
        """Runs it to its end, and returns our lines on stderr."""
        with self.start(line, stderr=subprocess.PIPE) as process:
            try:
                errors = process.communicate(timeout=1200)[1]
            finally:
                process.terminate()
        assert process.returncode == 0, errors
        return [each for each in errors.splitlines() if each.startswith("pypto_ops:")]

    def ops(self):
        """For each process that called any op, their names."""
        found = {}
        for file in self.witness.iterdir():
            process, _, op = file.name.partition(".")
            found.setdefault(process, set()).add(op)
        return list(found.values())


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
