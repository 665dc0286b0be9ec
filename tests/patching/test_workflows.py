"""A patched model under the libraries that users put around it. Models come from a checkpoint."""

import copy
import inspect
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers
from accelerate.utils import compile_regions
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.offload.module import offload_module
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import pypto_ops

MANUAL = Path(__file__).parents[2] / "docs" / "fine-tuning.md"
either_order = pytest.mark.parametrize("patched_first", [True, False], ids=["before", "after"])


@pytest.fixture
def load(tiny, tmp_path):
    """A function that loads a tiny model as users do, which also kernelises it."""

    def from_checkpoint(family="qwen3", **options):
        if not (tmp_path / family).exists():
            tiny(family).save_pretrained(tmp_path / family)
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / family, **options)

    return from_checkpoint


@pytest.fixture
def usual(load, logits, calls):
    """The logits and the calls of a patched Qwen3 to which nothing else was done."""
    model = load()
    pypto_ops.patch(model)
    return logits(model), calls(logits, model)


def in_order(model, change, patched_first):
    if patched_first:
        pypto_ops.patch(model)
    model = change(model) or model
    if not patched_first:
        pypto_ops.patch(model)
    return model


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_the_same_ops_run_after_train_and_eval(family, load, logits, calls):
    model = load(family)
    report, counts = pypto_ops.patch(model, strict=True), calls(logits, model)
    assert counts["rms_norm"]
    assert counts["gated_delta_rule"] == (family == "qwen3_5")
    for switch in (model.train, model.eval):
        assert calls(logits, switch()) == counts
        assert pypto_ops.report(model) == report


def test_a_layer_on_disk(load, usual, logits, calls, close, tmp_path):
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm"), "cpu")
    places |= {"lm_head": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
    model = load(device_map=places, offload_folder=tmp_path / "offloaded")
    skipped = {(entry.module, entry.op, entry.reason) for entry in pypto_ops.patch(model).skipped}
    assert skipped == {
        ("model.layers.1", "add_rms_norm", "its post_attention_layernorm is offloaded"),
        ("model.layers.1.self_attn", "qk_norm_rope", "its q_norm is offloaded"),
    }
    close(logits(model), usual[0])
    # The offloaded norms are called, so that their weights arrive.
    parts = {"add_rms_norm": 1, "qk_norm_rope": 1, "rope": 2, "rms_norm": usual[1]["rms_norm"] + 3}
    assert calls(logits, model) == dict(usual[1]) | parts
    pypto_ops.unpatch(model)
    assert not calls(logits, model)


@either_order
def test_the_hooks_of_a_model_on_several_devices(patched_first, load, usual, logits, calls):
    def dispatch(model):
        return accelerate.dispatch_model(
            model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True
        )

    model = in_order(load(), dispatch, patched_first)
    assert hasattr(model.model.layers[0].post_attention_layernorm, "_hf_hook")
    assert (calls(logits, model), pypto_ops.report(model).skipped) == (usual[1], ())
    assert torch.equal(logits(model), usual[0])


@either_order
def test_the_offloading_of_compressed_tensors(patched_first, load, usual, logits, calls, close):
    def offload(model):
        for module in model.modules():
            offload_module(module, "cpu", "cpu")

    model = in_order(load(), offload, patched_first)
    close(logits(model), usual[0])
    assert calls(logits, model).keys() == {"linear", "attention", "rms_norm", "rope"}
    pypto_ops.unpatch(model)
    assert not calls(logits, model)


def test_a_w8a8_checkpoint_generates(tiny, tokens, calls, tmp_path):
    model = tiny()
    scheme = quantization.preset_name_to_scheme("W8A8", ["Linear"])
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in (layer for layer in model.modules() if hasattr(layer, "weight_scale")):
        layer.weight_scale.data = layer.weight.detach().abs().amax(1, keepdim=True) / 127
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    stock, model = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    skipped = pypto_ops.patch(model, ["linear", "rms_norm", "attention"]).skipped
    assert {entry.reason for entry in skipped} == {"its weight is quantised"}
    pypto_ops.patch(model)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(tokens, **options), stock.generate(tokens, **options))
    assert calls(model, tokens).keys() >= {"rms_norm", "attention"}


@either_order
def test_mixed_precision_by_accelerate(patched_first, load, usual, logits, calls):
    # A Trainer in an earlier test leaves its own choice of precision in this state.
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    try:
        model = in_order(load(), accelerator.prepare, patched_first)
        assert calls(logits, model) == usual[1]
        assert not torch.equal(logits(model), usual[0])
        assert torch.equal(
            logits(accelerator.unwrap_model(model, keep_fp32_wrapper=False)), usual[0]
        )
    finally:
        accelerator.state._reset_state(reset_partial_state=True)


