"""Each op that `patch` or the backend can use, beside the stock code that it would replace.

A function here takes a size and gives a `Choice`. Widths are those of the Qwen models.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3_moe
from transformers.models.qwen4 import modeling_qwen4 as qwen4

import pypto_ops
from benchmarks.cpu import rows as formulas
from benchmarks.modelled import linear_cross_entropy
from benchmarks.modelled.attention import Model
from benchmarks.modelled.harness import tensor
from benchmarks.modelled.harness.choice import Choice, Stock
from pypto_ops import policy
from pypto_ops.core.op import tensors_in
from pypto_ops.ops.hyper_connections import mhc_pre as mhc_pre_op
from pypto_ops.ops.hyper_connections import sinkhorn as sinkhorn_op

ops = torch.ops.pypto
BF16, FP32 = torch.bfloat16, torch.float32
HEAD, VOCAB = 128, 151936
bf16 = partial(tensor, dtype=BF16)

Function = Callable[..., Any]


def choice(
    op: str, shape: Sequence[int], stock: Function, arguments: Callable[[], Sequence[Any]],
    ours: Function | None = None, *, dtype: torch.dtype = BF16, note: str = "",
    size: int | None = None,
) -> Choice:  # fmt: skip
    """`op` is the name by which the policy is asked, and `shape` that of the tensor it is shown."""
    name = f"{op} {'bf16' if dtype == BF16 else 'fp32'} {list(shape)}{note and ', '}{note}"
    work, size = policy.Work(op, is_fp32=dtype == FP32), math.prod(shape) if size is None else size
    return Choice(name, ours or getattr(ops, op), arguments, [Stock(stock)], work=work, size=size)


def trained(forward: Choice, operands: int | None = None) -> Choice:
    """With a backward pass, for the first so many arguments or else for all."""

    def arguments() -> Sequence[Any]:
        made = forward.arguments()
        for each in tensors_in(made[:operands]):
            each.requires_grad_(each.is_floating_point())
        return made

    def step(function: Any, *args: Any) -> None:
        result = function(*args)
        results = [each for each in tensors_in(result) if each.requires_grad]
        torch.autograd.backward(results, [torch.empty_like(each) for each in results])

    return replace(
        forward,
        name=f"{forward.name}, training",
        function=partial(step, forward.function),
        arguments=arguments,
        against=[Stock(partial(step, forward.rival.function))],
        work=forward.work._replace(trains=True),
    )


def rowwise(op: str, tokens: int, dtype: torch.dtype = BF16, wider: int = 1) -> Choice:
    """At Qwen3-0.6B's widths, or with so many times its features or heads."""
    formula = getattr(formulas, op)

    def widened(shape: tuple[int, ...]) -> list[int]:
        return [n * wider if n in (8, 16, 1024, 3072) else n for n in shape]

    shapes = [
        [tokens, *widened(shape[1:])] if shape[1:] else widened(shape)
        for shape in formulas.shapes(1)[formula]
    ]
    return choice(
        op, shapes[0], formula, lambda: [tensor(*each, dtype=dtype) for each in shapes], dtype=dtype
    )


def linear(rows: int) -> Choice:
    return choice("linear", [rows, 1024], F.linear, lambda: (bf16(rows, 1024), bf16(3072, 1024)))


def _head(tokens: int, hidden: int) -> tuple[Tensor, ...]:
    return bf16(tokens, hidden), bf16(VOCAB, hidden), tensor(tokens, dtype=torch.int64).zero_()


def loss(tokens: int, hidden: int) -> Choice:
    arguments = partial(_head, tokens, hidden)
    return choice("linear_cross_entropy", [tokens, hidden], linear_cross_entropy.stock, arguments)


def log_probs(tokens: int, hidden: int, note: str = "") -> Choice:
    """Against TRL's head without Triton. Both also give the metrics that its SFT trainer logs."""

    def stock(x: Tensor, weight: Tensor, target: Tensor) -> Any:
        from trl.kernels.chunked_logprob import ChunkedLogProbFunction
        from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE

        options = _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("entropy", "is_top1")
        return ChunkedLogProbFunction.apply(x, weight, None, target, 1.0, *options)[0]

    def ours(*head: Tensor) -> Any:
        return ops.linear_log_probs(*head, details=True)[0]

    arguments = partial(_head, tokens, hidden)
    return choice("linear_log_probs", [tokens, hidden], stock, arguments, ours, note=note)


