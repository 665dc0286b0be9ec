"""Quantised experts and FP8 layers, which stay as they are stored under `patch_on_load`."""

import copy
import functools
import json
import pickle

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torchao import quantization as ao
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

import pypto_ops
from benchmarks.quantized import compress_, save_compressed, save_fp8, with_separate_experts
from pypto_ops.ops.products.quantized_linear import clear_of_ties
from pypto_ops.patching import tuning
from pypto_ops.patching.quantized.stacks import stacks

OP, LINEAR = "moe_experts", "quantized_linear"
FP8 = torch.float8_e4m3fn
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
BY_TENSOR = INT8 | {"strategy": "tensor"}
STATIC = {"weights": INT8, "input_activations": BY_TENSOR}
SCHEMES = {name: {"Linear": name} for name in ("W8A8", "W8A16", "W4A16", "W4A16_ASYM")}
SCHEMES |= {name: {"Linear": name} for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK")}
SCHEMES |= {
    "static": {"Linear": STATIC},
    "static-by-tensor": {"Linear": STATIC | {"weights": BY_TENSOR}},
    "experts-only": {"re:.*experts.*down_proj": "W8A16", "re:.*experts.*(gate|up)_proj": "W4A16"},
}
BLOCKS = {"fp8": (128, 128), "fp8-16": (16, 16), "fp8-by-tensor": None}
ROUNDING = "W8A8", "static", "static-by-tensor"
GEMMA_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA_MOE |= {"moe_intermediate_size": 16, "num_kv_shared_layers": 0}
GEMMA_MOE |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def load(folder, *options, **settings):
    with pypto_ops.patch_on_load(*options):
        return AutoModelForCausalLM.from_pretrained(folder, **settings)


@pytest.fixture
def written(tiny, tmp_path):
    """A function that writes a checkpoint. It returns the folder, and a model that its format's
    library runs, with a linear layer for each projection of each expert."""

    def write(name, family="qwen3_moe", rounds=None, **settings):
        dense, folder = tiny(family, **settings), tmp_path / name
        if name in BLOCKS:
            return folder, save_fp8(dense, folder, BLOCKS[name])
        save_compressed(dense, SCHEMES[name], folder, 16)
        compress_(theirs := with_separate_experts(dense), SCHEMES[name], 16)
        for layer in theirs.modules():
            layer.quantization_enabled = name in ROUNDING if rounds is None else rounds
        return folder, theirs

    return write


def tensors(folder):
    found = load_file(folder / "model.safetensors")
    return {key: (t.dtype, t.shape, t.double().tolist()) for key, t in found.items()}


def rewrite(folder, change):
    change(found := load_file(folder / "model.safetensors"))
    save_file({key: t.clone() for key, t in found.items()}, folder / "model.safetensors")


def experts_of(model):
    return model.model.layers[1].mlp.experts


@pytest.fixture
def lines(capsys):
    return lambda: [x for x in capsys.readouterr().err.splitlines() if "left to transformers" in x]


@pytest.mark.parametrize(
    ("name", "family"),
    [
        *((name, "qwen3_moe") for name in ("W4A16_ASYM", "FP8", "fp8")),
        ("static", "mixtral"),
        *(slow(name, "qwen3_moe") for name in ("W8A8", "W8A16", "FP8_DYNAMIC", "FP8_BLOCK")),
        *(slow(name, "qwen3_moe") for name in ("static-by-tensor", "experts-only")),
        *(slow(name, "mixtral") for name in ("W4A16", "fp8-16", "fp8-by-tensor")),
        slow("fp8", "qwen3_5_moe"),
    ],
)
def test_loads_runs_and_saves_what_was_stored(
    name, family, written, logits, calls, close, tokens, runs, tmp_path
):
    folder, theirs = written(name, family)
    with pypto_ops.patch_on_load(strict=True):
        model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert stacks(experts_of(model)).gate_up.weight.dtype in (torch.int8, torch.int32, FP8)
    assert calls(logits, model)[OP] == 1 + (family != "qwen3_moe")
    if name not in ROUNDING:
        close(logits(model), logits(theirs))

    settings = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    runs.clear()
    whole = model.generate(tokens, **settings).logits
    assert runs == [2, 2]
    pypto_ops.patch(model, [op for op in tuning.OPS if op != "blocks"])
    close(whole, model.generate(tokens, **settings).logits)

    model.save_pretrained(tmp_path / "saved")
    assert tensors(tmp_path / "saved") == tensors(folder)
    if name in ("experts-only", "fp8-16"):
        assert torch.equal(logits(load(tmp_path / "saved")), logits(model))
    config = json.loads((tmp_path / "saved" / "config.json").read_text())["quantization_config"]
    assert config.get("quantization_status", "compressed") == "compressed"
    assert not config.get("dequantize")


@torch.no_grad()
def assert_experts_round_alike(model, theirs, close, is_static=False):
    """With a scale found for each token, a negative peak lies on the tie at -127.5 levels, which an
    ulp may send either way. So only the tokens that have none are compared."""
    torch.manual_seed(0)
    x, weights, chosen = torch.randn(40, 32), torch.rand(40, 2), torch.rand(40, 4).topk(2).indices
    x, is_clear, inners = clear_of_ties(x), torch.ones(40, dtype=torch.bool), []
    for expert in experts_of(theirs):
        expert["down_proj"].register_forward_pre_hook(lambda _, args: inners.append(args[0]))
    # torchao calls `torch._int_mm`, whose sums saturate on oneDNN's kernels without VNNI.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        expected = experts_of(theirs)(x, chosen, weights)
    for index, inner in enumerate([] if is_static else inners):
        is_clear[(chosen == index).any(1)] &= inner.amax(1) > -inner.amin(1)
    assert is_clear.sum() >= 5
    close(experts_of(model)(x, chosen, weights)[is_clear], expected[is_clear])


@pytest.mark.parametrize("name", ROUNDING)
def test_int8_inputs_give_the_librarys_answers(name, written, logits, close):
    folder, theirs = written(name)
    logits(theirs)
    assert_experts_round_alike(load(folder, OP), theirs, close, name != "W8A8")


@pytest.mark.parametrize(
    ("name", "inner"),
    [("fp8", 128), ("fp8", 160), ("FP8_BLOCK", 96), ("FP8", 96), slow("fp8-by-tensor", 160)],
)
def test_fp8_blocks_are_those_of_the_config(name, inner, written, logits, close, tmp_path):
    """Two scales for 192 rows would be read as blocks of 128 and 64, and four for 320 as of 80."""
    folder, theirs = written(name, moe_intermediate_size=inner, hidden_size=144)
    close(logits(model := load(folder, [OP, LINEAR])), logits(theirs))
    assert stacks(experts_of(model)).gate_up.scale.shape[1] in (2, 2 * inner)
    model.save_pretrained(tmp_path / "saved")
    assert tensors(tmp_path / "saved") == tensors(folder)


@pytest.mark.parametrize("name", ["fp8", "FP8", slow("W4A16_ASYM"), slow("static")])
def test_copies_casts_and_unpatched_models_are_right(name, written, logits, calls, close):
    folder, weight_only = written(name, rounds=False)
    model = load(folder)
    expected, twin = logits(model), copy.deepcopy(model)
    before = {key: (t.dtype, t.double()) for key, t in experts_of(model).state_dict().items()}
    twin.to(torch.float64)
    assert experts_of(twin).down_proj.dtype == torch.float64
    assert experts_of(model).down_proj.dtype == torch.float32
    twin.to(torch.float32)
    assert torch.equal(logits(twin), expected)
    counts = calls(logits, twin.to(torch.float16))
    assert (counts[OP], counts[LINEAR]) == (1, 11)
    for key, tensor in experts_of(twin).state_dict().items():
        assert tensor.dtype == before[key][0]
        assert torch.equal(tensor.double(), before[key][1])
    if name != "fp8":
        with pytest.raises(TypeError, match="compressed-tensors has quantised cannot be pickled"):
            pickle.dumps(model.model.layers[0].self_attn)

    pypto_ops.unpatch(model)
    for layer in model.modules():
        layer.quantization_enabled = False
    for form in ("eager", "batched_mm", "grouped_mm"):
        model.set_experts_implementation(form)
        assert not calls(logits, model)
        close(logits(model), logits(weight_only))


@pytest.mark.parametrize("name", ["fp8", "experts-only"])
def test_a_pickle_stays_quantised_and_patched(name, written, logits, calls, tmp_path):
    model = twin = load(folder := written(name)[0], [OP, LINEAR])
    for _ in range(2):
        torch.save(twin, tmp_path / "whole.pt")
        twin = torch.load(tmp_path / "whole.pt", weights_only=False)
    assert calls(logits, twin) == calls(logits, model)
    assert calls(logits, twin)[OP] == 1
    assert torch.equal(logits(twin), logits(model))
    twin.save_pretrained(tmp_path / "saved")
    assert tensors(tmp_path / "saved") == tensors(folder)


def with_lora(model, targets):
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False))


