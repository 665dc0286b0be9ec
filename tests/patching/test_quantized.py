import copy
import functools

import pytest
import torch
from accelerate.utils import set_module_tensor_to_device
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from peft import LoraConfig, get_peft_model
from torchao import quantization as ao
from transformers import AutoModelForCausalLM, MambaConfig, MambaForCausalLM

import pypto_ops
from benchmarks.quantized import compress_, compressed, save_compressed, with_torchao
from pypto_ops.ops.products.quantized_linear import clear_of_ties
from pypto_ops.patching import tuning

OP = "quantized_linear"
# The tiny model's two layers have seven linear layers each.
LINEARS = 14
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
TOKENS = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
MIXED = {
    "Linear": "W4A16_ASYM",
    "re:.*[qk]_proj": "W4A16",
    "re:.*up_proj": "W8A16",
    "re:.*v_proj": {"weights": INT8 | {"symmetric": False}},
    "re:.*gate_proj": {"weights": INT8 | {"strategy": "tensor"}},
    "re:.*o_proj": {"weights": INT8 | {"type": "float"}},
    "lm_head": "W8A16",
}


def ct(schemes):
    return functools.partial(compressed, schemes=schemes, group_size=16)


def torchao(config, **options):
    return functools.partial(with_torchao, config=config(set_inductor_config=False, **options))


def static_by_torchao(model, **options):
    """transformers cannot store this config, which holds a tensor."""
    options |= {"granularity": [ao.PerTensor(), ao.PerRow()], "set_inductor_config": False}
    config = ao.Int8StaticActivationInt8WeightConfig(torch.tensor([[[1 / 32]]]), **options)
    ao.quantize_(model.model, config)
    return model


WEIGHT_ONLY = {
    "mixed": ct(MIXED),
    "torchao": torchao(ao.Int8WeightOnlyConfig),
    "torchao-groups": torchao(ao.Int8WeightOnlyConfig, granularity=ao.PerGroup(16)),
    "torchao-tensor": torchao(ao.Int8WeightOnlyConfig, granularity=ao.PerTensor()),
}
FORMATS = WEIGHT_ONLY | {
    "W8A8": ct({"Linear": "W8A8"}),
    "torchao-W8A8": torchao(ao.Int8DynamicActivationInt8WeightConfig),
    "static": ct({"Linear": {"weights": INT8, "input_activations": INT8 | {"strategy": "tensor"}}}),
    "torchao-static": static_by_torchao,
}
MAIN = ["mixed", "W8A8", "torchao-W8A8"]


@pytest.fixture
def load(tiny):
    return lambda name: FORMATS[name](tiny("qwen2"))


def linears(name):
    return LINEARS + (name == "mixed")


def contents(model):
    """Each stored tensor's place in memory, and a copy of it."""
    tensors = {k: getattr(v, "qdata", v) for k, v in model.state_dict().items()}
    return {key: (t.data_ptr(), t.dtype, t.tolist()) for key, t in tensors.items()}


@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_weight_only_models_give_their_librarys_answers(name, load, padded, logits, calls, close):
    stock, model = load(name), load(name)
    pypto_ops.patch(model, strict=True)
    counts = calls(logits, model)
    assert (counts[OP], counts["swiglu"]) == (linears(name), 2)
    close(logits(model), logits(stock))
    settings = padded | {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(**settings), stock.generate(**settings))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_moe", "deepseek_v4"])
def test_other_families(family, tiny, logits, calls, close):
    """In memory, since transformers loads no checkpoint whose experts are left dense."""
    stock, model = tiny(family), tiny(family)
    for each in stock, model:
        compress_(each, {"Linear": "W8A16"}, 16)
    layers = [e for e in pypto_ops.patch(model).patched if e.op == OP and e.module]
    assert calls(logits, model)[OP] == len(layers) > 0
    close(logits(model), logits(stock))


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - WEIGHT_ONLY))
def test_int8_inputs_give_their_librarys_answers_layer_by_layer(name, load, logits, calls, close):
    """A rounding can turn an ulp into a level, so each layer is given the stock model's input."""
    stock, model, seen = load(name), load(name), {}
    pypto_ops.patch(model, strict=True)
    assert calls(logits, model)[OP] == LINEARS
    for path, layer in stock.model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, args, path=path: seen.update({path: args[0]}))
    logits(stock)
    assert len(seen) == LINEARS
    for path, x in seen.items():
        if name == "torchao-W8A8":  # torchao's reciprocal may send a tie the other way.
            x = clear_of_ties(x)
        # torchao calls `torch._int_mm`, whose sums saturate on oneDNN's kernels without VNNI.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            expected = stock.model.get_submodule(path)(x)
        close(model.model.get_submodule(path)(x), expected)


