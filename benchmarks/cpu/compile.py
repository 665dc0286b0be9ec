"""`backend="pypto"` against plain Inductor, on plain PyTorch.

"forced" applies the row's rewrite where pypto_ops/compile/gains.py has it off, so a ratio
below 1 there is time that the policy gives away.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cpu.harness import OURS, Case, Run, inductor
from pypto_ops._extras import require
from pypto_ops.core.op import tensors_in
from pypto_ops.ops.hyper_connections import sinkhorn

NO_SLOWER = {"Inductor": 1 / 1.05}
BF16 = torch.bfloat16


def contenders(
    function: Callable[..., Any], *args: Tensor, forced: list[str] | None = None
) -> dict[str, Run]:
    """A call of the function, and its backward if any argument requires grad."""
    leaves = [arg for arg in args if arg.requires_grad]

    def compiled(**how: Any) -> Run:
        forward = partial(torch.compile(function, dynamic=False, fullgraph=True, **how), *args)

        def train() -> None:
            results = tensors_in(forward())
            torch.autograd.grad(results, leaves, [result.detach() for result in results])

        return train if leaves else forward

    runs = {OURS: compiled(backend="pypto"), "Inductor": compiled()}
    if forced:
        runs["forced"] = compiled(backend="pypto", options={"rewrites": forced})
    return runs


def on_random(
    function: Callable[..., Any],
    *shapes: tuple[int, ...],
    train: bool = False,
    forced: list[str] | None = None,
) -> dict[str, Run]:
    args = (torch.randn(shape, dtype=BF16, requires_grad=train) for shape in shapes)
    return contenders(function, *args, forced=forced)


def sinkhorn_loop(count: int, n: int, rounds: int, forced: bool = False) -> dict[str, Run]:
    return contenders(
        lambda x: sinkhorn.reference(x, rounds, 1e-6),
        torch.randn(count, n, n),
        forced=["sinkhorn"] if forced else None,
    )


def linear(rows: int, size: int, dtype: torch.dtype, forced: bool = False) -> dict[str, Run]:
    x, weight = torch.randn(rows, size, dtype=dtype), torch.randn(3 * size, size, dtype=dtype)
    return contenders(lambda x, w: F.linear(x, w), x, weight, forced=["linear"] if forced else None)


def attention(queries: int, dtype: torch.dtype, train: bool = False) -> dict[str, Run]:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=queries > 1, enable_gqa=True)

    query, key, value = (
        torch.randn(1, tokens, heads, 128, dtype=dtype).transpose(1, 2).requires_grad_(train)
        for tokens, heads in ((queries, 16), (512, 8), (512, 8))
    )
    return contenders(attend, query, key, value)


def loss(train_weight: bool) -> dict[str, Run]:
    x = torch.randn(512, 1024, dtype=BF16, requires_grad=True)
    weight = (torch.randn(32000, 1024) / 32).to(BF16).requires_grad_(train_weight)
    target = torch.randint(32000, (512,))
    return contenders(lambda x, w: F.cross_entropy(F.linear(x, w).float(), target), x, weight)


def norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + torch.cat((-x[..., 64:], x[..., :64]), -1) * sin


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return (norm(x, weight) * F.silu(gate.float())).to(x.dtype)


def norm_and_rotate(train: bool) -> dict[str, Run]:
    cos, sin = torch.randn(2, 512, 1, 128, dtype=BF16)
    return on_random(
        lambda q, k, w: (rotate(norm(q, w), cos, sin), rotate(norm(k, w), cos, sin)),
        (512, 16, 128),
        (512, 8, 128),
        (128,),
        train=train,
    )


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """As in Qwen3.5, channels are last on the way in and on the way out."""
    padded = F.conv1d(x.mT, weight, padding=3, groups=len(weight))
    return F.silu(padded[:, :, : x.shape[1]]).mT.contiguous()


def convolve_from_state(x: Tensor, weight: Tensor, state: Tensor) -> Tensor:
    history = torch.cat([state, x], -1)
    state.copy_(history[:, :, -4:])
    return F.silu(F.conv1d(history, weight, groups=len(weight))[:, :, -1:])


def mix_streams(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return post.unsqueeze(-1) * x.unsqueeze(-2) + comb.mT @ streams


def hyper_connection() -> dict[str, Run]:
    """transformers' layer, with few rounds of Sinkhorn, which spares Inductor the most."""
    models = require("transformers").models.deepseek_v4
    config = models.DeepseekV4Config(hidden_size=1024, hc_sinkhorn_iters=3)
    layer = models.modeling_deepseek_v4.DeepseekV4HyperConnection(config).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.normal_(std=0.02)
    return on_random(layer, (1, 512, 4, 1024))


