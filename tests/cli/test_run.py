"""`python -m pypto_ops run` as a wrapper of processes. tests/tools has it round real tools."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import pypto_ops
from pypto_ops.cli import main
from pypto_ops.cli.run import _isolating_flag

RUN = [sys.executable, "-m", "pypto_ops", "run"]
ROOT = str(Path(pypto_ops.__file__).parents[1])


def run(*words, path=ROOT, prefix=RUN, **options):
    environment = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    argv = [*prefix, *words]
    return subprocess.run(argv, capture_output=True, text=True, env=environment, **options)


@pytest.mark.parametrize("separator", [["--"], []])
def test_arguments_streams_and_status_pass_through(separator):
    script = 'cat; printf "%s|" "$@"; echo oh >&2; exit 7'
    result = run(*separator, "sh", "-c", script, "sh", "--", "--ops", "a b", "", input="in ")
    assert (result.returncode, result.stdout, result.stderr) == (7, "in --|--ops|a b||", "oh\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE, signal.SIGKILL])
def test_a_signal_reaches_the_command(number):
    argv = [*RUN, "--", "sh", "-c", "echo $$; exec sleep 600"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
        try:
            assert int(process.stdout.readline()) == process.pid
            process.send_signal(number)
            assert process.wait(60) == -number
        finally:
            process.kill()


@pytest.mark.parametrize(("name", "status"), [("missing", 127), ("plain", 126)])
def test_a_command_that_cannot_start(name, status, tmp_path):
    (tmp_path / "plain").touch()
    result = run("--", tmp_path / name)
    assert result.returncode == status
    assert result.stderr.startswith(f"run: cannot run {tmp_path / name}: ")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--", "give the COMMAND"),
        ("--ops swiglu python train.py", "give the COMMAND"),
        ("--ops swish -- true", "unknown name 'swish'"),
        ("-- python3 -uI train.py", "-I flag"),
    ],
)
def test_refusals(words, message, capsys, monkeypatch):
    monkeypatch.delattr(os, "execvpe")
    assert main(["run", *words.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "flag"),
    [
        ("/usr/bin/python3.12 -W ignore -X dev -E x.py", "-E"),
        ("python -Sm tool", "-S"),
        ("python -Wignore::ImportWarning -m tool -I", None),
        ("python -u x.py -S", None),
        ("python - -E", None),
        ("tool -I", None),
    ],
)
def test_only_pythons_own_flags_count(words, flag):
    assert _isolating_flag(words.split()) == flag


@pytest.mark.parametrize("own", [None, "value = 42", "import not_installed", "1 / 0"])
def test_a_python_without_transformers_sees_no_difference(own, tmp_path):
    """The user's own `sitecustomize` runs, or fails, as it would have. Twice wrapped, too."""
    if own:
        (tmp_path / "sitecustomize.py").write_text(own)
    code = (
        "import sys; print(sys.path, getattr(sys.modules.get('sitecustomize'), 'value', None), "
        "sorted(sys.modules.keys() - {'sitecustomize', '__future__'}))"
    )
    child, path = [sys.executable, "-c", code], f"{tmp_path}:{ROOT}"
    plain = run(*child, path=path, prefix=[])
    wrapped = run("--", *RUN, "--", *child, path=path)
    assert (wrapped.returncode, wrapped.stdout) == (0, plain.stdout)
    assert wrapped.stderr == 3 * plain.stderr


def test_no_path_is_added_to_an_empty_one():
    result = run("--", "printenv", "PYTHONPATH", path="", cwd=ROOT)
    assert result.stdout == f"{ROOT}/pypto_ops/_site\n"


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--strict"], 1)])
def test_a_python_that_lacks_the_library_says_so(flags, status, tmp_path):
    (tmp_path / "transformers").mkdir()
    for name in ("__init__", "modeling_utils", "trainer"):
        (tmp_path / "transformers" / f"{name}.py").touch()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    python = tmp_path / "bare" / "bin" / "python"
    code = "import transformers.modeling_utils, transformers.trainer"
    command = ["env", "-C", tmp_path, python, "-c", code]
    result = run(*flags, "--", *command, path="", cwd=ROOT)
    line = f"pypto_ops: cannot patch models in {python}: No module named 'pypto_ops'\n"
    assert (result.returncode, result.stderr) == (status, line)


CHILDREN = """
import multiprocessing

def load():
    from transformers import Trainer  # Its module is the first to import the models'.
    from transformers import AutoModel, Qwen3_5TextConfig
    import torch

    assert hasattr(Trainer.evaluate, "__wrapped__")
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    with torch.device("meta"):
        AutoModel.from_config(Qwen3_5TextConfig(**layers))
    return torch

def compute():
    load().ones(1 << 20).sum()  # This would hang if patching had used OpenMP before a fork.

def in_child(method):
    child = multiprocessing.get_context(method).Process(target=compute)
    child.start()
    child.join(400)
    child.kill()
    assert child.exitcode == 0

if __name__ == "__main__":
    in_child("spawn")
    load()
    in_child("fork")
"""


@pytest.mark.slow
def test_spawned_and_forked_children(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    (tmp_path / "main.py").write_text(CHILDREN)
    result = run("--", sys.executable, tmp_path / "main.py")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("pypto_ops: Qwen3_5TextModel is patched with ") == 3
