"""transformers' experts and routers run on our ops where their maths is ours, and only there."""

import copy
import importlib
import pickle

import peft
import pytest
import torch
import transformers
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import pypto_ops

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 16,
    "moe_intermediate_size": 16,
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "moe_num_experts": 8,
    "num_experts_per_tok": 2,
    "swiglu_limit": 0.5,
}


def layer(folder, name, config, *args, **settings):
    module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    config = getattr(transformers, config)()
    for key, value in (SIZES | settings).items():
        setattr(config, key, value)
    result = getattr(module, name)(config, *args)
    for tensor in result.state_dict().values():
        tensor.normal_(0, 0.3)
    return result


def qwen(**settings):
    return layer("qwen3_moe", "Qwen3MoeExperts", "Qwen3MoeConfig", **settings)


def bailing(**settings):
    return layer("bailing_hybrid", "BailingHybridExperts", "BailingHybridConfig", 0, **settings)


def inputs():
    return torch.randn(3, 32), torch.tensor([[0, 1], [1, 7], [3, 0]]), torch.rand(3, 2)


def reason(report, op="moe_experts"):
    (entry,) = (e for e in (*report.patched, *report.skipped) if e.op == op)
    return entry.reason


@pytest.mark.parametrize(
    "names",
    [
        ("mixtral", "MixtralExperts", "MixtralConfig"),
        ("deepseek_v4", "DeepseekV4Experts", "DeepseekV4Config"),  # clamped
        ("gemma4", "Gemma4TextExperts", "Gemma4TextConfig"),  # GELU
        ("aria", "AriaExperts", "AriaTextConfig"),  # transposed
        ("lfm2_moe", "Lfm2MoeExperts", "Lfm2MoeConfig"),  # a function for an activation
        ("gpt_oss", "GptOssExperts", "GptOssConfig"),  # interleaved, transposed, with biases
        ("openai_privacy_filter", "OpenAIPrivacyFilterExperts", "OpenAIPrivacyFilterConfig"),
        ("minimax_m3_vl", "MiniMaxM3VLExperts", "MiniMaxM3VLTextConfig"),  # only gpt-oss's gate
    ],
    ids=lambda names: names[0],
)
def test_experts_with_our_maths(names, calls, close):
    stock, args = layer(*names), inputs()
    patched = copy.deepcopy(stock)
    pypto_ops.patch(patched, strict=True)
    assert calls(patched, *args) == {"moe_experts": 1}
    results = [(m(*args), list(m.parameters())) for m in (patched, stock)]
    close(*((out, torch.autograd.grad(out.square().sum(), weights)) for out, weights in results))


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: layer("nemotron_h", "NemotronHExperts", "NemotronHConfig"), "no gate"),
        (lambda: qwen(hidden_act="gelu"), "activation"),
        # It clamps after the activation, which only a smaller limit would show.
        (lambda: bailing(swiglu_limits=[30.0]), "activation"),
        (lambda: qwen(hidden_act="quick_gelu"), "activation"),
    ],
)
def test_experts_with_other_maths(make, why, calls, close):
    experts, args = make(), inputs()
    expected = experts(*args)
    assert why in reason(pypto_ops.patch(experts))
    assert "moe_experts" not in calls(experts, *args)
    close(experts(*args), expected)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda m: setattr(m, "act_fn", torch.nn.ReLU()), "act_fn was replaced"),
        (lambda m: m.act_fn.register_forward_hook(lambda *a: 2 * a[2]), "act_fn has hooks"),
        (lambda m: setattr(m, "_apply_gate", lambda x: x[:, :16]), "_apply_gate was replaced"),
        (
            lambda m: setattr(m, "has_gate", False) or setattr(m, "up_proj", m.down_proj.mT),
            "no gate",
        ),
        (lambda m: setattr(m.config, "_experts_implementation", "own"), "'own' form"),
    ],
)
def test_a_change_after_patching_is_followed(change, why, calls, close, monkeypatch):
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._local_mapping, "own", lambda self, x, *_: -x)
    stock, args = qwen(_experts_implementation="grouped_mm"), inputs()
    patched = copy.deepcopy(stock)
    pypto_ops.patch(patched)
    change(stock), change(patched)
    assert "moe_experts" not in calls(patched, *args)
    assert why in reason(pypto_ops.report(patched))
    close(patched(*args), stock(*args))


def test_a_gates_settings_are_read_at_each_call(calls, close):
    stock, args = layer("gpt_oss", "GptOssExperts", "GptOssConfig"), inputs()
    pypto_ops.patch(patched := copy.deepcopy(stock))
    for alpha, limit, count in (0.5, 0.1, 1), (3, 1e6, 1), (-1.0, 7.0, 0):
        for each in stock, patched:
            each.alpha, each.limit = alpha, limit
        assert calls(patched, *args)["moe_experts"] == count
        close(patched(*args), stock(*args))
    named = {"router_indices": args[1], "routing_weights": args[2]}
    close(patched(args[0], **named), stock(*args))


def test_only_this_instance_and_only_until_unpatched(calls):
    patched, args = qwen(), inputs()
    other = type(patched)(patched.config)
    pypto_ops.patch(patched)
    named = dict(zip(("hidden_states", "top_k_index", "top_k_weights"), args, strict=True))
    assert calls(pickle.loads(pickle.dumps(patched)), **named) == {"moe_experts": 1}
    assert not calls(other, *args)
    pypto_ops.unpatch(patched)
    assert not calls(patched, *args)