@pytest.mark.parametrize("name", MAIN)
def test_weights_stay_as_they_were_loaded(name, load, tokens, logits, calls, tmp_path):
    model = load(name)
    before, classes = contents(model), list(map(type, model.modules()))
    attributes = [set(vars(module)) for module in model.modules()]
    pypto_ops.patch(model)
    model.generate(tokens, max_new_tokens=2)
    assert contents(model) == before
    model.save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    pypto_ops.patch(reloaded)
    assert torch.equal(logits(reloaded), logits(model))
    pypto_ops.unpatch(model)
    assert contents(model) == before
    assert list(map(type, model.modules())) == classes
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert not calls(logits, model)
    assert torch.equal(logits(model), logits(load(name)))


@pytest.mark.parametrize("name", MAIN)
def test_a_copy_has_its_own_weights(name, load, logits, calls):
    model = load(name)
    pypto_ops.patch(model)
    expected, twin = logits(model), copy.deepcopy(model)
    assert calls(logits, twin)[OP] == linears(name)
    layer = twin.model.layers[0].mlp.down_proj
    (layer.weight.scale if "torchao" in name else layer.weight_scale).data.zero_()
    assert not torch.equal(logits(twin), expected)
    pypto_ops.unpatch(twin)
    assert not calls(logits, twin)
    assert torch.equal(logits(model), expected)


SKIPPED = {
    "q_proj": ("W4AFP8", "symmetric int8"),
    "k_proj": ("W4A8", "int8 inputs need"),
    "v_proj": ({"weights": INT8 | {"num_bits": 3}}, "int3"),
    "o_proj": ({"weights": INT8, "input_activations": TOKENS | {"strategy": "tensor"}}, "by token"),
    "up_proj": ({"weights": INT8, "input_activations": TOKENS | {"symmetric": False}}, "symmetric"),
    "gate_proj": ({"weights": INT8, "output_activations": TOKENS}, "outputs"),
    "embed_tokens": ({"weights": INT8 | {"type": "float"}}, "Embedding"),
}


def test_other_schemes_run_as_their_library_runs_them(tiny, logits, calls, close):
    schemes = {f"re:.*{name}": scheme for name, (scheme, _) in SKIPPED.items()}
    make = ct(schemes | {"lm_head": "W4A16"})
    stock, model = make(tiny()), make(tiny())
    before = contents(model)
    reasons = {e.module.rpartition(".")[2]: e.reason for e in pypto_ops.patch(model, OP).skipped}
    assert reasons.keys() == SKIPPED.keys()
    for name, (_, words) in SKIPPED.items():
        assert words in reasons[name]
    assert calls(logits, model) == {OP: 1}
    close(logits(model), logits(stock))
    assert contents(model) == before
    # What the library expanded follows the stored tensors.
    with torch.no_grad():
        model.model.embed_tokens.weight_scale.zero_()
    assert logits(model).eq(0).all()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (ct({"Linear": "W6A16"}), "int6"),
        (
            functools.partial(static_by_torchao, act_quant_zero_point=torch.ones(1, 1, 1).char()),
            "symmetrically",
        ),
        (
            torchao(
                ao.Int8DynamicActivationInt8WeightConfig,
                act_mapping_type=ao.MappingType.ASYMMETRIC,
            ),
            "symmetrically",
        ),
        (torchao(ao.Int8DynamicActivationInt8WeightConfig, granularity=ao.PerTensor()), "by token"),
    ],
)
def test_a_model_in_another_scheme_is_left_to_its_library(make, words, tiny, logits, calls):
    stock, model = make(tiny()), make(tiny())
    skipped = pypto_ops.patch(model, OP).skipped
    assert [words in entry.reason for entry in skipped] == [True] * LINEARS
    assert not calls(logits, model)
    assert torch.equal(logits(model), logits(stock))
    pypto_ops.patch(model := make(tiny()))
    assert calls(logits, model)["swiglu"] == 2