def rowwise(
    function: Callable[..., object], tokens: int, forced: list[str] | None = None
) -> dict[str, Run]:
    x, y = (torch.randn(tokens, 16, 128, dtype=BF16) for _ in range(2))
    cos, sin = (torch.randn(tokens, 1, 128, dtype=BF16) for _ in range(2))
    return contenders(function, x, y, torch.randn(128, dtype=BF16), cos, sin, forced=forced)


def pointwise(
    function: Callable[..., object], size: int = 1024, forced: str | None = None
) -> dict[str, Run]:
    y, x = (torch.randn(size, size) for _ in range(2))
    return contenders(function, y, x, x > 0, forced=[forced] if forced else None)


def causal_fill(batch: int) -> dict[str, Run]:
    y, mask = torch.randn(batch, 1024, 1024), torch.ones(1024, 1024, dtype=torch.bool).triu(1)
    return contenders(lambda y, mask: (y * 2).masked_fill(mask, 1).relu(), y, mask)


def lowering() -> dict[str, Run]:
    """Our op between two pointwise neighbours: fused with them, or called between their loops."""
    y, x = (torch.randn(1024, 1024) for _ in range(2))
    return {
        OURS: inductor(lambda y, x: torch.ops.pypto.axpy(y * 2, x, 2).relu(), y, x),
        "a call": lambda: torch.ops.pypto.axpy(y * 2, x, 2).relu_(),
    }


