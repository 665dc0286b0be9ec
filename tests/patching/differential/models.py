"""The models that a draw chooses from, and the roles by which an edit finds their parts."""

import copy
import functools
import re

import torch
import transformers

from ..conftest import DENSE, FAMILIES, VOCABULARY, build
from . import handwritten


def _shaken(make):
    torch.manual_seed(0)
    model = make().eval()
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.dim() == 1):
            weight.add_(0.2 * torch.randn_like(weight))
    return model


def _other(name, **settings):
    def make():
        cls = getattr(transformers, name)
        return cls(cls.config_class(**settings))

    return functools.partial(_shaken, make)


_SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
_SMALL |= {"initializer_range": 0.15, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
MODELS = {family: functools.partial(build, family) for family in FAMILIES} | {
    "mistral": functools.partial(build, "mistral", sliding_window=6),
    "gemma3": functools.partial(build, "gemma3", sliding_window=6),
    "bidirectional_gemma": _other("GemmaForCausalLM", **DENSE, use_bidirectional_attention=True),
    "mamba2": _other(
        "Mamba2ForCausalLM", **_SMALL, num_heads=4, head_dim=16, n_groups=1, state_size=8,
        chunk_size=8,
    ),
    "gpt2": _other("GPT2LMHeadModel", **_SMALL, num_attention_heads=4, max_position_embeddings=128),
    "bert": _other("BertForMaskedLM", **_SMALL, num_attention_heads=4, intermediate_size=48),
    "own_methods": functools.partial(_shaken, handwritten.with_methods),
    "own_helpers": functools.partial(_shaken, handwritten.with_helpers),
}  # fmt: skip

# Patterns for the names of classes, which `patch` does not change.
ROLES = {
    "linear": "(^|Parametrized)Linear$",
    "norm": "Norm(Gated)?$",
    "mlp": "MLP$",
    "activation": "Activation$|^SiLU$|GELU",
    "attention": "Attention$",
    "layer": "DecoderLayer$|(^|GPT2|Mamba2)Block$|BertLayer$",
    "rotary": "RotaryEmbedding$",
    "experts": "Experts$",
    "router": "Router$",
    "mixer": "GatedDeltaNet$|Mixer$|HyperConnection$",
    "convolution": "Conv1d$",
}


def parts(model, role):
    """Return the modules that have this role, by name. No call here has an image."""
    return {
        name: module
        for name, module in model.named_modules()
        if re.search(ROLES[role], type(module).__name__) and not re.search("visual|lora_[AB]", name)
    }


@functools.cache
def template(name):
    return MODELS[name]()


def fresh(name):
    return copy.deepcopy(template(name))


@functools.cache
def traits(name):
    """Return the roles that a model has, and the other words that edits and calls may ask for."""
    model = template(name)
    is_transformers = isinstance(model, transformers.PreTrainedModel)
    is_decoder = is_transformers and name not in ("bert", "bidirectional_gemma")
    facts = {
        "transformers": is_transformers,
        "handwritten": not is_transformers,
        "helpers": name == "own_helpers",
        "decoder": is_decoder,
        "keys": is_decoder and name != "mamba2",
        "pages": name in ("llama", "qwen2", "qwen3", "qwen3_moe", "mistral"),
    }
    return {role for role in ROLES if parts(model, role)} | {x for x in facts if facts[x]}
