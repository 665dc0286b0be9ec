"""Patched models stay whole graphs for torch.compile and torch.export."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers

import pypto_ops


def ops_in(graph):
    targets = (str(node.target).split(".") for node in graph.nodes if node.op == "call_function")
    return {parts[1] for parts in targets if parts[0] == "pypto"}


class Graphs(list):
    """A torch.compile backend that keeps the names of our ops in each graph."""

    def __call__(self, module, inputs):
        self.append(ops_in(module.graph))
        return module


@pytest.fixture
def graphs():
    torch.compiler.reset()
    backend = Graphs()
    yield lambda *args: backend(*args), backend
    torch.compiler.reset()


@pytest.mark.slow_unless(family="llama")
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "deepseek_v4"])
def test_compiles_to_one_graph(family, pair, logits, calls, graphs, close):
    backend, seen = graphs
    stock, patched = pair(family)
    # A fresh copy, which no eager call has prepared.
    compiled = torch.compile(copy.deepcopy(patched), backend=backend, fullgraph=True)
    close(logits(compiled, use_cache=False), logits(stock))
    assert seen == [set(calls(logits, patched))]


@pytest.mark.slow
def test_compiles_with_inductor(pair, logits, graphs, close):
    stock, patched = pair(num_hidden_layers=1)
    close(logits(torch.compile(patched, fullgraph=True), use_cache=False), logits(stock))


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_trains_under_aot_autograd(checkpointing, pair, tokens, step, graphs, close):
    stock, patched = pair(num_hidden_layers=1)
    if checkpointing:
        patched.gradient_checkpointing_enable()
    patched.model.compile(backend="aot_eager", fullgraph=True)
    # The stock model needs this too: the kernels package sets a global in each attention layer.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=checkpointing):
        close(step(patched, tokens), step(stock, tokens))


def test_decodes_with_a_static_cache(pair, tokens, graphs):
    backend, seen = graphs
    stock, patched = pair("qwen3_5")
    patched.forward = torch.compile(patched.forward, backend=backend, fullgraph=True)
    options = {"max_new_tokens": 4, "cache_implementation": "static"}
    assert torch.equal(patched.generate(tokens, **options), stock.generate(tokens, **options))
    assert len(seen) == 2
    assert "causal_conv1d_update" in seen[1]


def test_layers_share_one_compilation(pair, logits, graphs, close):
    backend, seen = graphs
    stock, patched = pair(num_hidden_layers=3)
    for layer in patched.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    close(logits(patched, use_cache=False), logits(stock))
    assert len(seen) == 1


def test_compiled_code_follows_patch_and_unpatch(tiny, graphs):
    backend, seen = graphs
    mlp, x = tiny().model.layers[0].mlp, torch.randn(1, 32)
    compiled = torch.compile(lambda x: mlp(x), backend=backend, fullgraph=True)
    for ops in (["swiglu", "linear"], ["swiglu"], []):
        pypto_ops.patch(mlp, ops)
        compiled(x)
    assert seen == [{"swiglu", "linear"}, {"swiglu"}, set()]


LOAD = """
import pathlib, sys, torch, pypto_ops
for path in sys.argv[1:]:
    tokens, expected = torch.load(pathlib.Path(path).with_suffix(".pt"))
    result = torch.export.load(path).module()(tokens)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=2e-5)
"""


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


@pytest.mark.slow
def test_export_saves_and_loads_in_a_new_process(pair, tokens, logits, calls, tmp_path):
    any_length, shorter = [{1: torch.export.Dim.DYNAMIC}], tokens[:, :5].contiguous()
    one_layer = {"num_hidden_layers": 1}
    # The default form of the experts calls an op of transformers' own, which LOAD does not import.
    batched = {"experts_implementation": "batched_mm"}
    paths = []
    for family, settings, options, inputs in [
        ("qwen3", one_layer, {"dynamic_shapes": any_length}, shorter),
        ("llama", one_layer, {"dynamic_shapes": any_length, "strict": True}, shorter),
        ("qwen3_5", {}, {"dynamic_shapes": any_length}, shorter),
        ("deepseek_v4", batched, {}, tokens.flip(1)),
    ]:
        stock, patched = pair(family, **settings)
        program = torch.export.export(Logits(patched), (tokens,), **options)
        eager = {"attention"} if family == "deepseek_v4" else set()  # Export keeps stock's.
        assert ops_in(program.graph) == set(calls(logits, patched)) - eager
        assert set(program.state_dict) == set(Logits(stock).state_dict())
        paths.append(tmp_path / f"{family}.pt2")
        torch.export.save(program, paths[-1])
        torch.save((inputs, stock(inputs).logits), paths[-1].with_suffix(".pt"))
    subprocess.run([sys.executable, "-c", LOAD, *paths], check=True)


def test_stock_code_compiles_beside_the_facts_about_its_decorators(graphs, tokens, close):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 96}
    stock = transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).eval()
    pypto_ops.patch(model := copy.deepcopy(stock), "attention")
    compiled = torch.compile(model, backend=graphs[0], fullgraph=True)
    close(compiled(tokens, position_ids=torch.arange(9)[None]).logits, stock(tokens).logits)