@either_order
def test_lora_under_autocast(patched_first, load, usual, tokens, calls):
    def adapt(model):
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))

    model = in_order(load(), adapt, patched_first)
    assert not pypto_ops.report(model).skipped
    with torch.autocast("cpu", torch.bfloat16):
        assert calls(model, tokens) == {**usual[1], "linear": 1, "lora_linear": 14}
        assert model(tokens).logits.dtype == torch.bfloat16


def test_a_forward_is_like_the_stock_one(load):
    stock, model = load("qwen3_5"), load("qwen3_5")
    pypto_ops.patch(model)
    codes = {}
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
        assert ours.forward.__self__ is ours
        assert "forward" not in vars(ours)
        if type(ours) is not type(theirs):
            assert codes.setdefault(id(ours.forward.__code__), type(ours)) is type(ours)
    assert len(codes) > 5


def test_a_wrapper_keeps_the_patch_and_the_checkpointing(load, usual, tokens, step, logits, calls):
    model, runs = load(), []
    layer = model.model.layers[0]
    layer.mlp.register_forward_pre_hook(lambda *_: runs.append(1))
    model.gradient_checkpointing_enable()
    pypto_ops.patch(model)
    inner = layer.forward
    layer.forward = lambda *args, **kwargs: inner(*args, **kwargs)
    for change, counts in ((pypto_ops.patch, usual[1]), (pypto_ops.unpatch, {})):
        change(model)
        assert calls(logits, model) == counts
        runs.clear()
        step(model, tokens)
        assert len(runs) == 2


def test_a_shallow_copy_is_its_own_module(load, calls):
    norm, x = load().model.norm, torch.randn(2, 32)
    pypto_ops.patch(norm)
    expected, other = norm(x), copy.copy(norm)
    other.variance_epsilon = 3.0
    assert torch.equal(norm(x), expected)
    del norm
    assert not torch.allclose(other(x), expected)
    assert calls(other, x) == {"rms_norm": 1}


@pytest.mark.slow
def test_regional_compilation(load, tokens, close):
    graphs = []

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return graph

    torch.compiler.reset()
    stock, model = load(), load()
    pypto_ops.patch(model)
    compiled = compile_regions(model, fullgraph=True, backend=backend)
    for needs_gradients in (False, True):
        for batch in (tokens, tokens[:, :5]):
            with torch.set_grad_enabled(needs_gradients):
                close(compiled(batch, use_cache=False).logits, stock(batch).logits)
    torch.compiler.reset()
    assert 2 <= sum("pypto.add_rms_norm" in graph for graph in graphs) <= 4


def test_report_shows_a_layer_that_was_replaced(load):
    model = load()
    assert {entry.reason for entry in pypto_ops.report(model).skipped} == {
        "it is not patched; call patch"
    }
    before = pypto_ops.patch(model)
    model.resize_token_embeddings(100, mean_resizing=False)
    assert pypto_ops.report(model).skipped == (
        ("lm_head", "linear", "it is not patched; call patch"),
    )
    assert pypto_ops.patch(model) == pypto_ops.report(model) == before


def test_selective_checkpointing_with_the_manuals_list(load, tokens, calls):
    (code,) = (text for text in MANUAL.read_text().split("```") if "flop_registry" in text)
    exec(code.removeprefix("python"), scope := {})

    def backward_calls(kept):
        def contexts():
            return create_selective_checkpoint_contexts(kept)

        model.zero_grad()
        hidden = checkpoint(
            model.model, tokens, use_cache=False, use_reentrant=False, context_fn=contexts
        )
        return calls(hidden.last_hidden_state.sum().backward)

    model = load()
    pypto_ops.patch(model)
    plain, selective = backward_calls([]), backward_calls(scope["products"])
    assert (plain["attention"], selective["attention"]) == (2, 0)
    assert plain["linear"] - selective["linear"] == 14


def test_fx_and_nested_tensors_meet_the_stock_code(load, calls):
    stock, mlp = (load().model.layers[0].mlp for _ in range(2))
    pypto_ops.patch(mlp)
    assert torch.fx.symbolic_trace(mlp).code == torch.fx.symbolic_trace(stock).code
    x = torch.nested.nested_tensor([torch.randn(2, 32), torch.randn(3, 32)], layout=torch.jagged)
    assert torch.equal(mlp(x).values(), stock(x).values())


def test_another_device_meets_the_stock_code(tiny, tokens, calls):
    model = tiny("qwen3_5")
    pypto_ops.patch(model, "all")
    masks = {"attention_mask": dict.fromkeys(("full_attention", "linear_attention"))}
    assert not calls(model.to("meta"), tokens.to("meta"), **masks)
    with torch._subclasses.FakeTensorMode():
        norm = model.model.norm
        norm.weight = nn.Parameter(torch.empty(32, device="cuda"))
    assert pypto_ops.report(norm).skipped[0].reason == "it is on cuda, for which we have no kernels"
