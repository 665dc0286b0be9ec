"""Plain PyTorch formulas, as people write them."""

import torch
import torch.nn.functional as F
import transformers


def sinkhorn(x, rounds=3, eps=1e-6):
    c = torch.softmax(x, dim=-1) + eps
    c = c / (c.sum(dim=-2, keepdim=True) + eps)
    for _ in range(rounds - 1):
        c = c / (c.sum(dim=-1, keepdim=True) + eps)
        c = c / (c.sum(dim=-2, keepdim=True) + eps)
    return c


def normed(x, eps=1e-6):
    wide = x.to(torch.float32)
    return wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)


def rms_norm(x, weight, eps=1e-6):
    return weight * normed(x, eps).to(x.dtype)


def rope(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


def swiglu(gate, up):
    return F.silu(gate) * up


TINY = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "initializer_range": 0.2,
}


def tiny(family, **config):
    cls = getattr(transformers, f"{family}ForCausalLM")
    return cls(cls.config_class(**TINY | config))
