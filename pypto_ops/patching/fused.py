"""What rewritten layers call: each op behind the signature of the code that it replaces.

A function whose first argument is `stock` hands the calls that its op cannot take, such as packed
sequences, back to that original.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

ops = torch.ops.pypto

# Other subclasses, such as quantised and distributed tensors, give ATen's ops their own meaning.
# The last two stand in for plain tensors while a model is traced.
PLAIN_TENSORS = (Tensor, nn.Parameter, FakeTensor, FunctionalTensor)
FLOAT_DTYPES = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
SILU_NAMES = ("silu", "swish")
_CONVOLUTION_ACTIVATIONS = (*SILU_NAMES, None)

_Stock = Callable[..., Any]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Stand in for `F.linear`."""
    if (
        type(weight) in PLAIN_TENSORS
        and type(x) in PLAIN_TENSORS
        and x.layout == weight.layout == torch.strided
        and not x.is_nested
        and x.dtype in FLOAT_DTYPES
        and not torch._C._is_any_autocast_enabled()
    ):
        return ops.linear(x, weight, bias)
    return F.linear(x, weight, bias)


def swiglu(gate: Tensor, up: Tensor, limit: float | None = None) -> Tensor:
    """Stand in for `silu(gate) * up`, after clamping both to `limit`."""
    if gate.shape == up.shape:
        return ops.swiglu(gate, up, limit)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return F.silu(gate) * up


def rope_half_split(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """Stand in for Llama's and Qwen's `apply_rotary_pos_emb`."""
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return ops.rope(q, cos, sin), ops.rope(k, cos, sin)


def rope_interleaved(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Tensor:
    """Stand in for DeepSeek-V4's `apply_rotary_pos_emb`, which turns the last channels."""
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return ops.rope(x, cos, sin, True, x.shape[-1] - cos.shape[-1]).to(x.dtype)


def rope_interleaved_by_pair(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Tensor:
    """Stand in for the older form of the same, whose tables have one entry for each pair."""
    cos, sin = cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
    return rope_interleaved(x, cos, sin, unsqueeze_dim)


def takes_attention(query: Tensor, dropout: float) -> bool:
    """Tell whether `attention` can serve a call."""
    return dropout == 0 and type(query) in PLAIN_TENSORS and not torch._C._is_any_autocast_enabled()


def takes_any_groups(*args: Any, **kwargs: Any) -> bool:
    """Stand in for `use_gqa_in_sdpa`: `attention` never needs its keys repeated."""
    return True


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stand in for `F.scaled_dot_product_attention`, where `takes_attention` holds."""
    return ops.attention(query, key, value, attn_mask, is_causal, scale)


def _is_packed(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("cu_seqlens") is not None or kwargs.get("seq_idx") is not None


def causal_conv1d(
    stock: _Stock,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **kwargs: Any,
) -> Tensor:
    """Stand in for `causal_conv1d_fn`."""
    is_plain = kwargs.get("dilation", 1) == 1 and not _is_packed(kwargs)
    if is_plain and activation in _CONVOLUTION_ACTIVATIONS:
        return ops.causal_conv1d(x, weight, bias, activation is not None)
    return stock(x, weight, bias, activation=activation, **kwargs)


def causal_conv1d_update(
    stock: _Stock,
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Stand in for `causal_conv1d_update`."""
    if activation in _CONVOLUTION_ACTIVATIONS:
        return ops.causal_conv1d_update(x, state, weight, bias, activation is not None)
    return stock(x, state, weight, bias, activation=activation)


def gated_delta_rule(
    stock: _Stock, q: Tensor, k: Tensor, v: Tensor, *, g: Tensor, beta: Tensor, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """Stand in for the chunked and the recurrent form of the gated delta rule."""
    if _is_packed(kwargs) or not q.dtype == k.dtype == v.dtype:
        return stock(q, k, v, g=g, beta=beta, **kwargs)
    l2norm = kwargs.get("use_qk_l2norm_in_kernel", False)
    out, state = ops.gated_delta_rule(q, k, v, g, beta, kwargs.get("initial_state"), l2norm)
    return out, state if kwargs.get("output_final_state") else None