@pytest.mark.parametrize("name", ["W4A16", slow("fp8")])
def test_lora_gets_the_gradients_of_the_dense_model(name, written, tokens, step, calls, close):
    folder, theirs = written(name)
    theirs(tokens)  # PEFT cannot wrap a packed layer.
    expected = step(with_lora(theirs, ["q_proj", "o_proj"]), tokens)
    model = with_lora(load(folder), ["q_proj", "o_proj"])
    close(step(model, tokens), expected)
    counts = calls(step, model, tokens)
    assert (counts[f"{OP}_backward"], counts["lora_linear_backward"]) == (1, 4)
    pypto_ops.unpatch(model)
    close(step(model, tokens), expected)


@pytest.mark.slow
def test_lora_trains_over_static_scales_under_autocast(written, tokens, step, calls, loss_drop):
    model = with_lora(load(written("static")[0]), "all-linear")
    assert loss_drop(model) > 0.5
    assert calls(step, model, tokens)[f"{OP}_backward"] == 1


@pytest.mark.filterwarnings("ignore:The following .*_pattern keys")
def test_an_adapter_of_the_experts_themselves_is_refused(written, tiny, tmp_path):
    with_lora(tiny("qwen3_moe"), "all-linear").save_pretrained(tmp_path / "adapter")
    with pytest.raises(RuntimeError, match=r"lora_.* cannot be loaded into experts"):
        PeftModel.from_pretrained(load(written("fp8")[0], [OP, LINEAR]), tmp_path / "adapter")


