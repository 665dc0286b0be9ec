"""Modules built on the ops."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from pypto_ops.ops.hyper_connections.mhc_pre import MOST_STREAMS

__all__ = ["HyperConnection"]


class HyperConnection(nn.Module):
    """Manifold-constrained hyper-connections (mHC) around `block`, in place of `x + block(x)`.

    It takes and returns streams of shape `[..., num_streams, hidden_size]`. The block maps
    `[..., hidden_size]` to the same shape, and receives any further arguments of the call.
    `num_iters`, `eps` and `norm_eps` are those of `torch.ops.pypto.mhc_pre`.
    """

    def __init__(
        self,
        block: nn.Module,
        hidden_size: int,
        num_streams: int = 4,
        *,
        num_iters: int = 20,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if hidden_size < 1:
            raise ValueError(f"hidden_size must be positive, got {hidden_size}")
        if not 2 <= num_streams <= MOST_STREAMS:
            raise ValueError(f"num_streams must be between 2 and {MOST_STREAMS}, got {num_streams}")
        self.block = block
        self.hidden_size, self.num_streams = hidden_size, num_streams
        self.num_iters, self.eps, self.norm_eps = num_iters, eps, norm_eps
        rows, columns = num_streams * (num_streams + 2), num_streams * hidden_size
        self.weight = nn.Parameter(torch.empty(rows, columns, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(rows, device=device, dtype=dtype))
        self.scale = nn.Parameter(torch.empty(3, device=device, dtype=dtype))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Starts close to a plain residual connection. The block is left as it is."""
        n = self.num_streams
        # The block reads the streams' mean and adds to each in full; the streams barely mix.
        pre, post = [-math.log(n - 1)] * n, [0.0] * n
        comb = [4.0 * (i == j) for i in range(n) for j in range(n)]
        self.bias.copy_(self.bias.new_tensor(pre + post + comb))
        # Without a small random part, streams that start equal would stay equal.
        nn.init.normal_(self.weight, std=self.weight.shape[1] ** -0.5)
        nn.init.constant_(self.scale, 0.01)

    def forward(self, streams: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if streams.shape[-2:] != (self.num_streams, self.hidden_size):
            raise ValueError(
                f"streams must have shape [..., {self.num_streams}, {self.hidden_size}], "
                f"got {list(streams.shape)}"
            )
        post, comb, collapsed = torch.ops.pypto.mhc_pre(
            streams, self.weight, self.bias, self.scale, self.num_iters, self.eps, self.norm_eps
        )
        output = self.block(collapsed, *args, **kwargs)
        if not isinstance(output, Tensor):
            raise TypeError(f"block must return one tensor, got {type(output).__name__}")
        if output.shape != collapsed.shape:
            raise ValueError(
                f"block must return its input's shape {list(collapsed.shape)}, "
                f"got {list(output.shape)}"
            )
        return torch.ops.pypto.mhc_post(output, streams, post, comb)

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, num_streams={self.num_streams}"
