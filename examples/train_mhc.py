"""Trains a small transformer with hyper-connections, on the fused ops and in plain PyTorch.

Both start from the same weights and see the same batches: random tokens that repeat, so that the
loss falls only as attention learns to look back.
"""

import argparse
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pypto_ops.nn import HyperConnection

VOCABULARY, LENGTH, PERIOD, BATCH = 16, 24, 6, 16
HIDDEN, HEADS, LAYERS, STREAMS = 64, 4, 2, 4


class PlainHyperConnection(HyperConnection):
    """The same parameters and maths, without the ops."""

    def forward(self, streams: Tensor) -> Tensor:
        n, flat = self.num_streams, streams.flatten(-2)
        projected = F.rms_norm(flat, flat.shape[-1:], eps=self.norm_eps) @ self.weight.T
        parts = zip(projected.split([n, n, n * n], -1), self.bias.split([n, n, n * n]), strict=True)
        pre, post, comb = (part * self.scale[i] + bias for i, (part, bias) in enumerate(parts))
        comb = comb.unflatten(-1, (n, n)).softmax(-1) + self.eps
        for axis in [-2] + [-1, -2] * (self.num_iters - 1):
            comb = comb / (comb.sum(axis, keepdim=True) + self.eps)
        output = self.block(((pre.sigmoid() + self.eps)[..., None] * streams).sum(-2))
        return 2 * post.sigmoid()[..., None] * output[..., None, :] + comb.mT @ streams


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2).chunk(3, 1)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(heads.transpose(1, 2).flatten(-2))


class Transformer(nn.Module):
    def __init__(self, connection: type[HyperConnection]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.position = nn.Parameter(torch.randn(LENGTH, HIDDEN))
        self.layers = nn.Sequential()
        for _ in range(LAYERS):
            mlp = [nn.Linear(HIDDEN, 2 * HIDDEN), nn.GELU(), nn.Linear(2 * HIDDEN, HIDDEN)]
            for block in [Attention()], mlp:
                normed = nn.Sequential(nn.RMSNorm(HIDDEN), *block)
                self.layers.append(connection(normed, HIDDEN, STREAMS))
        self.head = nn.Sequential(nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.position
        streams = x.unsqueeze(-2).expand(-1, -1, STREAMS, -1)
        return self.head(self.layers(streams).mean(-2))


def train(connection: type[HyperConnection], steps: int) -> tuple[list[float], float]:
    """The loss at each step, and the seconds that the steps took."""
    torch.manual_seed(0)
    model = Transformer(connection)
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-3)
    losses, start = [], time.perf_counter()
    for _ in range(steps):
        tokens = torch.randint(VOCABULARY, (BATCH, PERIOD))[:, torch.arange(LENGTH + 1) % PERIOD]
        # The first period is random, so leave it out of the loss.
        logits, targets = model(tokens[:, :-1])[:, PERIOD - 1 :], tokens[:, PERIOD:]
        loss = F.cross_entropy(logits.mT, targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=int, default=60, help="training steps (default: %(default)s)"
    )
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps must be positive, got {steps}")
    ours, our_seconds = train(HyperConnection, steps)
    plain, plain_seconds = train(PlainHyperConnection, steps)
    print(f"{'step':>7} {'pypto_ops':>10} {'PyTorch':>10}")
    for step in sorted({round(tenth * (steps - 1) / 10) for tenth in range(11)}):
        print(f"{step + 1:7} {ours[step]:10.4f} {plain[step]:10.4f}")
    print(f"{'seconds':>7} {our_seconds:10.2f} {plain_seconds:10.2f}")


if __name__ == "__main__":
    main()
