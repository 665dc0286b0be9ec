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
        (lambda: layer("gpt_oss", "GptOssExperts", "GptOssConfig"), "biases"),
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
        (lambda m: setattr(m, "_is_expert_parallel", True), "spread over ranks"),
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


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (("qwen3_moe", "Qwen3MoeTopKRouter", "Qwen3MoeConfig"), {"norm_topk_prob": False}),
        (("olmoe", "OlmoeTopKRouter", "OlmoeConfig"), {"norm_topk_prob": True}),
        (("qwen3_5_moe", "Qwen3_5MoeTopKRouter", "Qwen3_5MoeTextConfig"), {}),
        (("mixtral", "MixtralTopKRouter", "MixtralConfig"), {}),
        (("glm4_moe", "Glm4MoeTopkRouter", "Glm4MoeConfig"), {"routed_scaling_factor": 2.5}),
    ],
    ids=lambda names: names[0] if isinstance(names, tuple) else "",
)
def test_routers(names, settings, calls, close):
    def dense(router, x):
        logits, weights, experts = router(x)
        return logits, weights.new_zeros(logits.shape).scatter(-1, experts, weights)

    stock, x = layer(*names, **settings), torch.randn(2, 5, 32)
    patched = copy.deepcopy(stock)
    pypto_ops.patch(patched, strict=True)
    assert calls(patched, x) == {"linear": 1, "moe_route": 1}
    close(dense(patched, x), dense(stock, x))
    dtypes = [[t.dtype for t in router.bfloat16()(x.bfloat16())] for router in (patched, stock)]
    assert dtypes[0] == dtypes[1]


def test_a_router_that_chooses_groups_is_left_alone(calls):
    router = layer("glm4_moe", "Glm4MoeTopkRouter", "Glm4MoeConfig", n_group=2, topk_group=1)
    pypto_ops.patch(router)
    assert "moe_route" not in calls(router, torch.randn(3, 32))


def test_a_loaded_model_trains_lora_on_its_experts(tiny, tokens, step, calls, close, tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path)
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