def lora(tokens: int, size: int, features: int, rank: int = 16, dropout: float = 0.0) -> Choice:
    """PEFT's layer with fp32 adapters, as it makes them for a bf16 model."""

    def arguments() -> list[Any]:
        import peft

        config = peft.LoraConfig(r=rank, lora_dropout=dropout, target_modules=["0"])
        base = nn.Sequential(nn.Linear(size, features, False, "meta", BF16).to_empty(device="npu"))
        return [bf16(tokens, size), peft.get_peft_model(base, config).base_model.model[0]]

    def stock(x: Tensor, layer: Any) -> Any:
        with torch.set_grad_enabled(x.requires_grad):
            return layer(x)

    def ours(x: Tensor, layer: Any) -> Any:
        keep = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - dropout) if dropout else None
        a, b = layer.lora_A.default.weight, layer.lora_B.default.weight
        with torch.set_grad_enabled(x.requires_grad):
            return ops.lora_linear(x, layer.base_layer.weight, a, b, None, 2.0, keep)

    note = f"{features} features, rank {rank}" + ", dropout" * bool(dropout)
    return choice("lora_linear", [tokens, size], stock, arguments, ours, note=note)


def _heads(queries: int, keys: int) -> list[Tensor]:
    sizes = (16, queries), (8, keys), (8, keys)
    return [bf16(1, tokens, heads, HEAD).transpose(1, 2) for heads, tokens in sizes]


def attention(queries: int, keys: int) -> Choice:
    def arguments() -> list[Any]:
        query, *cache = _heads(queries, keys)
        return [query, *(each.contiguous() for each in cache)]

    is_causal = queries > 1
    stock = partial(F.scaled_dot_product_attention, is_causal=is_causal, enable_gqa=True)
    ours = partial(ops.attention, is_causal=is_causal)
    return choice(
        "attention", [1, 8, keys, HEAD], stock, arguments, ours, note=f"{queries} queries"
    )


