"""Small language models in the styles that people write by hand."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import ACT2FN

from ..conftest import VOCABULARY

WIDTH = 32
EPS = 1e-6
ACTIVATIONS = {"silu": F.silu}


def norm(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def rotate_half(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def gated(gate, up, *, scale=1.0):
    return F.silu(gate) * up * scale


def closure_norm(eps, root):
    def forward(self, x):
        return self.weight * (x * root(x.pow(2).mean(-1, keepdim=True) + eps))

    return forward


class RMSNorm(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), 1e-6

    def _norm(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        output = self._norm(x.float()).type_as(x)
        return output * self.weight


class GlobalRMSNorm(RMSNorm):
    def forward(self, x):
        variance = x.pow(2).mean(-1, keepdim=True)
        return self.weight * (x * (variance + EPS) ** -0.5)


class ClosureRMSNorm(RMSNorm):
    forward = closure_norm(1e-6, torch.rsqrt)


class HelperRMSNorm(RMSNorm):
    def forward(self, x):
        return norm(x) * self.weight


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(WIDTH, 48), nn.Linear(WIDTH, 48, bias=False)
        self.down_proj, self.act_fn = nn.Linear(48, WIDTH), nn.SiLU()

    def forward(self, x):
        gate = self.gate_proj(x)
        active = self.act_fn(gate)
        up = self.up_proj(x)
        return self.down_proj(active * up)


class LookupMLP(MLP):
    def forward(self, x):
        hidden = ACT2FN["silu"](self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(hidden + ACTIVATIONS["silu"](self.gate_proj(x)) * self.up_proj(x))


class HelperMLP(MLP):
    def forward(self, x):
        return self.down_proj(gated(self.gate_proj(x), self.up_proj(x)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.o_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.q_norm, self.k_norm = RMSNorm(16), RMSNorm(16)
        self.is_causal, self.scaling = True, 0.25

    def forward(self, x, cos, sin):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).unbind(2)
        q = self.q_norm(q).transpose(1, 2)
        k = self.k_norm(k).transpose(1, 2)
        q = q * cos + rotate_half(q) * sin
        k = k * cos + rotate_half(k) * sin
        out = F.scaled_dot_product_attention(
            q, k, v.transpose(1, 2), is_causal=self.is_causal, scale=self.scaling
        )
        return self.o_proj(out.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """It also returns the sum that its second norm takes."""

    def __init__(self, first, second, mlp):
        super().__init__()
        self.input_layernorm, self.self_attn = first, Attention()
        self.post_attention_layernorm, self.mlp = second, mlp

    def forward(self, x, cos, sin):
        y = self.self_attn(self.input_layernorm(x), cos, sin)
        h = x + y
        return h + self.mlp(self.post_attention_layernorm(h)), h


class Model(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.embed, self.layers = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList(blocks)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in blocks)
        self.tail = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, input_ids, labels=None, **unused):
        angles = torch.arange(input_ids.shape[1])[:, None] * 0.6 ** torch.arange(8).repeat(2)
        x, sums = self.embed(input_ids), []
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x, h = layer(x, cos, sin)
            sums.append(h)
        # This `norm` is not the file's.
        x = x + sum([norm(h) for norm, h in zip(self.norms, sums, strict=False)])
        logits = self.lm_head(self.tail(x))
        if labels is None:
            return SimpleNamespace(logits=logits, loss=None)
        return SimpleNamespace(logits=logits, loss=F.cross_entropy(logits.mT, labels))


def with_methods():
    return Model(
        Block(RMSNorm(), RMSNorm(), MLP()), Block(nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH), MLP())
    )


def with_helpers():
    return Model(
        Block(GlobalRMSNorm(), ClosureRMSNorm(), LookupMLP()),
        Block(ClosureRMSNorm(), HelperRMSNorm(), HelperMLP()),
    )
