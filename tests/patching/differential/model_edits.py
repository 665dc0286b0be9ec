"""Edits of a model's weights, attributes and children, by hand or through a library."""

import copy

import peft
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from .scene import Void, bent, edit


def _weighted(scene):
    part = scene.part("linear", "norm", "convolution", "router", "experts", "mixer")
    return part, scene.choose(name for name, _ in part.named_parameters(recurse=False))


class Bent(nn.Module):
    def forward(self, x):
        return bent(x)


@edit()
def parametrisation(scene):
    parametrize.register_parametrization(*_weighted(scene), Bent())


@edit()
def parametrisation_removed(scene):
    part, name = _weighted(scene)
    parametrize.register_parametrization(part, name, Bent())
    parametrize.remove_parametrizations(part, name)


@edit()
def weight_norm(scene):
    part = parametrizations.weight_norm(scene.part("linear"))
    part.parametrizations.weight.original0.data.mul_(0.5)


@edit(tags="rows")
def spectral_norm(scene):
    nn.utils.spectral_norm(scene.part("linear"), n_power_iterations=20).train()


@edit()
def pruning(scene):
    part, name = _weighted(scene)
    prune.random_unstructured(part, name, 0.4)
    if scene.flip():
        prune.remove(part, name)


@edit()
def tied_weights(scene):
    part = scene.part("linear", "norm")
    others = (p for p in scene.base.parameters() if p is not part.weight)
    part.weight = scene.choose(p for p in others if p.shape == part.weight.shape)


@edit()
def new_parameter(scene):
    part, name = _weighted(scene)
    setattr(part, name, nn.Parameter(bent(getattr(part, name).detach())))


@edit()
def new_data_with_other_strides(scene):
    weight = getattr(*_weighted(scene))
    weight.data = torch.stack([bent(weight.data)] * 2, -1)[..., 1]


@edit()
def weight_as_a_tensor_or_a_buffer(scene):
    part, name = _weighted(scene)
    value = bent(getattr(part, name).detach())
    delattr(part, name)
    part.register_buffer(name, value) if scene.flip() else setattr(part, name, value)


@edit()
def weight_that_broadcasts(scene):
    scene.part("norm").weight = nn.Parameter(torch.full(scene.choose([(), (1,), (1, 1)]), 0.5))


