"""Plain PyTorch formulas, as people write them."""

import torch
import torch.nn.functional as F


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