def packed_attention(documents: int, length: int) -> Choice:
    """Stock has a square mask, under which transformers repeats the keys for each query head."""
    tokens, offsets = documents * length, length * torch.arange(documents + 1)

    def stock(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mask = query.new_empty(1, 1, tokens, tokens, dtype=torch.bool)
        key, value = (qwen3_5.repeat_kv(each, 2) for each in (key, value))
        return F.scaled_dot_product_attention(query, key, value, mask)

    ours = partial(ops.attention, is_causal=True, offsets=offsets)
    shape, arguments = [documents, length], partial(_heads, tokens, tokens)
    size = policy.packed_size(offsets[None])
    return choice(policy.PACKED, shape, stock, arguments, ours, size=size)


def attention_of(model: Model, queries: int, keys: int, batch: int = 1) -> Choice:
    """Stock is transformers' eager function for sinks or a cap, and otherwise SDPA with a mask."""
    group, scale = model.heads // model.key_heads, model.size**-0.5
    form = policy.SINKS if model.has_sinks else policy.CAPPED if model.softcap else policy.WINDOWED

    def stock(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        mask = query.new_empty(batch, 1, queries, keys)
        if form == policy.WINDOWED:
            key, value = (qwen3_5.repeat_kv(each, group) for each in (key, value))
            return F.scaled_dot_product_attention(query, key, value, mask)
        module = SimpleNamespace(num_key_value_groups=group, sinks=sinks, training=False)
        eager = (gpt_oss if model.has_sinks else gemma2).eager_attention_forward
        return eager(module, query, key, value, mask, scaling=scale, softcap=model.softcap)[0]

    def ours(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        """One token keeps stock's mask."""
        mask = query.new_empty(batch, 1, 1, keys) if queries == 1 else None
        scoring = model.window if mask is None else None, sinks, model.softcap
        return ops.attention(query, key, value, mask, queries == keys, scale, None, *scoring)

    if queries == 1:
        op, size = policy.STEPS[form], batch * model.key_heads
    else:
        op, size = form, policy.prompt_size(form, queries, keys, model.window, model.size)
    arguments = partial(model.tensors, batch, queries, keys)
    return choice(op, [batch, queries, keys], stock, arguments, ours, note=str(model), size=size)


def paged_attention(requests: int, queries: int, keys: int) -> Choice:
    """Stock gathers the keys of all the requests, and has one mask for them."""
    tokens, blocks = requests * queries, requests * keys // 128

    def arguments() -> list[Any]:
        heads = [bf16(tokens, count, HEAD) for count in (16, 8, 8)]
        table = torch.arange(blocks, dtype=torch.int32).view(requests, -1)
        starts = queries * torch.arange(requests + 1, dtype=torch.int32)
        paging = torch.arange(tokens), table, table.new_full([requests], keys), starts
        return [*heads, *bf16(2, blocks, 128, 8, HEAD), *(t.to(heads[0].device) for t in paging)]

    def stock(query: Tensor, *args: Tensor) -> Tensor:
        new, caches, slots = args[:2], args[2:4], args[4]
        read, gathered = slots.new_empty(requests * keys), []
        for rows, cache in zip(new, caches, strict=True):
            rows = cache.flatten(0, 1).index_copy_(0, slots, rows).index_select(0, read)
            gathered.append(qwen3_5.repeat_kv(rows.transpose(0, 1)[None], 2))
        keys_read, values_read = gathered
        mask = query.new_empty(1, 1, tokens, len(read))
        return F.scaled_dot_product_attention(
            query.transpose(0, 1)[None], keys_read, values_read, mask
        )

    def ours(query: Tensor, *args: Tensor) -> Any:
        new, caches, (slots, table, lengths, starts) = args[:2], args[2:4], args[4:]
        ops.write_paged_cache(*caches, *new, slots)
        return ops.paged_attention(query, *caches, table, lengths, starts if queries > 1 else None)

    note = f"{requests} requests of {keys} keys"
    return choice("paged_attention", [tokens, 16, HEAD], stock, arguments, ours, note=note)


def convolution(tokens: int) -> Choice:
    return choice(
        "causal_conv1d",
        [1, 6144, tokens],
        partial(qwen3_5.causal_conv1d_fn, activation="silu"),
        lambda: (bf16(1, tokens, 6144).mT, bf16(6144, 4), None),
        lambda *args: ops.causal_conv1d(*args, True),
    )


def convolution_step(batch: int) -> Choice:
    return choice(
        "causal_conv1d_update",
        [batch, 6144, 1],
        partial(qwen3_5.causal_conv1d_update, activation="silu"),
        lambda: (bf16(batch, 6144, 1), bf16(batch, 6144, 4), bf16(6144, 4), None),
        lambda *args: ops.causal_conv1d_update(*args, True),
    )


def delta_rule(batch: int, tokens: int, heads: int = 16) -> Choice:
    def arguments() -> list[Tensor]:
        vectors = [bf16(batch, tokens, heads, HEAD) for _ in range(3)]
        rates = tensor(batch, tokens, heads), bf16(batch, tokens, heads)
        return [*vectors, *rates, tensor(batch, heads, HEAD, HEAD)]

    def stock(*args: Tensor) -> Any:
        rules = qwen3_5.torch_recurrent_gated_delta_rule, qwen3_5.torch_chunk_gated_delta_rule
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return rules[tokens > 1](*args[:5], initial_state=args[5], **options)

    def ours(*args: Tensor) -> Any:
        return ops.gated_delta_rule(*args, True)

    op = "gated_delta_rule" if tokens > 1 else policy.DELTA_STEP
    shape = [batch, tokens, heads, HEAD]
    return choice(op, shape, stock, arguments, ours, size=batch * heads * HEAD)


def mhc_pre(tokens: int) -> Choice:
    def arguments() -> tuple[Any, ...]:
        weights = tensor(24, 4 * 4096), tensor(24), tensor(3)
        return bf16(tokens, 4, 4096), *weights, 20, 1e-6, 1e-6

    return choice("mhc_pre", [tokens, 4, 4096], mhc_pre_op.reference, arguments)


def mhc_post(tokens: int) -> Choice:
    def stock(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        return post.to(BF16).unsqueeze(-1) * x.unsqueeze(-2) + comb.to(BF16).mT @ streams

    def arguments() -> tuple[Tensor, ...]:
        return bf16(tokens, 4096), bf16(tokens, 4, 4096), tensor(tokens, 4), tensor(tokens, 4, 4)

    return choice("mhc_post", [tokens, 4096], stock, arguments)


def _streams(op: str, tokens: int, hidden: int, *parts: Any, **named: Any) -> Choice:
    return choice(op, [tokens, 4 * hidden], *parts, **named)


def _qwen4s(hidden: int) -> Any:
    with torch.device("meta"):
        module = qwen4.Qwen4TextGatedResidual(transformers.Qwen4TextConfig(hidden_size=hidden))
    return module.to(BF16).to_empty(device="npu")


def grouped_norm(tokens: int, hidden: int = 2048) -> Choice:
    def ours(norm: Any, x: Tensor, weight: Tensor) -> Any:
        return ops.rms_norm(x, weight, norm.eps, "one_plus", hidden)

    def arguments() -> tuple[Any, ...]:
        norm = _qwen4s(hidden).hc_norm.requires_grad_(False)
        return norm, bf16(tokens, 4 * hidden), norm.weight

    def stock(norm: Any, x: Tensor, weight: Tensor) -> Any:
        return norm(x)

    return _streams("rms_norm", tokens, hidden, stock, arguments, ours, note="in 4 groups")


def mix_streams(tokens: int, hidden: int = 2048) -> Choice:
    def stock(streams: Tensor, logits: Tensor, count: int) -> Tensor:
        return (logits.sigmoid() * streams).view(tokens, count, hidden).mean(-2)

    def arguments() -> tuple[Any, ...]:
        return bf16(tokens, 4 * hidden), bf16(tokens, 4 * hidden), 4

    return _streams("mix_streams", tokens, hidden, stock, arguments)


def inject_streams(tokens: int, hidden: int = 2048) -> Choice:
    def stock(x: Tensor, streams: Tensor, weights: Tensor) -> Tensor:
        return streams + (x.unsqueeze(-2) * weights.unsqueeze(-1)).flatten(-2)

    def arguments() -> tuple[Tensor, ...]:
        return bf16(tokens, hidden), bf16(tokens, 4 * hidden), bf16(tokens, 4)

    return _streams("inject_streams", tokens, hidden, stock, arguments)


def gated_residual(rows: int, hidden: int) -> Choice:
    """It must beat its parts on the other defaults, among which is our norm."""

    def arguments() -> tuple[Any, ...]:
        module = _qwen4s(hidden)
        pypto_ops.patch(module.hc_norm)
        return module, bf16(1, rows, 4 * hidden)

    def ours(module: Any, x: Tensor) -> Any:
        norm, *weights = module.parameters()
        return ops.gated_residual(x, norm, 4, *_plain(*weights))

    stock = torch.no_grad()(lambda module, x: module(x))
    return _streams("gated_residual", rows, hidden, stock, arguments, torch.no_grad()(ours))


def sinkhorn(count: int, rounds: int) -> Choice:
    def arguments() -> tuple[Any, ...]:
        return tensor(count, 4, 4), rounds, 1e-6

    stock, note = sinkhorn_op.reference, f"{rounds} rounds"
    return choice("sinkhorn", [count, 4, 4], stock, arguments, dtype=FP32, note=note)


def _of_module(
    op: str, shape: list[int], build: Callable[[], nn.Module], inputs: Callable[[], Sequence[Any]],
    size: int,
) -> Choice:  # fmt: skip
    """The arguments end with a stock module and a patched one."""

    def arguments() -> list[Any]:
        made = inputs()
        with torch.device("meta"):
            modules = [build().to(BF16) for _ in range(2)]
        stock, patched = (module.to_empty(device="npu") for module in modules)
        pypto_ops.patch(patched, op, strict=True)
        return [*made, stock, patched]

    def run(which: int, *args: Any) -> Any:
        with torch.set_grad_enabled(args[0].requires_grad):
            return args[which](*args[:-2])

    return choice(op, shape, partial(run, -2), arguments, partial(run, -1), size=size)


def _moe(wider: int = 1) -> Any:
    """Qwen3-30B-A3B's, and twice as wide Qwen3-235B-A22B's."""
    sizes = {"hidden_size": 2048 * wider, "moe_intermediate_size": 768 * wider}
    return transformers.Qwen3MoeConfig(
        **sizes, norm_topk_prob=True, experts_implementation="grouped_mm"
    )


def router(tokens: int) -> Choice:
    """Its size is its tokens, since both sides make the same product."""
    build = partial(qwen3_moe.Qwen3MoeTopKRouter, _moe())
    return _of_module("moe_route", [tokens, 2048], build, lambda: [bf16(tokens, 2048)], tokens)


def experts(tokens: int, wider: int = 1) -> Choice:
    config = _moe(wider)
    hidden, inner = config.hidden_size, config.moe_intermediate_size

    def inputs() -> list[Tensor]:
        x, scores = bf16(tokens, hidden), torch.rand(tokens, 128, generator=torch.Generator())
        return [x, scores.topk(8).indices.to(x.device), bf16(tokens, 8)]

    build, size = partial(qwen3_moe.Qwen3MoeExperts, config), tokens * 8 * hidden * inner
    return _of_module("moe_experts", [tokens, hidden], build, inputs, size)


def filter_logits(rows: int, top_k: int, top_p: float) -> Choice:
    warpers: list[Any] = [transformers.TemperatureLogitsWarper(0.7)]
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
    return choice(
        "filter_logits",
        [rows, VOCAB],
        partial(transformers.LogitsProcessorList(warpers), None),
        lambda: [tensor(rows, VOCAB)],
        lambda logits: ops.filter_logits(logits, 0.7, top_k, top_p),
        dtype=FP32,
        note=f"top-k {top_k}, top-p {top_p}",
    )


def _plain(*weights: Tensor) -> list[Any]:
    return [part for weight in weights for part in (weight, None, None, None)]


def qkv_block(rows: int, hidden: int = 1024, heads: int = 16) -> Choice:
    """A block must beat its parts, among which are our norms. Its size counts its first product."""

    def arguments() -> list[Tensor]:
        weights = [bf16(count * HEAD, hidden) for count in (heads, 8, 8)]
        return [bf16(rows, 1, hidden), bf16(hidden), *weights, *bf16(2, rows, 1, HEAD), bf16(HEAD)]

    def stock(x: Tensor, norm: Tensor, *rest: Tensor) -> Any:
        *weights, cos, sin, head_norm = rest
        normed = ops.rms_norm(x, norm)
        q, k, v = (F.linear(normed, weight).view(rows, -1, HEAD) for weight in weights)
        return ops.qk_norm_rope(q, k, head_norm, head_norm, cos, sin), v

    def ours(x: Tensor, norm: Tensor, *rest: Tensor) -> Any:
        *weights, cos, sin, head_norm = rest
        caches = (bf16(rows, 8, 1, HEAD) for _ in range(2))
        return ops.qkv_block(x, norm, *_plain(*weights), cos, sin, *caches, 0, head_norm, head_norm)

    size = rows * hidden * heads * HEAD
    return choice("qkv_block", [rows, 1, hidden], stock, arguments, ours, size=size)


def output_block(rows: int) -> Choice:
    return choice(
        "output_block",
        [rows, 2048],
        lambda x, residual, weight: residual + F.linear(x, weight),
        lambda: (bf16(rows, 2048), bf16(rows, 1024), bf16(1024, 2048)),
        lambda x, residual, weight: ops.output_block(x, residual, *_plain(weight)),
        size=rows * 2048 * 1024,
    )


def mlp_block(rows: int, hidden: int = 1024) -> Choice:
    inner = 3 * hidden

    def stock(x: Tensor, norm: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        normed = ops.rms_norm(x, norm)
        return x + F.linear(formulas.swiglu(F.linear(normed, gate), F.linear(normed, up)), down)

    return choice(
        "mlp_block",
        [rows, hidden],
        stock,
        lambda: (bf16(rows, hidden), bf16(hidden), *bf16(2, inner, hidden), bf16(hidden, inner)),
        lambda x, norm, *weights: ops.mlp_block(x, norm, *_plain(*weights)),
        size=rows * hidden * inner,
    )


def pointwise(op: str, rows: int) -> Choice:
    def arguments() -> list[Any]:
        x, mask = tensor(rows, 1024), tensor(rows, 1024, dtype=torch.bool)
        others = {"axpy": [torch.empty_like(x), 2.0], "masked_fill": [mask, 0.0]}
        return [x, *others.get(op, [1.0, 0.0])]

    stock: dict[str, Function] = {
        "axpy": lambda y, x, alpha: y + alpha * x,
        "masked_fill": torch.masked_fill,
        "masked_fill_gt": lambda x, limit, value: x.masked_fill_(x > limit, value),
    }
    ours = ops.masked_fill_gt_ if op == "masked_fill_gt" else None
    return choice(op, [rows, 1024], stock[op], arguments, ours, dtype=FP32)
