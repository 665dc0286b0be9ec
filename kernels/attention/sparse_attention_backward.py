"""The gradients of `sparse_attention` on the NPU, a query to a loop step.

All of a query's keys are one block, so its softmax is simply computed again. Many queries choose a
key, and each adds to that key's gradients in device memory, in fp32. PyPTO runs those
additions step after step, so their order is fixed.
"""

import functools
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels.attention._attention import (
    FLOOR,
    TILE_ELEMENTS,
    operand,
    product,
    shares,
    window,
)
from pypto_ops.kernels.attention._chosen import Chosen, index_operands, padded
from pypto_ops.kernels.attention._token_heads import merge_tiles, sizes_of, tile_rows
from pypto_ops.kernels.attention.sparse_attention import Sparse, by_head
from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    as_rows,
    cast_to,
    check_size,
    jit_options,
    power_of_two_within,
    pto_dtype,
    steps_within_workspace,
)
from pypto_ops.npu.launch import Kernel, launch

# The fewest rows of the keys' gradients that are compiled in.
LEAST_ROOM = 4096


@dataclass(frozen=True)
class _Tensors:
    grad: pypto.Tensor
    query: pypto.Tensor
    key: pypto.Tensor
    value: pypto.Tensor
    indices: pypto.Tensor
    table: pypto.Tensor
    sizes: pypto.Tensor
    grad_query: pypto.Tensor
    grad_key: pypto.Tensor
    grad_value: pypto.Tensor


def _add_rows(sums: pypto.Tensor, places: pypto.Tensor, terms: pypto.Tensor) -> None:
    size = terms.shape[1]
    pypto.set_vec_tile_shapes(min(power_of_two_within(TILE_ELEMENTS // size), 128), size)
    pypto.index_put_(sums, (places,), terms, accumulate=True)


def _step(spec: Sparse, tensors: _Tensors, row: pypto.SymbolicScalar) -> None:
    """The heads from ``row`` on that share a key head."""
    keys, rows, dtype = tensors.sizes.shape[1], aligned(spec.rows), tensors.query.dtype
    chosen = Chosen(tensors.indices, tensors.table, spec.capacity, row // spec.heads, keys)
    places = chosen.places(spec.first_key(tensors.key, tensors.query, tensors.sizes, row))

    def own(matrix: pypto.Tensor) -> pypto.Tensor:
        size = matrix.shape[1]
        heads = window(matrix, [row, 0], [rows, size], [spec.rows, size])
        return operand(heads, size, rows_exist=spec.rows == rows)

    def times(left: pypto.Tensor, cache: pypto.Tensor, transposed: bool) -> pypto.Tensor:
        return product(left, chosen.gather(cache, places, rows, transposed), FP32, transposed)

    queries, grad = own(tensors.query), own(tensors.grad)
    scores, grads = times(queries, tensors.key, True), times(grad, tensors.value, True)
    tile_rows(spec.capacity)
    scores = chosen.hide(scores * spec.scale)
    weights = pypto.exp(scores - pypto.maximum(pypto.amax(scores, -1, keepdim=True), FLOOR))
    weights = shares(weights, pypto.sum(weights, -1, keepdim=True))
    weighted = weights * grads
    grads = cast_to(weighted - weights * pypto.sum(weighted, -1, keepdim=True), dtype)
    weights = cast_to(weights, dtype)
    sums = times(grads, tensors.key, False)
    result = cast_to(chosen.unless_empty(sums) * spec.scale, dtype)
    pypto.assemble(result, [row, 0], tensors.grad_query)
    listed = chosen.targets(places)
    _add_rows(tensors.grad_key, listed, product(grads, queries, FP32, left_transposed=True))
    _add_rows(tensors.grad_value, listed, product(weights, grad, FP32, left_transposed=True))


@functools.cache
def _kernel(spec: Sparse, room: int) -> Kernel:
    """``room`` is the rows of the keys' gradients: `index_put_` takes no dynamic axis."""
    dtype, dynamic = pto_dtype(spec.dtype), pypto.DYNAMIC
    size, value_size = spec.size, spec.value_size
    step_bytes = spec.capacity * (20 * aligned(spec.rows) + 4 * (size + value_size))

    @pypto.frontend.jit(**jit_options(steps_within_workspace(step_bytes)))
    def sparse_attention_backward_kernel(
        grad: pypto.Tensor([dynamic, value_size], dtype),
        query: pypto.Tensor([dynamic, size], dtype),
        key: pypto.Tensor([dynamic, size], dtype),
        value: pypto.Tensor([dynamic, value_size], dtype),
        indices: pypto.Tensor([dynamic, dynamic], pypto.DT_INT32),
        table: pypto.Tensor([1, 1], pypto.DT_INT32),
        sizes: pypto.Tensor([dynamic, dynamic], dtype),  # From `sizes_of`.
        grad_query: pypto.Tensor([dynamic, size], dtype),
        grad_key: pypto.Tensor([room, size], FP32),
        grad_value: pypto.Tensor([room, value_size], FP32),
    ):
        pypto.experimental.set_operation_options(combine_axis=True)
        merge_tiles()
        read = grad, query, key, value, indices, table, sizes
        tensors = _Tensors(*read, grad_query, grad_key, grad_value)
        for row in pypto.loop(0, query.shape[0], spec.rows):
            _step(spec, tensors, row)

    return sparse_attention_backward_kernel


def sparse_attention_backward(
    grad: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    indices: torch.Tensor,
    scale: float | None,
    out: torch.Tensor | None = None,
    top: torch.Tensor | None = None,
    total: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    spec, (batch, _, keys, _) = Sparse.of(query, value, indices, scale), key.shape
    count = key.shape[:3].numel()
    room = max(1 << count.bit_length(), LEAST_ROOM)
    check_size(torch.empty(room, max(spec.size, spec.value_size), device="meta"))
    listed, caches = index_operands(indices, keys), [as_rows(padded(t)) for t in (key, value)]
    rows = by_head(query)
    grad_query = torch.empty_like(rows)
    sums = [each.new_zeros(room, each.shape[1], dtype=torch.float32) for each in caches]
    launch(
        _kernel(spec, room),
        *(by_head(grad), rows, *caches, *listed, sizes_of(caches[0], batch, keys)),
        *(grad_query, *sums),
    )
    grad_key, grad_value = (each[1 : count + 1].unflatten(0, key.shape[:3]) for each in sums)
    grad_query = grad_query.unflatten(0, (batch, -1, spec.heads)).transpose(1, 2)
    pairs = (grad_query, query), (grad_key.mul_(spec.scale), key), (grad_value, value)
    return [each[..., : like.shape[3]].to(like.dtype) for each, like in pairs]