def test_autocast_leaves_the_matrices_as_the_default_form_does(close, largest_allocation):
    experts, (x, *rest) = qwen(_experts_implementation="grouped_mm"), inputs()
    with torch.autocast("cpu"):
        expected = experts(x.bfloat16(), *rest)
        pypto_ops.patch(experts)
        assert largest_allocation(lambda: experts(x, *rest)) < experts.down_proj.nbytes // 2
        torch.testing.assert_close(experts(x.bfloat16(), *rest), expected)


GROUPS = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "routed_scaling_factor": 2.5}
V2 = "deepseek_v2", "DeepseekV2TopkRouter", "DeepseekV2Config"
V3 = "deepseek_v3", "DeepseekV3TopkRouter", "DeepseekV3Config"


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (("qwen3_moe", "Qwen3MoeTopKRouter", "Qwen3MoeConfig"), {"norm_topk_prob": False}),
        (("olmoe", "OlmoeTopKRouter", "OlmoeConfig"), {"norm_topk_prob": True}),
        (("qwen3_5_moe", "Qwen3_5MoeTopKRouter", "Qwen3_5MoeTextConfig"), {}),
        (("mixtral", "MixtralTopKRouter", "MixtralConfig"), {}),
        (("glm4_moe", "Glm4MoeTopkRouter", "Glm4MoeConfig"), {"routed_scaling_factor": 2.5}),
        (("gpt_oss", "GptOssTopKRouter", "GptOssConfig"), {}),
        (
            ("openai_privacy_filter", "OpenAIPrivacyFilterTopKRouter", "OpenAIPrivacyFilterConfig"),
            {},
        ),
        (V3, GROUPS),
        (V3, GROUPS | {"norm_topk_prob": False, "n_group": 2, "topk_group": 1}),
        (V2, GROUPS | {"topk_method": "group_limited_greedy"}),
        (V2, GROUPS | {"topk_method": "greedy"}),
        (("minicpm5_moe", "MiniCPM5MoeTopkRouter", "MiniCPM5MoeConfig"), GROUPS),
        (("beam", "BeamTopKRouter", "BeamConfig"), GROUPS),
        (("mistral4", "Mistral4TopkRouter", "Mistral4Config"), GROUPS),
        (("mistral_large4", "MistralLarge4TextTopkRouter", "MistralLarge4TextConfig"), GROUPS),
    ],
    ids=lambda names: names[0] if isinstance(names, tuple) else "",
)
def test_routers(names, settings, calls, close):
    def dense(router):
        logits, weights, experts = router(x)
        weights = weights.new_zeros(logits.shape).scatter(-1, experts, weights)
        return logits, weights, torch.autograd.grad(weights.square().sum(), (x, router.weight))

    def dtypes(router):
        with torch.autocast("cpu"):
            lowered = router(x)
        return [each.dtype for each in (*lowered, *router.bfloat16()(x.bfloat16()))]

    stock, x = layer(*names, **settings), torch.randn(40, 32, requires_grad=True)
    patched = copy.deepcopy(stock)
    pypto_ops.patch(patched, strict=True)
    assert calls(patched, x) == {"linear": 1, "moe_route": 1}
    close(dense(patched), dense(stock))
    close(*(each(x.view(8, 5, 32))[1].sort().values for each in (patched, stock)))
    assert dtypes(patched) == dtypes(stock)


def test_a_router_that_must_choose_outside_its_groups_is_left_alone(calls):
    router = layer(*V3, **GROUPS | {"topk_group": 1})
    assert "too few experts" in reason(pypto_ops.patch(router), "moe_route")
    assert "moe_route" not in calls(router, torch.randn(3, 32))


MODELS = {
    "gpt_oss": {"num_local_experts": 4, "swiglu_limit": 0.5},
    "deepseek_v3": GROUPS
    | {"first_k_dense_replace": 1, "n_routed_experts": 8, "moe_intermediate_size": 16},
}


@pytest.mark.parametrize("family", MODELS)
def test_a_model_generates_and_trains(family, tiny, padded, step, calls, close):
    stock = tiny(family, **MODELS[family])
    for name, bias in stock.state_dict().items():
        if name.endswith("_bias"):
            bias.normal_(0, 0.3)
    pypto_ops.patch(patched := copy.deepcopy(stock))
    options = padded | {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    close(patched.generate(**options).logits, stock.generate(**options).logits)
    assert {"moe_experts", "moe_route"} <= calls(patched.generate, **options).keys()
    close(step(patched, **padded), step(stock, **padded))
    backward = "moe_experts_bias_backward" if family == "gpt_oss" else "moe_experts_backward"
    assert {backward, "moe_route_backward"} <= calls(step, patched, **padded).keys()


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_loaded_model_trains_lora_on_its_experts(
    family, tiny, tokens, step, calls, close, tmp_path
):
    tiny(family, **MODELS.get(family, {})).save_pretrained(tmp_path)
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_router_logits=True)
    stock = peft.get_peft_model(base, config)
    patched = copy.deepcopy(stock)
    pypto_ops.patch(patched)
    close(step(patched, tokens), step(stock, tokens))
    assert {"moe_experts_backward", "moe_route_backward"} <= calls(step, patched, tokens).keys()