@pytest.mark.slow
@pytest.mark.parametrize("name", [slow("static"), "fp8"])
def test_compiles_whole(name, written, logits):
    model, graphs = load(written(name)[0]), []
    torch.compiler.reset()
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    assert torch.equal(logits(torch.compile(model, backend=backend, fullgraph=True)), logits(model))
    assert [graphs[0].code.count(f"pypto.{op}(") for op in (OP, LINEAR)] == [1, 11]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["W4A16", "fp8"])
def test_a_layer_on_disk_and_a_checkpoint_of_stacks(name, written, logits, calls, close, tmp_path):
    folder, theirs = written(name)
    places = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
    places |= dict.fromkeys(("model.norm", "model.rotary_emb", "lm_head"), "cpu")
    model = load(folder, device_map=places, offload_folder=tmp_path / "offload")
    counts = calls(logits, model)
    assert (counts[OP], counts[LINEAR]) == (1, 11)
    close(logits(model), logits(theirs))
    load(folder).save_pretrained(tmp_path / "stacks", save_original_format=False)
    load(tmp_path / "stacks").save_pretrained(tmp_path / "saved")
    assert tensors(tmp_path / "saved") == tensors(folder)


def test_experts_that_a_checkpoint_leaves_dense_stay_so(tiny, logits, calls, close, tmp_path):
    dense, schemes = tiny("mixtral"), {"re:model.layers.1.*experts": "W8A16"}
    save_compressed(dense, schemes, tmp_path / "model", 16)
    compress_(theirs := with_separate_experts(dense), schemes, 16)
    model = load(tmp_path / "model")
    assert [stacks(layer.mlp.experts).down.scale is None for layer in model.model.layers] == [1, 0]
    assert calls(logits, model)[OP] == 2
    close(logits(model), logits(theirs))
    model.save_pretrained(tmp_path / "saved")
    assert tensors(tmp_path / "saved") == tensors(tmp_path / "model")


