"""Qwen3's per-head RMSNorm of queries and keys, and their rotary embedding, in one op."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from pypto_ops.core.define import define_op
from pypto_ops.core.maker import Maker
from pypto_ops.core.op import Args
from pypto_ops.npu.dispatch import host_wrapper
from pypto_ops.ops.norms import rms_norm, rope
from pypto_ops.ops.norms._rows import check_rows, empty_rows
from pypto_ops.ops.shared.common import check_grad
from pypto_ops.ops.shared.long_shapes import GROUPED_ROWS, NARROW_ROWS, WIDE_ROW
from pypto_ops.ops.shared.workloads import HEAD, HEADS, make_heads, make_tables

# rope's `interleaved` and `offset`: half-split pairs, from the first channel.
PAIRING = False, 0


def reference(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    style: str,
) -> tuple[Tensor, ...]:
    return tuple(
        rope.reference(rms_norm.reference(x, weight, eps, style), cos, sin, *PAIRING)
        for x, weight in ((q, q_weight), (k, k_weight))
    )


def backward_reference(
    grad_q: Tensor, grad_k: Tensor, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor,
    cos: Tensor, sin: Tensor, eps: float, style: str,
) -> tuple[Tensor, ...]:  # fmt: skip
    (grad_q, grad_q_weight), (grad_k, grad_k_weight) = (
        rms_norm.backward_reference(
            rope.backward_reference(grad, cos, sin, *PAIRING), x, weight, eps, style
        )
        for grad, x, weight in ((grad_q, q, q_weight), (grad_k, k, k_weight))
    )
    return grad_q, grad_k, grad_q_weight, grad_k_weight


def _fake(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float,
    style: str,
) -> tuple[Tensor, ...]:  # fmt: skip
    results = []
    for name, x, weight in (("q", q, q_weight), ("k", k, k_weight)):
        check_rows(x, name)
        rms_norm.check_norm(x, weight, f"{name}_weight", eps, style)
        normed = empty_rows(x, rms_norm.normed_dtype(x.dtype, weight, style))
        results.append(rope.fake(normed, cos, sin, *PAIRING, name=name))
    return tuple(results)


def _backward_fake(
    grad_q: Tensor, grad_k: Tensor, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor,
    cos: Tensor, sin: Tensor, eps: float, style: str,
) -> tuple[Tensor, ...]:  # fmt: skip
    rotated_q, rotated_k = _fake(q, k, q_weight, k_weight, cos, sin, eps, style)
    check_grad(grad_q, "grad_q", rotated_q)
    check_grad(grad_k, "grad_k", rotated_k)
    return (
        empty_rows(q, q.dtype),
        empty_rows(k, k.dtype),
        rms_norm.empty_weight_grad(q, q_weight),
        rms_norm.empty_weight_grad(k, k_weight),
    )


def _backward(
    needs: Sequence[bool], grad_q: Tensor, grad_k: Tensor, q: Tensor, k: Tensor, q_weight: Tensor,
    k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float, style: str,
) -> Args:  # fmt: skip
    grads = _qk_norm_rope_backward(grad_q, grad_k, q, k, q_weight, k_weight, cos, sin, eps, style)
    if not any(needs[4:6]):
        return grads
    (q_cos, q_sin), (k_cos, k_sin) = (
        rope.table_gradients(grad, rms_norm.rms_norm(x, weight, eps, style), cos, sin, *PAIRING)
        for grad, x, weight in ((grad_q, q, q_weight), (grad_k, k, k_weight))
    )
    return *grads, q_cos + k_cos, q_sin + k_sin


def _samples(make: Maker) -> Iterator[Args]:
    tokens = make.size(2, 20)
    q, k = (make(2, tokens, heads, 16).transpose(1, 2) for heads in (4, 2))
    yield q, k, make(16), make(16), make(2, 1, tokens, 16), make(2, 1, tokens, 16)
    q, k, cos, sin = (make(tokens, *shape) for shape in ((3, 11), (1, 11), (1, 6), (1, 6)))
    yield q, k, make(11), make(11), cos, sin, 1e-2, "one_plus"
    yield make(0, 2, 8), make(0, 1, 8), make(8), make(8), make(0, 1, 8), make(0, 1, 8)
    if make.long:
        sizes = [(rows, 5, 4, WIDE_ROW // 5) for rows in GROUPED_ROWS] + [(NARROW_ROWS, 4, 2, 16)]
        for rows, *heads, width in sizes:
            q, k = (make(rows, count, width) for count in heads)
            yield q, k, make(width), make(width), make(rows, 1, width), make(rows, 1, width)


def _bad_samples(make: Maker) -> Iterator[tuple[str, Args]]:
    good = {"q": make(3, 8), "k": make(3, 8), "q_weight": make(8), "k_weight": make(8)}
    good |= {"cos": make(3, 8), "sin": make(3, 8)}
    for name in good:
        yield name, tuple((good | {name: make()}).values())
    yield "cos", tuple((good | {"k": make(2, 8)}).values())
    yield "eps", (*good.values(), -1.0)
    yield "style", (*good.values(), 1e-6, "qwen")


def _workload(make: Maker) -> Args:
    q, k = make_heads(make, HEADS), make_heads(make, HEADS // 2)
    return q, k, make(HEAD), make(HEAD), *make_tables(make)


_qk_norm_rope_backward = define_op(
    "pypto::_qk_norm_rope_backward(Tensor grad_q, Tensor grad_k, Tensor q, Tensor k,"
    " Tensor q_weight, Tensor k_weight, Tensor cos, Tensor sin, float eps, str style)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    reference=backward_reference,
    npu=host_wrapper("norms.qk_norm_rope", "qk_norm_rope_backward"),
    fake=_backward_fake,
    axes="... _, ... _, ... _, ... _, _, _, ~... _, ~... _ -> ... _, ... _, _, _",
)

define_op(
    "pypto::qk_norm_rope(Tensor q, Tensor k, Tensor q_weight, Tensor k_weight, Tensor cos,"
    ' Tensor sin, float eps=1e-6, str style="cast_first") -> (Tensor, Tensor)',
    reference=reference,
    npu=host_wrapper("norms.qk_norm_rope", "qk_norm_rope"),
    fake=_fake,
    backward=_backward,
    samples=_samples,
    bad_samples=_bad_samples,
    axes="... _, ... _, _, _, ~... _, ~... _ -> ... _, ... _",
    workload=_workload,
)
