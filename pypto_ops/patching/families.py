"""Which ops each model family's layers can use."""

from typing import NamedTuple

from torch import nn

# A class's name without its family's prefix, and its ops. A fused form comes before its parts,
# which then serve the calls that it declines.
_Table = dict[str, tuple[str, ...]]

_LLAMA: _Table = {
    "RMSNorm": ("rms_norm",),
    "MLP": ("swiglu",),
    "Attention": ("rope", "attention"),
    "DecoderLayer": ("add_rms_norm",),
}
_QWEN3: _Table = _LLAMA | {
    "Attention": ("qk_norm_rope", "rope", "attention"),
    "Experts": ("swiglu",),
}
_QWEN3_NEXT: _Table = _QWEN3 | {
    "RMSNormGated": ("gated_rms_norm",),
    "GatedDeltaNet": ("gated_delta_rule", "causal_conv1d"),
}
_DEEPSEEK_V4: _Table = _LLAMA | {
    "UnweightedRMSNorm": ("rms_norm",),
    "Experts": ("swiglu",),
    "Compressor": ("rope",),
    "CSACompressor": ("rope",),
    "HCACompressor": ("rope",),
    "Indexer": ("rope",),
    "HyperConnection": ("mhc_pre",),
    "DecoderLayer": ("mhc_post",),
}

# transformers' package for the family, its classes' prefix, and its table.
_FAMILIES = (
    ("llama", "Llama", _LLAMA),
    ("qwen2", "Qwen2", _LLAMA),
    ("qwen3", "Qwen3", _QWEN3),
    ("qwen3_moe", "Qwen3Moe", _QWEN3),
    ("qwen3_next", "Qwen3Next", _QWEN3_NEXT),
    ("qwen3_5", "Qwen3_5", _QWEN3_NEXT),
    ("qwen3_5_moe", "Qwen3_5Moe", _QWEN3_NEXT),
    ("deepseek_v4", "DeepseekV4", _DEEPSEEK_V4),
)


class Role(NamedTuple):
    """A class's place in its family."""

    prefix: str
    ops: tuple[str, ...]


_ROLES = {
    (f"transformers.models.{package}.modeling_{package}", prefix + name): Role(prefix, ops)
    for package, prefix, table in _FAMILIES
    for name, ops in table.items()
} | {(nn.Linear.__module__, "Linear"): Role("", ("linear",))}


def declared_class(cls: type[nn.Module]) -> type[nn.Module]:
    """Return `cls`, or the class from which FSDP2 derived it, which changes no formula."""
    is_sharded = any(base.__name__ == "FSDPModule" for base in cls.__bases__)
    return cls.__bases__[-1] if is_sharded else cls


def role_of(cls: type) -> Role | None:
    """Return the role of exactly this class; a subclass has none."""
    return _ROLES.get((cls.__module__, cls.__qualname__))


def ops_by_resemblance(cls: type) -> tuple[str, ...]:
    """Return the ops that a user may expect a class without a role to get, for the report."""
    for base in cls.__mro__:
        if role := role_of(base):
            return role.ops
    if "Linear" in cls.__name__ and "Attention" not in cls.__name__:
        return ("linear",)
    return next((ops for name, ops in _LLAMA.items() if cls.__name__.endswith(name)), ())