@pytest.mark.parametrize("ignored", ["experts", slow("experts.*down_proj")])
def test_no_expert_or_no_down_projection_is_quantised(ignored, tiny, logits, close, tmp_path):
    dense, schemes = tiny("qwen3_moe"), {f"re:(?!.*{ignored}).*_proj$": "W8A16"}
    save_compressed(dense, schemes, tmp_path, 16)
    compress_(theirs := with_separate_experts(dense), schemes, 16)
    close(logits(model := load(tmp_path, [OP, LINEAR])), logits(theirs))
    model.save_pretrained(tmp_path / "saved")
    close(logits(load(tmp_path / "saved", [OP, LINEAR])), logits(theirs))


def test_experts_that_transformers_knows_only_as_stacks(written, logits, calls, close, tmp_path):
    folder, theirs = written("experts-only", "gemma4", **GEMMA_MOE)
    model = load(folder, [OP, LINEAR])
    assert stacks(model.model.layers[0].experts).down.weight.dtype == torch.int32
    assert calls(logits, model)[OP] == 1
    close(logits(model), logits(theirs))
    model.save_pretrained(tmp_path / "saved")
    assert tensors(tmp_path / "saved") == tensors(folder)

    key = "model.layers.0.experts.2.up_proj.weight_scale"
    rewrite(folder, lambda found: found.update({key: found[key].to(torch.int32)}))
    with pytest.raises(
        ValueError, match=r"neither transformers nor .*2\.up_proj: its weight_scale"
    ):
        load(folder)


def test_a_parameter_named_scale_is_not_an_fp8_scale(written, logits, calls, close, tmp_path):
    """transformers' FP8 quantiser gives the `scale` of Gemma 4's router the name of one."""
    folder, theirs = written("fp8-16", "gemma4", **GEMMA_MOE)
    model = load(folder, [OP, LINEAR])
    assert stacks(model.model.layers[0].experts).down.weight.dtype == FP8
    assert calls(logits, model)[OP] == 1
    close(logits(model), logits(theirs))
    model.save_pretrained(tmp_path / "saved")
    assert tensors(tmp_path / "saved") == tensors(folder)


def test_renamed_layers_keep_their_schemes(tiny, logits, calls, close, tmp_path):
    """The language model is loaded alone, so its layers lose `language_model` from their names."""
    dense, mlp = tiny("qwen3_5_multimodal"), "model.language_model.layers.0.mlp"
    schemes = {f"{mlp}.gate_proj": "W8A16", f"{mlp}.down_proj": "W4A16"}
    save_compressed(dense, schemes, tmp_path, 16)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["targets"].append(r"re:.*0\.mlp\.up_")
    config["quantization_config"]["ignore"].append(f"{mlp}.up_proj")
    (tmp_path / "config.json").write_text(json.dumps(config))
    compress_(dense, schemes, 16)
    model = load(tmp_path, LINEAR)
    assert calls(logits, model)[LINEAR] == 2
    close(logits(model), logits(dense))


def test_transformers_expands_what_the_user_or_the_ops_do_not_want(
    written, logits, close, lines, tmp_path
):
    def as_exponents(found):
        found[key] = (found[key].log2().round() + 127).to(torch.uint8)

    folder, theirs = written("fp8-16")
    wish = FineGrainedFP8Config(dequantize=True)
    for model in load(folder, [OP, LINEAR], quantization_config=wish), load(folder, "rms_norm"):
        assert FP8 not in {weight.dtype for weight in model.parameters()}
        close(logits(model), logits(theirs))
    assert not lines()
    key = "model.layers.1.mlp.experts.2.up_proj.weight_scale_inv"
    rewrite(folder, as_exponents)
    model = load(folder, [OP, LINEAR])
    (line,) = lines()
    assert "experts.2.up_proj: its weight_scale_inv is U8 of shape [1, 2], not floating" in line
    close(logits(model), logits(AutoModelForCausalLM.from_pretrained(folder)))
    assert not hasattr(model.config, "quantization_config")


