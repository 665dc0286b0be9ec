"""What comes before attention in a layer: the norm, the q, k and v products, the head norms, RoPE
and the write into the cache."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.decoding import _blocks as blocks
from pypto_ops.ops.norms import rms_norm, rope
from pypto_ops.ops.norms.qk_norm_rope import PAIRING
from pypto_ops.ops.shared.common import check, check_dtype, check_writable
from pypto_ops.ops.shared.workloads import HEAD, HEADS, HIDDEN, TOKENS


def _heads(rows: Tensor, width: int) -> Tensor:
    return rows.unflatten(2, (rows.shape[2] // width, width))


def _rotated(
    heads: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, style: str
) -> Tensor:
    if weight is not None:
        heads = rms_norm.reference(heads, weight, eps, style)
    return rope.reference(heads, cos[:, :, None], sin[:, :, None], *PAIRING).transpose(1, 2)


def queries(
    product: Tensor, size: int, gated: bool, q_norm_weight: Tensor | None, cos: Tensor, sin: Tensor,
    eps: float, style: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The op's results, given the output of the query projection."""
    both = _heads(product, 2 * size if gated else size)
    return _rotated(both[..., :size], q_norm_weight, cos, sin, eps, style), both[
        ..., size:
    ].flatten(2)


def after_norm(
    x: Tensor, qkv: Sequence[blocks.Projection], cos: Tensor, sin: Tensor, key_cache: Tensor,
    value_cache: Tensor, position: int, q_norm_weight: Tensor | None, k_norm_weight: Tensor | None,
    gated: bool, eps: float, style: str, quantize_input: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    size, rotary = key_cache.shape[3], (cos, sin, eps, style)
    q, k, v = (projection.reference(x, quantize_input) for projection in qkv)
    keys = _rotated(_heads(k, size), k_norm_weight, *rotary)
    key_cache.narrow(2, position, x.shape[1]).copy_(keys)
    value_cache.narrow(2, position, x.shape[1]).copy_(_heads(v, size).transpose(1, 2))
    return queries(q, size, gated, q_norm_weight, *rotary)


def reference(
    x: Tensor, norm_weight: Tensor, q_weight: Tensor, q_scale: Tensor | None,
    q_zero_point: Tensor | None, q_bias: Tensor | None, k_weight: Tensor, k_scale: Tensor | None,
    k_zero_point: Tensor | None, k_bias: Tensor | None, v_weight: Tensor, v_scale: Tensor | None,
    v_zero_point: Tensor | None, v_bias: Tensor | None, cos: Tensor, sin: Tensor, key_cache: Tensor,
    value_cache: Tensor, position: int, q_norm_weight: Tensor | None, k_norm_weight: Tensor | None,
    gated: bool, eps: float, style: str, quantize_input: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    qkv = [
        blocks.Projection(q_weight, q_scale, q_zero_point, q_bias),
        blocks.Projection(k_weight, k_scale, k_zero_point, k_bias),
        blocks.Projection(v_weight, v_scale, v_zero_point, v_bias),
    ]
    normed = rms_norm.reference(x, norm_weight, eps, style)
    return after_norm(
        normed, qkv, cos, sin, key_cache, value_cache, position, q_norm_weight, k_norm_weight,
        gated, eps, style, quantize_input,
    )  # fmt: skip


def check_caches(x: Tensor, key_cache: Tensor, value_cache: Tensor) -> None:
    batch = x.shape[0]

    def message() -> str:
        return (
            f"key_cache must have shape [{batch}, heads, capacity, size], "
            f"with a size of 1 or more, got {list(key_cache.shape)}"
        )

    check_dtype(key_cache, "key_cache", x.dtype)
    check(key_cache.dim() == 4, message)
    check(key_cache.shape[0] == batch, message)
    check(key_cache.shape[3] > 0, message)
    blocks.check_like(value_cache, "value_cache", x.dtype, key_cache.shape)


def _check_tables(x: Tensor, cos: Tensor, sin: Tensor, size: int) -> None:
    batch, tokens, _ = x.shape

    def message() -> str:
        return (
            f"cos must have shape [{batch} or 1, {tokens}, channels], with an even number of "
            f"channels from 2 to {size}, got {list(cos.shape)}"
        )

    check_dtype(cos, "cos", x.dtype)
    check(cos.dim() == 3, message)
    sequences, length, channels = cos.shape
    check((sequences == batch) | (sequences == 1), message)
    for fits in (length == tokens, channels % 2 == 0, channels > 0, channels <= size):
        check(fits, message)
    blocks.check_like(sin, "sin", x.dtype, cos.shape)


def fake_queries(
    x: Tensor, norm_weight: Tensor, q: blocks.Projection, size: int, cos: Tensor, sin: Tensor,
    q_norm_weight: Tensor | None, gated: bool, eps: float, style: str, quantize_input: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    batch, tokens, hidden = x.shape
    blocks.check_input_norm(x, norm_weight, eps, style)
    _check_tables(x, cos, sin, size)
    rows, width = q.check("q_", x.dtype, hidden, quantize_input), 2 * size if gated else size
    check(rows % width == 0, lambda: f"q_weight must have a multiple of {width} rows, got {rows}")
    if q_norm_weight is not None:
        blocks.check_like(q_norm_weight, "q_norm_weight", x.dtype, [size])
    heads = rows // width
    query = x.new_empty(batch, tokens, heads, size).transpose(1, 2)
    return query, x.new_empty(batch, tokens, heads * size if gated else 0)


def checked_results(
    x: Tensor, norm_weight: Tensor, qkv: Sequence[blocks.Projection], cos: Tensor, sin: Tensor,
    key_cache: Tensor, value_cache: Tensor, position: int, q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None, gated: bool, eps: float, style: str, quantize_input: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The op's checks and fake results. `decoder_layers` passes its own projections."""
    (q, k, v), options = qkv, (gated, eps, style, quantize_input)
    blocks.check_input(x, by_sequence=True)
    check_caches(x, key_cache, value_cache)
    check_writable(key_cache, "key_cache")
    check_writable(value_cache, "value_cache")
    _, key_heads, capacity, size = key_cache.shape
    last = capacity - x.shape[1]
    for fits in (position >= 0, position <= last):
        check(fits, lambda: f"position must be between 0 and {last}, got {position}")
    results = fake_queries(x, norm_weight, q, size, cos, sin, q_norm_weight, *options)
    for prefix, projection in (("k_", k), ("v_", v)):
        features = projection.check(prefix, x.dtype, x.shape[2], quantize_input)
        blocks.check_features(prefix, features, key_heads * size)
    if k_norm_weight is not None:
        blocks.check_like(k_norm_weight, "k_norm_weight", x.dtype, [size])
    return results


def _fake(
    x: Tensor, norm_weight: Tensor, q_weight: Tensor, q_scale: Tensor | None,
    q_zero_point: Tensor | None, q_bias: Tensor | None, k_weight: Tensor, k_scale: Tensor | None,
    k_zero_point: Tensor | None, k_bias: Tensor | None, v_weight: Tensor, v_scale: Tensor | None,
    v_zero_point: Tensor | None, v_bias: Tensor | None, cos: Tensor, sin: Tensor, key_cache: Tensor,
    value_cache: Tensor, position: int, q_norm_weight: Tensor | None, k_norm_weight: Tensor | None,
    gated: bool, eps: float, style: str, quantize_input: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    qkv = [
        blocks.Projection(q_weight, q_scale, q_zero_point, q_bias),
        blocks.Projection(k_weight, k_scale, k_zero_point, k_bias),
        blocks.Projection(v_weight, v_scale, v_zero_point, v_bias),
    ]
    return checked_results(
        x, norm_weight, qkv, cos, sin, key_cache, value_cache, position, q_norm_weight,
        k_norm_weight, gated, eps, style, quantize_input,
    )  # fmt: skip


def _sample(
    make: Maker,
    x: Tensor,
    projection: Callable[[Maker, int, int], blocks.Projection],
    heads: tuple[int, int],
    size: int,
    table: tuple[int, int],
    capacity: int,
) -> Args:
    """The arguments that come before `position`. `table` is cos's batch and channels."""
    batch, tokens, hidden = x.shape
    qkv = (projection(make, count * size, hidden) for count in (*heads, heads[1]))
    tables = (make(table[0], tokens, table[1]) for _ in range(2))
    caches = (make(batch, heads[1], capacity, size) for _ in range(2))
    return x, make(hidden), *(part for parts in qkv for part in parts), *tables, *caches


def _with_bias(make: Maker, features: int, depth: int) -> blocks.Projection:
    return blocks.make_plain(make, features, depth, bias=True)


def _samples(make: Maker) -> Iterator[Args]:
    position, x = make.size(0, 8), make(2, 1, 64)
    yield *_sample(make, x, blocks.make_plain, (4, 2), 16, (2, 16), 9), position, make(16), make(16)
    yield *_sample(make, make(2, make.size(2, 4), 40), _with_bias, (3, 1), 16, (1, 16), 7), 3
    gated = _sample(make, make(1, 1, 64), blocks.make_int4, (4, 1), 32, (1, 16), 3)
    yield *gated, 2, make(32), make(32), True, 1e-2, "one_plus"
    yield *_sample(make, make(0, 1, 64), blocks.make_plain, (4, 2), 16, (1, 16), 2), 0


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    good: dict[str, Any] = {"x": make(2, 3, 32), "norm_weight": make(32)}
    good |= blocks.named("q_", blocks.make_int4(make, 12, 32))
    good |= blocks.named("k_", blocks.make_plain(make, 4, 32))
    good |= blocks.named("v_", _with_bias(make, 4, 32))
    good |= {"cos": make(1, 3, 4), "sin": make(1, 3, 4)}
    good |= {"key_cache": make(2, 1, 5, 4), "value_cache": make(2, 1, 5, 4), "position": 2}
    good |= {"q_norm_weight": make(4), "k_norm_weight": make(4), "gated": False}
    return blocks.spoilt(
        good | {"eps": 1e-6, "style": "cast_first", "quantize_input": False},
        {"q_weight": good["q_weight"], "gated": True},
        {"k_weight": make(8, 32)},
        {"v_weight": make(8, 32), "v_bias": None},
        *({"cos": make(*shape)} for shape in ((3, 3, 4), (1, 2, 4), (1, 3, 3), (1, 3, 6))),
        {"key_cache": make(1, 1, 5, 4)},
        {"key_cache": make(2, 1, 5, 0)},
        {"key_cache": make(4).expand(2, 1, 5, 4)},
        {"value_cache": make(2, 1, 4, 4)},
        {"value_cache": make(4).expand(2, 1, 5, 4)},
        *({"position": position} for position in (-1, 3, 2**62)),
        {"eps": -1.0},
        {"style": "llama"},
        {"quantize_input": True},
    )


def _workload(make: Maker) -> Args:
    x, heads = make(1, 1, HIDDEN), (HEADS, HEADS // 2)
    head = _sample(make, x, blocks.make_plain, heads, HEAD, (1, HEAD), TOKENS)
    return *head, TOKENS - 1, make(HEAD), make(HEAD)


def _flops(x: Tensor, norm_weight: Tensor, *operands: Any) -> int:
    return 2 * x.numel() * blocks.output_features(operands, 3)


define_op(
    f"pypto::qkv_block(Tensor x, Tensor norm_weight, {blocks.projection_schema('q_', 'k_', 'v_')},"
    " Tensor cos, Tensor sin, Tensor(a!) key_cache, Tensor(b!) value_cache, SymInt position,"
    " Tensor? q_norm_weight=None, Tensor? k_norm_weight=None, bool gated=False, float eps=1e-6,"
    ' str style="cast_first", bool quantize_input=False) -> (Tensor, Tensor)',
    reference=reference,
    fake=_fake,
    npu=host_wrapper("decoding.qkv_block", "qkv_block"),
    samples=_samples,
    bad_samples=_bad_samples,
    axes=f"b _ _, _, {', '.join([blocks.PROJECTION_AXES] * 3)}, ~b _ _, ~b _ _, b _ _ _, b _ _ _,"
    " _, _ -> b _ _ _, b _ _",
    flops=_flops,
    workload=_workload,
)