class Halving(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            out = func(*args, **(kwargs or {}))
        if func.__name__ == "detach":
            return out.as_subclass(cls)
        return out * 0.5 if func.__name__ in ("linear", "mul", "float") else out


@edit()
def weight_of_a_tensor_subclass(scene):
    part = scene.part("linear", "norm")
    part.weight = nn.Parameter(part.weight.detach().as_subclass(Halving))


@edit()
def loaded_state(scene):
    part = scene.part("layer")
    state = {name: bent(x) for name, x in part.state_dict().items()}
    part.load_state_dict(state, assign=scene.flip())


@edit()
def added_bias(scene):
    part = scene.part("linear", "convolution")
    part.bias = nn.Parameter(torch.randn(part.weight.shape[0]))


@edit()
def frozen_part(scene):
    scene.part().requires_grad_(False)


@edit()
def chosen_by_class(scene):
    name, part = scene.named("linear", "norm", "mlp", "layer", "attention")
    cls = type(part) if scene.flip() else type(scene.original.get_submodule(name))
    matches = isinstance if scene.flip() else lambda m, cls: type(m) == cls  # noqa: E721
    for module in (module for module in scene.base.modules() if matches(module, cls)):
        for weight in module.parameters():
            weight.data.mul_(0.8)


@edit()
def new_instance_of_its_type(scene):
    name, part = scene.named("norm")
    scene.swap(name, type(part)(part.weight.shape[0]))


@edit()
def epsilon(scene):
    part = scene.part("norm")
    name = scene.choose(name for name in vars(part) if "eps" in name)
    setattr(part, name, scene.choose([0.3, 1, torch.tensor(0.3)]))


@edit("attention")
def attention_scale(scene):
    scene.part("attention").scaling = 0.6


@edit("attention", "rows")
def attention_that_is_not_causal(scene):
    for part in scene.every("attention") if scene.flip() else [scene.part("attention")]:
        part.is_causal = False


@edit("keys", "rows")
def config_that_is_not_causal(scene):
    scene.base.config.get_text_config().is_causal = False


@edit("keys", "rows")
def attention_dropout(scene):
    scene.part("attention").attention_dropout = 0.3


@edit("keys")
def window(scene):
    scene.base.config.get_text_config().sliding_window = 3


@edit("transformers attention", "neutral")
def eager_attention(scene):
    scene.base.set_attn_implementation("eager")


@edit("experts", "neutral")
def experts_implementation(scene):
    scene.base.set_experts_implementation(scene.choose(["eager", "batched_mm", "grouped_mm"]))


@edit("router")
def routing(scene):
    part = scene.part("router")
    if scene.flip():
        part.top_k = scene.choose([1, 3])
    else:
        part.norm_topk_prob = not getattr(part, "norm_topk_prob", False)


@edit(tags="rows")
def any_setting(scene):
    part = scene.part("mixer", "router", "experts", "mlp", "attention", "rotary", "layer")
    settings = {k: v for k, v in vars(part).items() if k[0] != "_" and k != "training"}
    name = scene.choose(k for k, v in settings.items() if type(v) in (float, bool) or v == "silu")
    scene.log.append(name)
    old = settings[name]
    setattr(
        part, name, "gelu" if old == "silu" else not old if type(old) is bool else old / 2 + 0.1
    )


@edit("rotary")
def rope_frequencies(scene):
    for buffer in scene.part("rotary").buffers():
        buffer.mul_(0.5)


@edit("activation")
def another_activation(scene):
    options = nn.GELU(), nn.GELU("tanh"), nn.ReLU(), nn.SiLU(inplace=True), nn.Identity()
    scene.swap(scene.named("activation")[0], scene.choose(options))


@edit("activation")
def activation_as_a_function(scene):
    parent, _, name = scene.named("activation")[0].rpartition(".")
    delattr(parent := scene.base.get_submodule(parent), name)
    setattr(parent, name, scene.choose([torch.tanh, nn.functional.gelu]))


@edit()
def another_norm(scene):
    name, part = scene.named("norm")
    size = part.weight.shape
    options = nn.LayerNorm(size), nn.RMSNorm(size), nn.RMSNorm(size, 0.1, False), nn.Identity()
    scene.swap(name, scene.choose(options))


@edit()
def linear_in_a_sequence(scene):
    name, part = scene.named("linear")
    scene.swap(name, nn.Sequential(part, nn.Tanh()))


@edit()
def exchanged_children(scene):
    name, part = scene.named("norm", "linear", "mlp")
    others = dict(scene.base.named_modules())
    other = scene.choose(k for k, m in others.items() if m is not part and repr(m) == repr(part))
    scene.log.append(other)
    scene.swap(name, others[other])
    if scene.flip():
        scene.swap(other, part)


@edit()
def copied_child(scene):
    name, part = scene.named("norm", "linear", "mlp", "layer")
    scene.swap(name, part := copy.deepcopy(part))
    for weight in part.parameters():
        weight.data.mul_(0.8)


@edit()
def unpatched_child(scene):
    name, _ = scene.named("norm", "linear", "mlp", "layer", "attention", "mixer")
    scene.swap(name, part := copy.deepcopy(scene.original.get_submodule(name)))
    for weight in part.parameters():
        weight.data.mul_(0.8)


@edit()
def deleted_layer(scene):
    layers = scene.base.get_submodule(scene.named("layer")[0].rpartition(".")[0])
    if len(layers) < 2:
        raise Void
    del layers[-1]


@edit("transformers")
def resized_vocabulary(scene):
    scene.base.resize_token_embeddings(104, mean_resizing=False)


@edit()
def double_precision(scene):
    scene.base.double()


@edit(tags="coarse")
def half_precision(scene):
    scene.base.to(scene.choose([torch.bfloat16, torch.float16]))


@edit(tags="coarse rows")
def quantize_dynamic(scene):
    torch.ao.quantization.quantize_dynamic(scene.base, {nn.Linear}, inplace=True)


@edit()
def torchao_weights(scene):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(scene.base if scene.flip() else scene.part("layer"), Int8WeightOnlyConfig())


@edit(tags="coarse")
def torchao_activations(scene):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(scene.base, Int8DynamicActivationInt8WeightConfig())


def _adapt(scene, config, **options):
    targets = [scene.named("linear")[0].rpartition(".")[2] for _ in range(3)]
    scene.model = peft.get_peft_model(scene.model, config(target_modules=targets, **options))


@edit()
def lora(scene):
    _adapt(scene, peft.LoraConfig, r=2, init_lora_weights=False)


@edit()
def dora(scene):
    _adapt(scene, peft.LoraConfig, r=2, init_lora_weights=False, use_dora=True)


@edit()
def merged_lora(scene):
    lora(scene)
    if scene.flip():
        scene.model.merge_adapter()
    else:
        scene.model = scene.model.merge_and_unload()


@edit(tags="neutral")
def disabled_lora(scene):
    lora(scene)
    scene.model.base_model.disable_adapter_layers()


@edit()
def lora_with_saved_modules(scene):
    saved = [scene.named("norm")[0]]
    _adapt(scene, peft.LoraConfig, r=2, init_lora_weights=False, modules_to_save=saved)


@edit()
def ia3(scene):
    _adapt(scene, peft.IA3Config, feedforward_modules=[], init_ia3_weights=False)