TAKEN = {"W8A8", "INT8", "W8A16", "W4A16", "W4A16_ASYM", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"}


def one_layer(scheme, dtype=torch.float32):
    """A compressed layer of whole groups and blocks, with the library's hook on its parent."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256, dtype=dtype))
    compress_(model, {"Linear": scheme})
    return model


@pytest.mark.parametrize("preset", PRESET_SCHEMES)
@torch.no_grad()
def test_every_preset_is_right_or_skipped_with_a_reason(preset, calls, close):
    # The library expands some of the others to bf16, whatever the model's dtype.
    dtype = torch.float32 if preset in TAKEN else torch.bfloat16
    stock, model = one_layer(preset, dtype), one_layer(preset, dtype)
    x = clear_of_ties(torch.randn(3, 256)).to(dtype)
    skipped = pypto_ops.patch(model, OP).skipped
    assert [entry.module for entry in skipped] == ([] if preset in TAKEN else ["0"])
    assert calls(model, x)[OP] == (preset in TAKEN)
    stock[0].quantization_enabled = not preset.startswith("FP8")  # These run weight-only.
    close(model(x), stock(x))


ASYMMETRIC = {"weights": INT8 | {"symmetric": False}, "format": "naive-quantized"}


@pytest.mark.parametrize(
    ("scheme", "name", "change", "words"),
    [
        (ASYMMETRIC, "weight_zero_point", torch.Tensor.int, "weight_zero_point is torch.int32"),
        ("W8A8", "weight", torch.Tensor.short, "weight is torch.int16"),
        ("W8A8", "weight_scale", lambda t: t[:1], "shape [1, 1], not floating-point of shape [256"),
        ("FP8_BLOCK", "weight", torch.Tensor.float, "weight is torch.float32"),
    ],
)
@torch.no_grad()
def test_a_stored_tensor_of_another_kind_is_skipped(scheme, name, change, words, close):
    stock, model, x = one_layer(scheme), one_layer(scheme), torch.randn(3, 256)
    for (layer,) in stock, model:
        setattr(layer, name, torch.nn.Parameter(change(getattr(layer, name)), requires_grad=False))
    ((_, _, reason),) = pypto_ops.patch(model, OP).skipped
    assert words in reason
    close(model(x), stock(x))


@torch.no_grad()
def test_torchaos_zero_points_of_another_dtype_are_skipped(load, logits, close):
    model = load("torchao-groups")
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.zero_point = weight.zero_point.int()
    expected = logits(model)
    ((_, _, reason),) = pypto_ops.patch(model).skipped
    assert "zero_point is torch.int32" in reason
    close(logits(model), expected)


def test_reordered_groups_are_refused_by_their_library():
    weights = INT8 | {"strategy": "group", "group_size": 128, "actorder": "group"}
    with pytest.raises(ValueError, match="actorder='group' has been removed"):
        one_layer({"weights": weights})


def test_a_model_that_has_run_is_already_dense(load, logits):
    model = load("W8A8")
    expected = logits(model)
    reasons = {entry.reason for entry in pypto_ops.patch(model, OP).skipped}
    assert ["before the model's first call" in reason for reason in reasons] == [True]
    assert torch.equal(logits(model), expected)


def with_lora(model, **options):
    torch.manual_seed(1)
    options = {"target_modules": "all-linear", "init_lora_weights": False} | options
    return get_peft_model(model, LoraConfig(**options))


@pytest.mark.parametrize("name", ["mixed", "torchao"])
def test_lora_gets_the_gradients_of_the_dense_model(name, load, tokens, logits, step, calls, close):
    stock, model = load(name), load(name)
    logits(stock)  # PEFT cannot wrap a packed layer.
    pypto_ops.patch(model)
    stock, model = with_lora(stock), with_lora(model)
    close(step(model, tokens), step(stock, tokens))
    counts = calls(step, model, tokens)
    assert counts["lora_linear_backward"] + counts[f"{OP}_backward"] == linears(name)


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora_trains_over_int8_inputs_under_autocast(
    patch_first, load, tokens, step, calls, loss_drop
):
    model = load("W8A8")
    if patch_first:
        pypto_ops.patch(model)
    model = with_lora(model)
    pypto_ops.patch(model)
    assert loss_drop(model) > 0.5
    assert calls(step, model, tokens)["lora_linear_backward"] == LINEARS


# A layer that is skipped, a packed one, and one whose parameter is itself called `weight`.
INT6 = {"weights": INT8 | {"num_bits": 6}, "format": "naive-quantized"}
FLOAT_INPUTS = {"re:.*k_proj": INT6, "re:.*v_proj": "W4A16_ASYM"}
READ = FLOAT_INPUTS | {"re:.*q_proj": "W8A8"}


def test_a_layers_weight_reads_as_the_dense_one(tiny, logits):
    stock, model = (ct(READ)(tiny()) for _ in range(2))
    logits(stock)
    pypto_ops.patch(model)
    model = copy.deepcopy(model)
    model.load_state_dict(model.state_dict(), assign=True)
    for name, layer in stock.named_modules():
        if isinstance(layer, torch.nn.Linear):
            weight = model.get_parameter(f"{name}.weight").requires_grad_(False)
            assert (weight.shape, weight.dtype) == (layer.weight.shape, layer.weight.dtype)
            assert torch.equal(weight.double(), layer.weight.double())
            assert torch.equal(weight.data.T[1:], layer.weight.T[1:])
    assert model.bfloat16().model.layers[0].self_attn.q_proj.weight.dtype == torch.bfloat16
    pypto_ops.unpatch(model)
    model.load_state_dict(model.state_dict())
    assert model.model.layers[0].self_attn.q_proj.weight.dtype == torch.int8


@pytest.mark.parametrize("schemes", [FLOAT_INPUTS, READ], ids=["weight-only", "W8A8"])
def test_dora_is_that_of_the_dense_model(schemes, tiny, tokens, logits, step, calls, close):
    stock, model = ct(schemes)(tiny()), ct(schemes)(tiny())
    logits(stock)
    pypto_ops.patch(model)
    stock, model = with_lora(stock, use_dora=True), with_lora(model, use_dora=True)
    close(*({k: p for k, p in m.named_parameters() if "lora_" in k} for m in (model, stock)))
    assert calls(logits, model)[OP] == 2 * (len(schemes) - 1)
    if schemes is FLOAT_INPUTS:  # Rounding the inputs can turn an ulp into a level.
        close(step(model, tokens), step(stock, tokens))


def test_a_model_whose_own_code_reads_a_weight(tokens, calls, close):
    config = MambaConfig(hidden_size=32, num_hidden_layers=1, vocab_size=int(tokens.max()) + 1)
    model = MambaForCausalLM(config).eval()
    stock = copy.deepcopy(model)
    for each in stock, model:
        compress_(each, {"re:.*_proj": {"weights": INT8}}, 16)
    pypto_ops.patch(model)
    close(model(tokens).logits, stock(tokens).logits)
    assert calls(model, tokens)[OP] > 0


@pytest.mark.parametrize("name", ["q_proj", "k_proj", "v_proj"])
def test_writes_to_a_weight_are_refused(name, tiny):
    model = ct(READ)(tiny())
    pypto_ops.patch(model)
    layer = model.model.layers[0].self_attn.get_submodule(name)
    before, adapted = contents(layer), with_lora(model, target_modules=[name])
    for write in (
        adapted.merge_adapter,
        lambda: adapted.merge_adapter(safe_merge=True),
        lambda: layer.weight.data[0].zero_(),
        lambda: layer.weight.__setitem__(0, 1),
        lambda: torch.nn.init.normal_(layer.weight),
        lambda: torch.neg(layer.weight, out=layer.weight),
    ):
        with pytest.raises(RuntimeError, match="can only be read"):
            write()
    if name != "v_proj":
        with pytest.raises(RuntimeError, match="before patching"):
            set_module_tensor_to_device(layer, "weight", "meta")
    assert contents(layer) == before
    if name != "k_proj":
        layer.weight = torch.nn.Parameter(2 * layer.weight)
        with pytest.raises(RuntimeError, match="a dense weight was assigned"):
            layer(torch.ones(1, layer.in_features))


def test_scales_are_not_trained(load, tokens, step):
    model = load("mixed")
    pypto_ops.patch(model)
    assert not [name for name in step(model, tokens) if "scale" in name]


@pytest.mark.slow_unless(name="mixed")
@pytest.mark.parametrize("name", MAIN)
def test_compiles_whole(name, load, logits):
    model, graphs = load(name), []
    pypto_ops.patch(model)
    torch.compiler.reset()
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    assert torch.equal(logits(torch.compile(model, backend=backend, fullgraph=True)), logits(model))
    assert graphs[0].code.count(f"pypto.{OP}(") == linears(name)


def test_a_layer_on_disk(tiny, logits, calls, close, tmp_path):
    save_compressed(tiny(), MIXED, tmp_path, 16)
    places = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
    places |= dict.fromkeys(("model.norm", "model.rotary_emb", "lm_head"), "cpu")
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offload"
    )
    pypto_ops.patch(model)
    assert calls(logits, model)[OP] == LINEARS + 1
    close(logits(model), logits(AutoModelForCausalLM.from_pretrained(tmp_path)))


def test_tune_keeps_the_weights_compressed(load, tokens, logits, calls, monkeypatch):
    monkeypatch.setattr(tuning, "OPS", ["swiglu", OP])
    monkeypatch.setattr(tuning, "_ROUNDS", 1)
    model = load("W8A8")
    pypto_ops.tune(model, input_ids=tokens)
    assert calls(logits, model)[OP] == LINEARS


def test_runs_the_kernels_on_an_npu(tiny, npu, tokens, logits, close):
    model = ct({"re:.*[qo]_proj": "W4A16"})(tiny(head_dim=8))
    pypto_ops.patch(model, OP)
    expected = logits(model)
    model.to(npu)
    assert model.model.layers[0].self_attn.q_proj.weight.device.type == "npu"
    with pypto_ops.record() as launched, torch.no_grad():
        close(model(tokens.to(npu)).logits.cpu(), expected)
    assert [(call.op, call.fallback) for call in launched] == [(OP, None)] * 4


def decoded(model, ops, tokens):
    pypto_ops.patch(model, ops)
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(tokens, **options).logits


@pytest.mark.slow_unless(name=["mixed", "torchao", "W8A8", "static"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_token_is_one_call_on_the_integers(name, load, tokens, runs, close):
    model = load(name)
    parts = decoded(model, [OP, "rms_norm", "rope", "swiglu", "attention"], tokens)
    assert not runs
    close(decoded(model, None, tokens), parts)
    assert runs == [2, 2]


@pytest.mark.slow_unless(scheme="W4A16", family=["qwen3_5", "qwen2_moe"])
@pytest.mark.parametrize("scheme", ["W4A16", "W8A16", "W8A8"])
@pytest.mark.parametrize("family", ["mistral", "qwen3_5", "qwen2_moe", "qwen3_5_moe"])
def test_a_token_of_other_families_is_one_call(family, scheme, tiny, tokens, runs, close):
    model = tiny(family)
    compress_(model, {"Linear": scheme}, 16)
    parts = decoded(model, [op for op in tuning.OPS if op != "blocks"], tokens)
    close(decoded(model, None, tokens), parts)
    assert runs == [2, 2]


@pytest.mark.slow_unless(name=["mixed", "torchao-W8A8", "static"])
@pytest.mark.parametrize("name", FORMATS)
@torch.no_grad()
def test_new_scales_reach_the_next_token(name, load, tokens, runs, close, snapshots):
    def step():
        return model(tokens[:, :1], past_key_values=copy.deepcopy(cache)).logits

    model = load(name)
    pypto_ops.patch(model)
    cache = model(tokens, use_cache=True).past_key_values
    usual = step()
    close(step(), usual)
    assert len(snapshots) == 2
    linear = model.model.layers[1].mlp.gate_proj
    scale = linear.weight.scale if "torchao" in name else linear.weight_scale
    scale.data = 2 * scale
    ours = step()
    assert runs == [2, 2, 2]
    assert not torch.allclose(ours, usual)
    pypto_ops.patch(model, [op for op in tuning.OPS if op != "blocks"])
    close(ours, step())