def test_a_checkpoint_that_cannot_be_right_is_refused(written):
    folder, _ = written("static")
    rewrite(folder, lambda found: found["model.layers.1.mlp.experts.2.up_proj.input_scale"].mul_(2))
    with pytest.raises(ValueError, match=r"layers\.1.*expert 2 has one input_scale for its gate"):
        load(folder)
    rewrite(folder, lambda found: found.pop("model.layers.1.mlp.experts.3.down_proj.weight"))
    with pytest.raises(ValueError, match=r"experts\.3\.down_proj lacks its weight"):
        load(folder)


def test_the_matrices_can_be_read_but_not_written(written, logits, close, tmp_path):
    folder, theirs = written("W4A16_ASYM")
    logits(theirs)
    experts = experts_of(model := load(folder, [OP, LINEAR]))
    assert experts.gate_up_proj.shape == (4, 32, 32)
    assert torch.equal(experts.gate_up_proj[2, 16:], experts_of(theirs)[2]["up_proj"].weight)
    with pytest.raises(RuntimeError, match="can only be read"):
        experts.down_proj.data.zero_()
    experts.down_proj = torch.nn.Parameter(torch.zeros(4, 32, 16))
    for expert in experts_of(theirs):
        expert["down_proj"].weight.data.zero_()
    close(logits(model), logits(theirs))
    with pytest.raises(RuntimeError, match="a dense matrix was assigned"):
        model.save_pretrained(tmp_path / "saved")


@pytest.mark.slow
def test_tune_keeps_the_op_of_quantised_experts(written, tokens, logits, calls, monkeypatch):
    monkeypatch.setattr(tuning, "_speed_up", lambda *_: 0.5)
    pypto_ops.tune(model := load(written("W8A8")[0]), input_ids=tokens)
    assert calls(logits, model).keys() == {OP, LINEAR}


@pytest.mark.parametrize("name", [slow("W4A16"), slow("fp8")])
def test_runs_the_kernels_on_an_npu(name, written, npu, tokens, logits, close):
    model = load(written(name)[0], [OP, LINEAR])
    expected = logits(model)
    model.to(npu)
    assert experts_of(model).down_proj.device.type == "npu"
    with pypto_ops.record() as launched, torch.no_grad():
        close(model(tokens.to(npu)).logits.cpu(), expected)
    assert {(call.op, call.fallback) for call in launched} == {(OP, None), (LINEAR, None)}


@pytest.mark.parametrize(
    "make",
    [
        ao.Int8WeightOnlyConfig,
        slow(functools.partial(ao.Int8WeightOnlyConfig, granularity=ao.PerGroup(8))),
        slow(functools.partial(ao.Int8WeightOnlyConfig, granularity=ao.PerTensor())),
        ao.Int8DynamicActivationInt8WeightConfig,
    ],
    ids=["by-row", "by-group", "by-tensor", "W8A8"],
)
@torch.no_grad()
def test_torchaos_experts(make, tiny, tokens, logits, calls, runs, close):
    model, config = tiny("qwen3_moe"), make(set_inductor_config=False)
    theirs = with_separate_experts(model)
    by_name = ao.FqnToConfig({r"re:.*experts\.(gate_up|down)_proj": config})
    ao.quantize_(model, by_name, filter_fn=None)
    pypto_ops.patch(model, strict=True)
    assert calls(logits, model)[OP] == 1
    cache = model(tokens[:, :-1], use_cache=True).past_key_values
    runs.clear()
    last = model(tokens[:, -1:], past_key_values=cache).logits
    assert runs == [2]
    if make is ao.Int8DynamicActivationInt8WeightConfig:
        ao.quantize_(experts_of(theirs), config)
        assert_experts_round_alike(model, theirs, close)
        return
    gate_up, down = (weight.dequantize() for weight in experts_of(model).parameters())
    for expert, *weights in zip(experts_of(theirs), *gate_up.chunk(2, 1), down, strict=True):
        for layer, weight in zip(expert.values(), weights, strict=True):
            layer.weight.copy_(weight)
    close(logits(model), logits(theirs))
    close(last, logits(theirs)[:, -1:])