def cases() -> Iterator[Case]:
    fp32 = torch.float32
    name = "Sinkhorn loop, fp32 [8192, 4, 4]"
    yield Case(name, partial(sinkhorn_loop, 8192, 4, 20), {"Inductor": 6})
    name = "Loss bf16, 512 tokens, vocabulary 32,000, with backward"
    yield Case(f"{name}, frozen weight", partial(loss, False), NO_SLOWER, 5)
    yield Case(name, partial(loss, True), NO_SLOWER, 5)
    yield Case(f"{name}: peak memory", partial(loss, True), {"Inductor": 1}, memory=True)
    gated = partial(on_random, gated_norm, (8192, 128), (8192, 128), (128,))
    rows: dict[str, Callable[[], dict[str, Run]]] = {
        "Sinkhorn loop, fp32 [1024, 8, 8], 5 rounds": partial(sinkhorn_loop, 1024, 8, 5),
        "Sinkhorn loop, fp32 [512, 16, 16], 3 rounds": partial(sinkhorn_loop, 512, 16, 3, True),
        "`F.linear` bf16, 1 row of 1024": partial(linear, 1, 1024, BF16),
        "`F.linear` bf16, 64 rows of 1024": partial(linear, 64, 1024, BF16),
        "`F.linear` bf16, 512 rows of 1024": partial(linear, 512, 1024, BF16, True),
        "`F.linear` fp32, 1 row of 1024": partial(linear, 1, 1024, fp32),
        "`F.linear` fp32, 512 rows of 1024": partial(linear, 512, 1024, fp32),
        "`F.linear` fp32, 1 row of 160": partial(linear, 1, 160, fp32),
        "`F.linear` fp32, 1 row of 32": partial(linear, 1, 32, fp32, True),
        "attention bf16, 1 query, 512 keys": partial(attention, 1, BF16),
        "attention fp32, 1 query, 512 keys": partial(attention, 1, fp32),
        "causal attention bf16, 512 tokens": partial(attention, 512, BF16),
        "causal attention fp32, 512 tokens": partial(attention, 512, fp32),
        "causal attention bf16, 512 tokens, with backward": partial(attention, 512, BF16, True),
        "causal attention fp32, 512 tokens, with backward": partial(attention, 512, fp32, True),
        "RMSNorm bf16 [512, 16, 128]": partial(rowwise, lambda x, y, w, *_: norm(x, w), 512),
        "RoPE bf16 [512, 16, 128]": partial(rowwise, lambda x, y, w, *t: rotate(x, *t), 512),
        "SwiGLU bf16 [512, 16, 128]": partial(rowwise, lambda x, y, *_: F.silu(x) * y, 512),
        "SwiGLU bf16 [512, 3072], with backward": partial(
            on_random, lambda x, y: F.silu(x) * y, *[(512, 3072)] * 2, train=True
        ),
        "GEGLU with tanh, bf16 [512, 3072]": partial(
            on_random, lambda x, y: F.gelu(x, approximate="tanh") * y, *[(512, 3072)] * 2
        ),
        "gated RMSNorm bf16 [8192, 128]": gated,
        "gated RMSNorm bf16 [8192, 128], with backward": partial(gated, train=True),
        "head norms and RoPE, bf16, 512 tokens": partial(norm_and_rotate, False),
        "head norms and RoPE, bf16, 512 tokens, with backward": partial(norm_and_rotate, True),
        "causal convolution bf16, 512 tokens of 6144": partial(
            on_random, convolve, (1, 512, 6144), (6144, 1, 4)
        ),
        "causal convolution bf16, 1 token from a state": partial(
            on_random, convolve_from_state, (1, 6144, 1), (6144, 1, 4), (1, 6144, 4)
        ),
        "mHC before a block, bf16 [512, 4, 1024], 3 rounds": hyper_connection,
        "mHC after a block, bf16 [512, 4, 1024]": partial(
            on_random, mix_streams, (512, 1024), (512, 4, 1024), (512, 4), (512, 4, 4)
        ),
        **{
            f"add, RMSNorm and RoPE, bf16 [{tokens}, 16, 128]": partial(
                rowwise,
                lambda x, y, w, *tables: rotate(norm(x + y, w), *tables),
                tokens,
                ["rms_norm", "add_rms_norm", "rope"],
            )
            for tokens in (1, 512)
        },
        "`y.masked_fill_(mask, 1)` fp32 [1024, 1024]": partial(
            pointwise, lambda y, x, mask: y.masked_fill_(mask, 1)
        ),
        "`y.masked_fill(mask, 1)` fp32 [128, 128]": partial(
            pointwise, lambda y, x, mask: y.masked_fill(mask, 1), 128
        ),
        "`(y * 2).masked_fill(mask, 1).relu()` fp32 [1024, 1024]": partial(
            pointwise, lambda y, x, mask: (y * 2).masked_fill(mask, 1).relu()
        ),
        "the same, [16, 1024, 1024] with a causal mask": partial(causal_fill, 16),
        "`y.masked_fill(mask, -9).softmax(-1)` fp32 [1024, 1024]": partial(
            pointwise, lambda y, x, mask: y.masked_fill(mask, -9).softmax(-1)
        ),
        "`y.masked_fill(y > 0, 1)` fp32 [1024, 1024]": partial(
            pointwise, lambda y, x, mask: y.masked_fill(y > 0, 1), forced="masked_fill_gt"
        ),
        "`y + 2 * x` fp32 [1024, 1024]": partial(
            pointwise, lambda y, x, mask: y + 2 * x, forced="axpy"
        ),
    }
    for name, setup in rows.items():
        yield Case(name, setup, NO_SLOWER, 9)
    yield Case(
        "`axpy` lowered between `mul` and `relu`, fp32 [1024, 1024]", lowering, {"a call": 1}
    )
