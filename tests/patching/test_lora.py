"""PEFT's LoRA layers on `lora_linear`, and all that must still run as PEFT wrote it."""

import copy

import peft
import pytest
import torch
from torchao.quantization import Int8WeightOnlyConfig

import pypto_ops
from benchmarks.quantized import compressed, with_torchao

LAYERS = 14
OP = "lora_linear"


def adapted(model, name="default", **settings):
    torch.manual_seed(0)
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings), name).train()


@pytest.fixture
def step(tokens):
    def run(model, autocast=False, **more):
        torch.manual_seed(1)
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            out = model(tokens, labels=tokens, **more)
        if out.loss.requires_grad:
            out.loss.backward()
        grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        return {"logits": out.logits.detach(), "next draw": torch.rand(1)} | grads

    return run


@pytest.mark.slow_when(
    patch_first=True, settings=[{"lora_dropout": 0.3}, {"use_rslora": True, "bias": "all"}]
)
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"lora_dropout": 0.3}, {"use_rslora": True, "bias": "all"}], ids=str
)
def test_a_step_is_stocks(patch_first, settings, tiny, step, calls, close):
    stock, model = adapted(tiny("qwen2"), **settings), tiny("qwen2")
    if patch_first:
        pypto_ops.patch(model)
    model = adapted(model, **settings)
    if not patch_first:
        pypto_ops.patch(model, strict=True)
    close(step(model), step(stock))
    counts = calls(step, model)
    assert counts[OP] == counts[f"{OP}_backward"] == LAYERS
    assert sum(entry.op == OP for entry in pypto_ops.report(model).patched) == LAYERS
    close(step(model.eval()), step(stock.eval()))


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, True)]
)
def test_fp32_adapters_in_bf16_are_as_accurate_as_stocks(dtype, autocast, tiny, step, calls):
    stock = adapted(tiny().to(dtype), lora_dropout=0.1)
    model, truth = copy.deepcopy(stock), step(copy.deepcopy(stock).double())
    pypto_ops.patch(model, OP, strict=True)
    ours, theirs = step(model, autocast), step(stock, autocast)
    assert {k: v.dtype for k, v in ours.items()} == {k: v.dtype for k, v in theirs.items()}
    errors = [
        sum((run[k] - v).norm() / v.norm() for k, v in truth.items()) for run in (ours, theirs)
    ]
    assert errors[0] <= errors[1]
    assert calls(step, model, autocast)[OP] == LAYERS


@pytest.mark.parametrize(
    "load",
    [
        lambda model: compressed(model, {"Linear": "W4A16"}, 16),
        lambda model: compressed(model, {"Linear": "W8A16"}, 16),
        lambda model: with_torchao(model, Int8WeightOnlyConfig(version=2)),
    ],
    ids=["W4A16", "W8A16", "torchao"],
)
def test_over_quantised_weights(load, tiny, step, calls, close):
    models = [load(tiny("qwen2")) for _ in range(2)]
    for model, ops in zip(models, (None, "quantized_linear"), strict=True):
        pypto_ops.patch(model, ops)
    fused, parts = (adapted(model, lora_dropout=0.1) for model in models)
    close(step(fused), step(parts))
    assert calls(step, fused)[OP] == LAYERS


def doubled(module, args, result):
    return 2 * result


def second_adapter(model, layer):
    torch.manual_seed(3)
    model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])


CHANGES = {
    "a hook on the layer": lambda model, layer: layer.register_forward_hook(doubled),
    "on its base": lambda model, layer: layer.base_layer.register_forward_hook(doubled),
    "on lora_A": lambda model, layer: layer.lora_A.default.register_forward_hook(doubled),
    "on lora_B": lambda model, layer: layer.lora_B.default.register_forward_hook(doubled),
    "on dropout": lambda model, layer: layer.lora_dropout.default.register_forward_hook(doubled),
    "another dropout": lambda model, layer: layer.lora_dropout.update({"default": torch.nn.Tanh()}),
    "a tensor's scaling": lambda model, layer: layer.scaling.update(default=torch.tensor([3.0])),
    "weight norm": lambda model, layer: torch.nn.utils.parametrizations.weight_norm(
        layer.lora_A.default
    ),
    "disabled": lambda model, layer: layer.enable_adapters(False),
    "merged": lambda model, layer: layer.merge(),
    "two adapters": second_adapter,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_layer_that_needs_more_is_called(change, tiny, step, calls, close):
    stock, model = (adapted(tiny(num_hidden_layers=1)) for _ in range(2))
    pypto_ops.patch(model, OP, strict=True)
    for each in stock, model:
        change(each, each.base_model.model.model.layers[0].self_attn.q_proj)
    close(step(model), step(stock))
    assert calls(step, model)[OP] == 6
    assert [entry.module[-6:] for entry in pypto_ops.report(model).skipped] == ["q_proj"]


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"lora_bias": True}], ids=str)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_a_variant_runs_as_peft_wrote_it(settings, tiny, step, calls, close):
    stock, model = (adapted(tiny(), init_lora_weights=True, **settings) for _ in range(2))
    pypto_ops.patch(model, strict=True)
    close(step(model), step(stock))
    counts = calls(step, model)
    assert counts["linear"] > LAYERS
    assert not counts[OP]


def test_a_batch_of_several_adapters(tiny, tokens, close):
    stock, model = (adapted(tiny()).eval() for _ in range(2))
    pypto_ops.patch(model)
    close(*(each(tokens, adapter_names=["default", "__base__"]).logits for each in (model, stock)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_elements_again(reentrant, tiny, step, calls, close):
    stock, model = (adapted(tiny(), lora_dropout=0.3) for _ in range(2))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    pypto_ops.patch(model)
    close(step(model), step(stock))
    assert calls(step, model)[OP] > LAYERS


@pytest.mark.parametrize("rank", [32, 33])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("ops", [None, OP])
def test_a_high_rank_in_bf16_is_left_to_peft(rank, autocast, ops, tiny, step, calls):
    model = adapted(tiny(), r=rank)
    pypto_ops.patch(model, ops)
    is_left = rank > 32 and autocast and not ops
    is_left = is_left and "bf16_dots" in torch.ops._pypto_ops.extensions()
    counts = calls(step, model, autocast)
    assert counts[OP] == (0 if is_left else LAYERS)
    assert (counts["linear"] >= LAYERS) == is_left


def test_a_transposed_weight_is_left_to_linear(tiny, step, calls, close):
    stock, model = (adapted(tiny()) for _ in range(2))
    weight = model.base_model.model.model.layers[0].mlp.up_proj.weight
    weight.data = weight.data.T.contiguous().T
    pypto_ops.patch(model)
    close(step(model), step(stock))
    assert calls(step, model)[OP] == LAYERS - 1


@pytest.mark.parametrize("randomness", ["different", "same"])
def test_an_ensemble_of_adapters_with_dropout(randomness, tiny, tokens, close):
    def logits(model):
        def run(own):
            return torch.func.functional_call(model, own, tokens).logits

        trained = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
        torch.manual_seed(1)
        pairs = {name: torch.stack([p, 2 * p]) for name, p in trained.items()}
        return torch.vmap(run, randomness=randomness)(pairs)

    stock, model = (adapted(tiny(), lora_dropout=0.3) for _ in range(2))
    for each in stock, model:
        each.set_attn_implementation("eager")
    pypto_ops.patch(model)
    close(logits(model), logits(stock))
