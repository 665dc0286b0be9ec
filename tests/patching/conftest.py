"""Tiny models of every family, and ways to see what they compute and which ops they call."""

import copy
import functools
import inspect
import operator
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import pypto_ops
from pypto_ops.patching import plan
from pypto_ops.patching.transformers.decoding import layer_memos, layer_runs

VOCABULARY = 96
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
DENSE = COMMON | {"intermediate_size": 48}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERTS = EXPERTS | {"shared_expert_intermediate_size": 16}
DELTA = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN4 = DELTA | {"hc_lowrank": 16, "indexer_n_heads": 2, "indexer_head_dim": 64}
DEEPSEEK = {
    "num_key_value_heads": 1,
    "head_dim": 32,
    "partial_rotary_factor": 0.5,
    "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
    "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    "mlp_layer_types": ["moe", "moe"],
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "q_lora_rank": 16,
    "o_groups": 2,
    "o_lora_rank": 16,
    "index_n_heads": 2,
    "index_head_dim": 32,
    "sliding_window": 4,
    "hc_sinkhorn_iters": 4,
    # Low enough that the clamps act.
    "swiglu_limit": 0.5,
}
# Low enough that the cap acts.
CAP = {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 16}
SHARED_KEYS = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
}
FAMILIES = {
    "llama": ("LlamaForCausalLM", DENSE),
    "qwen2": ("Qwen2ForCausalLM", DENSE),
    "qwen3": ("Qwen3ForCausalLM", DENSE),
    "qwen3_moe": ("Qwen3MoeForCausalLM", DENSE | EXPERTS | {"mlp_only_layers": [0]}),
    "qwen3_next": ("Qwen3NextForCausalLM", DENSE | DELTA | SHARED_EXPERTS),
    "qwen3_5": ("Qwen3_5ForCausalLM", DENSE | DELTA),
    "qwen3_5_moe": ("Qwen3_5MoeForCausalLM", COMMON | DELTA | SHARED_EXPERTS),
    "qwen3_5_multimodal": (
        "Qwen3_5ForConditionalGeneration",
        {"text_config": DENSE | DELTA, "vision_config": VISION, "image_token_id": VOCABULARY - 1},
    ),
    "deepseek_v4": ("DeepseekV4ForCausalLM", COMMON | DEEPSEEK),
}
OTHER_MODELS = {
    "mistral": ("MistralForCausalLM", DENSE),
    "mixtral": ("MixtralForCausalLM", DENSE | {"num_local_experts": 4}),
    "qwen2_moe": ("Qwen2MoeForCausalLM", DENSE | SHARED_EXPERTS),
    "gemma3": (
        "Gemma3ForCausalLM",
        DENSE | {"layer_types": ["sliding_attention", "full_attention"]},
    ),
    "gemma": ("GemmaForCausalLM", DENSE),
    "gemma2": ("Gemma2ForCausalLM", DENSE | CAP),
    "gemma4": ("Gemma4ForCausalLM", DENSE | SHARED_KEYS),
    "gpt_oss": ("GptOssForCausalLM", DENSE | {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "granite": ("GraniteForCausalLM", DENSE | {"logits_scaling": 3.0}),
    "cohere": ("CohereForCausalLM", DENSE | {"logit_scale": 0.7}),
    "qwen4": ("Qwen4ForCausalLM", DENSE | QWEN4),
    "qwen4_moe": ("Qwen4MoeForCausalLM", COMMON | QWEN4 | SHARED_EXPERTS),
    "phi": ("PhiForCausalLM", DENSE),
}
LATENT = DENSE | {
    "num_key_value_heads": 4,
    "head_dim": 4,
    "first_k_dense_replace": 2,
    "q_lora_rank": 16,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 12,
}
# With so many heads no two keys score zero, and a tie could fall either way.
INDEXED = LATENT | {"index_topk": 4, "index_n_heads": 32, "index_head_dim": 8}
REUSING = INDEXED | {"indexer_types": ["full", "shared"]}
GLM5_NEXT = REUSING | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "indexed_attention", "indexed_attention"],
    "indexer_types": ["full", "full", "shared"],
    "qk_rope_head_dim": 0,
    "index_kpool": 2,
    "linear_head_dim": 8,
    "linear_num_heads": 2,
    "hc_sinkhorn_iters": 2,
}
OTHER_MODELS |= {
    "deepseek_v2": ("DeepseekV2ForCausalLM", LATENT | {"q_lora_rank": None}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", LATENT),
    "deepseek_v32": ("DeepseekV32ForCausalLM", INDEXED),
    "glm_moe_dsa": ("GlmMoeDsaForCausalLM", REUSING),
    "glm5_next": (
        "Glm5NextForConditionalGeneration",
        {
            "text_config": GLM5_NEXT,
            "vision_config": VISION | {"projection_intermediate_size": 16},
        },
    ),
}


def build(family="qwen3", modelling=transformers, **settings):
    name, defaults = (FAMILIES | OTHER_MODELS)[family]
    cls = getattr(modelling, name)
    torch.manual_seed(0)
    model = cls(cls.config_class(**copy.deepcopy(defaults | settings))).eval()
    with torch.no_grad():
        # Norm weights and biases start as ones or zeros, which would hide a wrong formula.
        for weight in model.parameters():
            if weight.dim() == 1:
                weight.add_(0.2 * torch.randn_like(weight))
    return model


class Calls(TorchDispatchMode):
    """Counts the calls of this library's ops, by name."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "pypto":
            self.counts[func.overloadpacket.__name__.lstrip("_").removesuffix("_forward")] += 1
        return func(*args, **(kwargs or {}))


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def tiny():
    """A function that builds a tiny model, with the same weights every time."""
    return build


# For each call of `pair`, the plans that `patch` made for it and the report that it gave.
READINGS = {}


def patch_as_before(key, patch):
    """Calls `patch`, with the plans that it made for an equal model if they give the same report.

    Reading a model's code is most of a small test's time.
    """
    if key in READINGS:
        plans, expected = READINGS[key]
        plan.forget()
        plan._PLANS.update(plans)
        with mock.patch.object(plan, "forget"):
            if (report := patch()) == expected:
                return report
    report = patch()
    READINGS[key] = dict(plan._PLANS), report
    return report


@pytest.fixture
def pair(request, is_thorough):
    """A function that builds a tiny model twice: stock, and patched. It fails if both are stock."""
    # Such a test may replace some code first, which `patch` must then read.
    reads_anew = is_thorough or "monkeypatch" in inspect.signature(request.function).parameters

    def make(family="qwen3", ops=None, fused_loss=False, **settings):
        stock = build(family, **settings)
        patched = copy.deepcopy(stock)
        patch = functools.partial(pypto_ops.patch, patched, ops, fused_loss=fused_loss)
        report = (
            patch()
            if reads_anew
            else patch_as_before(repr((family, ops, fused_loss, settings)), patch)
        )
        # Two stock models would agree in every comparison. With no ops, only packing is patched.
        classes = (map(type, model.modules()) for model in (stock, patched))
        if all(map(operator.is_, *classes)) or not (ops == [] or report.patched):
            pytest.fail(f"patch did nothing to {family}:\n{report}")
        return stock, patched

    return make


@pytest.fixture
def tokens():
    return torch.randint(1, VOCABULARY - 1, (2, 9), generator=torch.Generator().manual_seed(1))


@pytest.fixture
def padded(tokens):
    """A batch whose second row is padded on the left."""
    mask = torch.ones_like(tokens)
    mask[1, :3] = 0
    return {"input_ids": tokens * mask, "attention_mask": mask}


@pytest.fixture
def logits(tokens):
    """A function that runs a model on `tokens`."""
    return torch.no_grad()(lambda model, **inputs: model(tokens, **inputs).logits)


@pytest.fixture
def decode(padded):
    """A function that runs a padded prompt, and returns one that runs the next token."""

    @torch.no_grad()
    def start(model):
        cache = model(**padded, use_cache=True).past_key_values
        mask = torch.nn.functional.pad(padded["attention_mask"], (0, 1), value=1)
        token = padded["input_ids"][:, -1:]
        return torch.no_grad()(
            lambda: model(token, attention_mask=mask, past_key_values=copy.deepcopy(cache)).logits
        )

    return start


@pytest.fixture
def calls():
    """A function that runs another, and returns how often that called each op."""

    def count(function, *args, **kwargs):
        with Calls() as mode:
            function(*args, **kwargs)
        return mode.counts

    return count


@pytest.fixture
def runs(monkeypatch):
    """A list that gets the number of layers in each call of `decoder_layers`, from any thread.

    A call that stops before its layer's MLP counts a half.
    """
    found, call = [], layer_runs._OP

    def counted(x, weights, names, *args, **kwargs):
        out = call(x, weights, names, *args, **kwargs)
        found.append(sum(1 if "mlp_norm_weight" in each else 0.5 for each in names.split(";")))
        return out

    monkeypatch.setattr(layer_runs, "_OP", counted)
    return found


@pytest.fixture
def snapshots(monkeypatch):
    """A list that gets an item each time that a decoder layer is looked at anew."""
    found, take = [], layer_memos.Snapshot
    monkeypatch.setattr(layer_memos, "Snapshot", lambda *args: found.append(1) or take(*args))
    return found


@pytest.fixture
def close():
    """Compares fp32 results that differ only in the order of their sums."""
    return functools.partial(torch.testing.assert_close, rtol=1e-4, atol=2e-5)


@pytest.fixture
def step():
    """A function that returns the loss and every gradient of one training step."""

    def run(model, input_ids, **inputs):
        model.train().zero_grad()
        loss = model(input_ids=input_ids, **{"labels": input_ids, "use_cache": False} | inputs).loss
        loss.backward()
        named = model.named_parameters()
        return {"loss": loss} | {name: p.grad for name, p in named if p.grad is not None}

    return run


@pytest.fixture
def loss_drop(step, tokens):
    """A function that trains a model for five steps under autocast, and returns the loss's fall."""

    def train(model):
        optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
        losses = []
        for _ in range(5):
            with torch.autocast("cpu", torch.bfloat16):
                losses.append(step(model, tokens)["loss"].item())
            optimiser.step()
        return losses[0] - losses[-1]

    return train


@pytest.fixture
def compiler():
    """A backend that keeps its graphs, as they are once dead code has gone."""
    graphs = []

    def backend(module, inputs):
        graphs.append(copy.deepcopy(module.graph))
        graphs[-1].eliminate_dead_code()
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    torch.compiler.reset()
    # The kernels package sets a global in each attention layer.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        yield backend, graphs
    torch.compiler.reset()
