"""A patched model on two ranks has the results and gradients of a stock one in one process."""

import contextlib
import functools
import re
import runpy
import tempfile
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import pypto_ops

TESTS = Path(__file__).parents[1]
TOKENS = torch.randint(1, 90, (4, 6), generator=torch.Generator().manual_seed(1))
QWEN3_OPS = {"rms_norm", "swiglu", "attention", "linear"}

close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=2e-5)
either_order = pytest.mark.parametrize("patch_first", [True, False], ids=["before", "after"])


@functools.cache
def shared():
    """The tiny models and the call counter of the patching tests."""
    return runpy.run_path(str(TESTS / "patching" / "conftest.py"))


def tiny(family="qwen3", **settings):
    return shared()["build"](family, **settings).train()


def patched(model, distribute, patch_first, **options):
    if patch_first:
        pypto_ops.patch(model, **options)
    model = distribute(model)
    if not patch_first:
        pypto_ops.patch(model, **options)
    return model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_trains_alike(model, stock, tokens, ops):
    """Two steps, so that the second meets what the first left behind."""
    for _ in range(2):
        stock(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        with shared()["Calls"]() as calls:
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        assert calls.counts.keys() >= ops
        for ours, (name, theirs) in zip(model.parameters(), stock.named_parameters(), strict=True):
            close({name: whole(ours.grad)}, {name: theirs.grad})
            for weight in (ours, theirs):
                weight.detach().sub_(weight.grad, alpha=0.01)
                weight.grad = None


def fsdp(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


@pytest.mark.slow_when(family="qwen3_5")
@either_order
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize(
    ("family", "fused"), [("qwen3", "qk_norm_rope"), ("qwen3_5", "gated_delta_rule")]
)
def test_data_parallel(mesh, family, fused, wrapper, patch_first):
    distribute = DistributedDataParallel if wrapper == "ddp" else functools.partial(fsdp, mesh=mesh)
    model = patched(tiny(family), distribute, patch_first)
    tokens = TOKENS.chunk(2)[mesh.get_local_rank()]
    assert_trains_alike(model, tiny(family), tokens, {*QWEN3_OPS, "add_rms_norm", fused})


@pytest.mark.slow_unless(head=["in the root", "tied, apart"])
@either_order
@pytest.mark.parametrize("head", ["in the root", "apart", "with the norm", "tied", "tied, apart"])
def test_fused_loss_under_fsdp2(mesh, head, patch_first):
    def distribute(model):
        group = {
            "apart": model.lm_head,
            "with the norm": [model.model.norm, model.lm_head],
            "tied, apart": [model.model.embed_tokens, model.lm_head],
        }
        if head in group:
            fully_shard(group[head], mesh=mesh, reshard_after_forward=True)
        return fsdp(model, mesh)

    build = functools.partial(tiny, tie_word_embeddings="tied" in head)
    model = patched(build(), distribute, patch_first, fused_loss=True)
    assert not pypto_ops.report(model).skipped
    tokens = TOKENS.chunk(2)[mesh.get_local_rank()]
    assert_trains_alike(model, build(), tokens, {"linear_cross_entropy"})


@pytest.mark.slow
@pytest.mark.parametrize("has_lora", [False, True])
def test_a_packed_batch_with_checkpointing_under_fsdp2(mesh, has_lora):
    def build():
        model = tiny("qwen3_5")
        if has_lora:
            import peft

            lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
            peft.inject_adapter_in_model(lora, model)
        return model

    stock, model = build(), build()
    model.activation_checkpointing_enable()
    pypto_ops.patch(model, fused_loss=True)
    fully_shard(model.lm_head, mesh=mesh, reshard_after_forward=True)
    # Two documents in a row.
    tokens = TOKENS.chunk(2)[mesh.get_local_rank()].reshape(1, -1)
    positions = torch.arange(12)[None] % 6
    labels = tokens.where(positions > 0, -100)
    output = fsdp(model, mesh)(tokens, position_ids=positions, labels=labels)
    output.loss.backward()
    assert output.logits is None
    stock(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    close(*({name: whole(p.grad) for name, p in m.named_parameters()} for m in (model, stock)))


def test_fsdp2_does_not_round_the_loss_of_a_head_apart(mesh):
    losses = []
    for output_dtype in (None, torch.bfloat16):
        model, policy = tiny(), MixedPrecisionPolicy(torch.bfloat16, output_dtype=output_dtype)
        pypto_ops.patch(model, fused_loss=True)
        fully_shard(model.lm_head, mesh=mesh, mp_policy=policy)
        output = fsdp(model, mesh)(TOKENS, labels=TOKENS, use_cache=False)
        output.loss.backward()
        assert output.logits is None
        losses.append((output.loss, whole(model.lm_head.weight.grad)))
    close(*losses, rtol=0, atol=0)


def assert_generates_alike(model, stock):
    options = {"max_new_tokens": 3, "do_sample": False}
    with torch.no_grad():
        close(model(TOKENS).logits, stock(TOKENS).logits)
    assert torch.equal(model.generate(TOKENS, **options), stock.generate(TOKENS, **options))


def loaded(stock, **distribution):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    folder = [None]
    with tempfile.TemporaryDirectory() as folder[0]:
        torch.distributed.broadcast_object_list(folder)  # Only rank 0 saves.
        stock.save_pretrained(folder[0])
        torch.distributed.barrier()
        config = DistributedConfig(**distribution)
        model = AutoModelForCausalLM.from_pretrained(folder[0], distributed_config=config)
        torch.distributed.barrier()
    return model


@pytest.mark.slow_unless(family="qwen3_moe")
@pytest.mark.parametrize(
    ("family", "how", "on_load"),
    [("qwen3_moe", "auto", False), ("gpt_oss", "all_reduce", False), ("gpt_oss", "auto", True)],
)
def test_expert_parallel_by_transformers(mesh, family, how, on_load):
    """`auto` has every rank see all tokens in inference, and sends them out in training."""
    stock = tiny(family, num_hidden_layers=2, num_local_experts=4)
    for name, bias in stock.state_dict().items():
        if name.endswith("_bias"):
            bias.normal_(0, 0.3)
    with pypto_ops.patch_on_load() if on_load else contextlib.nullcontext():
        model = loaded(stock, tp_size=2, ep_size=2, tp_plan={}, ep_implementation=how)
    report = pypto_ops.report(model) if on_load else pypto_ops.patch(model)
    assert "moe_experts" in {entry.op for entry in report.patched}
    assert len(model.model.layers[1].mlp.experts.down_proj.to_local()) == 2
    with shared()["Calls"]() as calls, torch.no_grad():
        model(TOKENS)
    assert calls.counts["moe_experts"] == calls.counts["moe_route"] > 0
    assert_generates_alike(model, stock)
    assert_trains_alike(model.train(), stock, TOKENS, {"moe_experts", "moe_route"})
    pypto_ops.unpatch(model)
    with shared()["Calls"]() as calls:
        assert_generates_alike(model, stock)
    assert not calls.counts


def test_tensor_parallel_by_transformers(mesh):
    model = loaded(stock := tiny(), tp_size=2)
    skipped = pypto_ops.patch(model, fused_loss=True).skipped
    assert "linear_cross_entropy" in {entry.op for entry in skipped}
    assert model.model.layers[0].mlp.up_proj.weight.placements == (Shard(0),)
    assert_generates_alike(model, stock)
    assert_trains_alike(model, stock, TOKENS, {*QWEN3_OPS, "rope", "add_rms_norm"} - {"linear"})


@either_order
def test_tensor_parallel_by_torch(mesh, patch_first):
    # The heads stay DTensors through their norms, whose weights then get summed gradients.
    plan = {
        "self_attn.q_proj": ColwiseParallel(),
        "self_attn.k_proj": ColwiseParallel(),
        "self_attn.v_proj": ColwiseParallel(),
        "self_attn.q_norm": SequenceParallel(sequence_dim=2, use_local_output=True),
        "self_attn.k_norm": SequenceParallel(sequence_dim=2, use_local_output=True),
        "self_attn.o_proj": RowwiseParallel(),
        "mlp.gate_proj": ColwiseParallel(use_local_output=False),
        "mlp.up_proj": ColwiseParallel(use_local_output=False),
        "mlp.down_proj": RowwiseParallel(),
    }
    sequence_parallel = [
        PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1)),
        SequenceParallel(),
        PrepareModuleOutput(output_layouts=Shard(1), desired_output_layouts=Replicate()),
    ]

    def distribute(model):
        for layer in model.model.layers:
            for style in sequence_parallel:
                parallelize_module(layer.post_attention_layernorm, mesh, style)
            parallelize_module(layer, mesh, plan)
        return model

    model, stock = patched(tiny(), distribute, patch_first), tiny()
    assert_generates_alike(model, stock)
    assert_trains_alike(model, stock, TOKENS, {*QWEN3_OPS, "rope"})


def test_the_manuals_examples_run(mesh):
    page = (TESTS.parent / "docs" / "distributed.md").read_text()
    scope = {"model": tiny(), "tokens": TOKENS}
    for example in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        exec(example, scope)
    assert isinstance(scope["model"].lm_head.weight.grad, DTensor)
