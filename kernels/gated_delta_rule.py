"""The gated delta rule on the NPU: a chunked kernel for prefill, and one for a single token.

The chunked kernel follows the equations in ``pypto_ops/ops/_delta_chunks.py``, all in fp32.
"""

import functools
import itertools
from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels._common import (
    FP32,
    aligned,
    cast_to,
    check_matmul_row,
    check_size,
    fuse_into_one_task,
    jit_options,
    own_task,
    pto_dtype,
)
from pypto_ops.npu.graphs import once_per_device
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.ops.gated_delta_rule import L2NORM_EPS

# Tokens in a chunk; a power of two.
CHUNK = 128
# A vector tile of the chunked kernel.
TILE_ROWS = 128
TILE_COLUMNS = 128
# Columns of the state in a tile of the single-token kernel.
STEP_COLUMNS = 64
COMBINE_AXIS = True
STEPS_IN_FLIGHT = 128

# Its exponential is zero, like that of -inf, but it can be multiplied by a mask.
_LEAST_G = -1000.0

# The masks, in the order in which they are stacked. The rest join blocks of 1, 2, 4... tokens.
_UP_TO, _BEFORE, _AFTER, _SAME, _FIRST_JOIN = range(5)


@dataclass(frozen=True)
class _Heads:
    """What a kernel is compiled for. Sizes are padded with zeros to whole cube blocks."""

    keys: int
    values: int
    key_size: int
    value_size: int
    query_scale: float
    l2norm: bool


def _padded(x: torch.Tensor, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """``x``, contiguous and filled out to ``shape`` with zeros."""
    if x.shape == shape:
        return x.to(dtype or x.dtype).contiguous()
    padded = x.new_zeros(shape, dtype=dtype)
    padded[tuple(map(slice, x.shape))] = x
    return padded


@once_per_device
def _masks(device: torch.device) -> torch.Tensor:
    """Entry ``[i, j]`` of each tells how token j stands to token i."""
    j = torch.arange(CHUNK, dtype=torch.int32, device=device)
    i = j[:, None]
    together = [i // 2**level == j // 2**level for level in range(CHUNK.bit_length())]
    joins = [(j < i) & ~half & whole for half, whole in itertools.pairwise(together)]
    return torch.cat([j <= i, j < i, j > i, j == i, *joins]).float()


def _mask(masks: pypto.Tensor, index: int) -> pypto.Tensor:
    return pypto.view(masks, [CHUNK, CHUNK], [index * CHUNK, 0])


def _head(
    x: pypto.Tensor, rows: int, size: int, row: pypto.SymInt, head: pypto.SymInt
) -> pypto.Tensor:
    return cast_to(pypto.view(x, [rows, size], [row, head * size]), FP32)


def _directions(
    q: pypto.Tensor, k: pypto.Tensor, heads: _Heads, axis: int = 1
) -> tuple[pypto.Tensor, ...]:
    if heads.l2norm:
        q, k = (x / pypto.sqrt(pypto.sum(x * x, axis, keepdim=True) + L2NORM_EPS) for x in (q, k))
    return q * heads.query_scale, k


def _product(a: pypto.Tensor, b: pypto.Tensor, **transposed: bool) -> pypto.Tensor:
    pypto.set_cube_tile_shapes([128, 128], [128, 128], [128, 128])
    return pypto.matmul(a, b, FP32, **transposed)


def _decay_of(spans: pypto.Tensor) -> pypto.Tensor:
    return pypto.exp(pypto.sum(spans, -1, keepdim=True))


def _invert(overlap: pypto.Tensor, masks: pypto.Tensor) -> pypto.Tensor:
    """The inverse of the identity plus the strictly lower part of ``overlap``.

    Each round joins the inverses of neighbouring diagonal blocks. A power series would take as many
    products, and overflows when keys repeat.
    """
    inverse = _mask(masks, _SAME) - overlap * _mask(masks, _FIRST_JOIN)
    for level in range(1, CHUNK.bit_length() - 1):
        corners = _product(inverse, _product(overlap, inverse))
        inverse = inverse - corners * _mask(masks, _FIRST_JOIN + level)
    return inverse


def _chunk(
    q: pypto.Tensor,
    k: pypto.Tensor,
    v: pypto.Tensor,
    g: pypto.Tensor,
    beta: pypto.Tensor,
    state: pypto.Tensor,
    masks: pypto.Tensor,
) -> tuple[pypto.Tensor, pypto.Tensor]:
    """The result and the next state. ``g`` is a row, and ``beta`` a column."""
    g = pypto.maximum(g, _LEAST_G)
    g_up_to = _mask(masks, _UP_TO) * g
    from_start, to_end = _decay_of(g_up_to), _decay_of(_mask(masks, _AFTER) * g)
    across = _decay_of(pypto.expand_clone(g, [state.shape[0], CHUNK]))
    # Sums over each span: differences of one running sum would cancel under strong decay.
    decay = pypto.exp(_product(g_up_to, _mask(masks, _BEFORE))) * _mask(masks, _UP_TO)

    scaled_k = k * beta
    inverse = _invert(_product(scaled_k, k, b_trans=True) * decay, masks)
    # Solving for both terms apart keeps the solve out of the chain from state to state.
    recall = _product(inverse, scaled_k * from_start)
    update = _product(inverse, v * beta) - _product(recall, state)

    scores = _product(q, k, b_trans=True) * decay
    out = _product(q * from_start, state) + _product(scores, update)
    written = _product(k * to_end, update, a_trans=True)
    # Merged into the task that finds `across`, this would make the whole chunk wait for the state.
    with own_task():
        return out, state * across + written


def _store(
    result: pypto.Tensor,
    tokens: pypto.SymInt,
    row: pypto.SymInt,
    column: pypto.SymInt,
    out: pypto.Tensor,
) -> None:
    """Writes the first ``tokens`` rows. PyPTO moves a view in one piece, so each is one tile."""
    narrow, size = cast_to(result, out.dtype), result.shape[1]
    for first in range(0, size, TILE_COLUMNS):
        width = min(size - first, TILE_COLUMNS)
        part = pypto.view(narrow, [CHUNK, width], [0, first], valid_shape=[tokens, width])
        pypto.assemble(part, [row, column + first], out)


@functools.cache
def _chunked_kernel(dtype: pypto.DataType, heads: _Heads) -> Kernel:
    key_size, value_size = heads.key_size, heads.value_size
    count, group = heads.values, heads.values // heads.keys
    mask_rows = (_FIRST_JOIN + CHUNK.bit_length() - 1) * CHUNK

    @pypto.frontend.jit(**jit_options(STEPS_IN_FLIGHT))
    def gated_delta_rule_kernel(
        q: pypto.Tensor([pypto.DYNAMIC, heads.keys * key_size], dtype),
        k: pypto.Tensor([pypto.DYNAMIC, heads.keys * key_size], dtype),
        v: pypto.Tensor([pypto.DYNAMIC, count * value_size], dtype),
        g: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC], FP32),
        beta: pypto.Tensor([pypto.DYNAMIC, 1], FP32),
        initial: pypto.Tensor([pypto.DYNAMIC, value_size], FP32),
        masks: pypto.Tensor([mask_rows, CHUNK], FP32),
        out: pypto.Tensor([pypto.DYNAMIC, count * value_size], dtype),
        final: pypto.Tensor([pypto.DYNAMIC, value_size], FP32),
    ):
        pypto.experimental.set_operation_options(combine_axis=COMBINE_AXIS)
        pypto.set_vec_tile_shapes(TILE_ROWS, TILE_COLUMNS)
        batch = g.shape[0] // count
        padded_tokens = g.shape[1]
        tokens = out.shape[0] // batch
        for b in pypto.loop(batch):
            states = pypto.tensor([count * key_size, value_size], FP32)
            states[:] = pypto.view(initial, states.shape, [b * count * key_size, 0])
            # Heads are innermost, so that the steps in flight do not wait on each other's state.
            for token in pypto.loop(0, tokens, CHUNK):
                next_states = pypto.tensor([count * key_size, value_size], FP32)
                for head in pypto.loop(count):
                    row = b * padded_tokens + token
                    gate_row = b * count + head
                    q_chunk, k_chunk = _directions(
                        _head(q, CHUNK, key_size, row, head // group),
                        _head(k, CHUNK, key_size, row, head // group),
                        heads,
                    )
                    result, state = _chunk(
                        q_chunk,
                        k_chunk,
                        _head(v, CHUNK, value_size, row, head),
                        pypto.view(g, [1, CHUNK], [gate_row, token]),
                        pypto.view(beta, [CHUNK, 1], [gate_row * padded_tokens + token, 0]),
                        pypto.view(states, [key_size, value_size], [head * key_size, 0]),
                        masks,
                    )
                    kept = (tokens - token).min(CHUNK)
                    _store(result, kept, b * tokens + token, head * value_size, out)
                    pypto.assemble(state, [head * key_size, 0], next_states)
                states[:] = pypto.clone(next_states)
            pypto.assemble(states, [b * count * key_size, 0], final)

    return gated_delta_rule_kernel


def _step(
    q: pypto.Tensor,
    k: pypto.Tensor,
    v: pypto.Tensor,
    g: pypto.Tensor,
    beta: pypto.Tensor,
    state: pypto.Tensor,
) -> tuple[pypto.Tensor, pypto.Tensor]:
    """The result and the next state, from a column of q and k and a row of the rest."""
    key_size, value_size = state.shape
    # Hardware broadcasts along one axis at a time.
    state = state * pypto.exp(pypto.expand_clone(g, [1, value_size]))
    update = (v - pypto.sum(state * k, 0, keepdim=True)) * beta
    state = state + pypto.expand_clone(update, [key_size, value_size]) * k
    return pypto.sum(state * q, 0, keepdim=True), state


@functools.cache
def _step_kernel(dtype: pypto.DataType, heads: _Heads) -> Kernel:
    key_size, value_size = heads.key_size, heads.value_size
    group = heads.values // heads.keys

    @pypto.frontend.jit(**jit_options(STEPS_IN_FLIGHT))
    def gated_delta_rule_step_kernel(
        q: pypto.Tensor([pypto.DYNAMIC, 1], dtype),
        k: pypto.Tensor([pypto.DYNAMIC, 1], dtype),
        v: pypto.Tensor([pypto.DYNAMIC, value_size], dtype),
        g: pypto.Tensor([pypto.DYNAMIC, 1], FP32),
        beta: pypto.Tensor([pypto.DYNAMIC, 1], FP32),
        initial: pypto.Tensor([pypto.DYNAMIC, value_size], FP32),
        out: pypto.Tensor([pypto.DYNAMIC, value_size], dtype),
        final: pypto.Tensor([pypto.DYNAMIC, value_size], FP32),
    ):
        pypto.experimental.set_operation_options(combine_axis=COMBINE_AXIS)
        for head in pypto.loop(v.shape[0]):
            fuse_into_one_task()
            pypto.set_vec_tile_shapes(128, STEP_COLUMNS)
            q_column, k_column = _directions(
                _head(q, key_size, 1, head // group * key_size, 0),
                _head(k, key_size, 1, head // group * key_size, 0),
                heads,
                axis=0,
            )
            result, state = _step(
                q_column,
                k_column,
                _head(v, 1, value_size, head, 0),
                _head(g, 1, 1, head, 0),
                _head(beta, 1, 1, head, 0),
                pypto.view(initial, [key_size, value_size], [head * key_size, 0]),
            )
            pypto.assemble(cast_to(result, dtype), [head, 0], out)
            pypto.assemble(state, [head * key_size, 0], final)

    return gated_delta_rule_step_kernel


def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor | None,
    l2norm: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    dtype = pto_dtype(q.dtype)
    batch, tokens, key_heads, key_size = k.shape
    count, value_size = v.shape[2:]
    heads = _Heads(key_heads, count, aligned(key_size), aligned(value_size), key_size**-0.5, l2norm)
    if tokens > 1 and dtype == FP32 and not l2norm:  # Only then does a product read k in place.
        check_matmul_row(key_heads * heads.key_size)
    # A padded token neither decays the state nor writes to it.
    length = 1 if tokens == 1 else -(-tokens // CHUNK) * CHUNK
    key_shape = batch, length, key_heads, heads.key_size
    value_shape = batch, length, count, heads.value_size
    state_shape = batch, count, heads.key_size, heads.value_size
    check_size(
        *(torch.empty(shape, device="meta") for shape in (key_shape, value_shape, state_shape))
    )

    if initial_state is None:
        initial = v.new_zeros(state_shape, dtype=torch.float32)
    else:
        initial = _padded(initial_state, *state_shape, dtype=torch.float32)
    if tokens == 0:
        return v.new_empty(v.shape), initial[..., :key_size, :value_size]
    q, k, v = _padded(q, *key_shape), _padded(k, *key_shape), _padded(v, *value_shape)
    g, beta = (_padded(x.mT, batch, count, length, dtype=torch.float32) for x in (g, beta))
    out, final = v.new_empty(batch, tokens, count, heads.value_size), torch.empty_like(initial)

    rest = g.view(-1, length), beta.view(-1, 1), initial.flatten(0, 2)
    if tokens == 1:
        sequences = q.view(-1, 1), k.view(-1, 1), v.flatten(0, 2)
        launch(
            _step_kernel(dtype, heads), *sequences, *rest, out.flatten(0, 2), final.flatten(0, 2)
        )
    else:
        q, k, v, out_rows = (x.flatten(2).flatten(0, 1) for x in (q, k, v, out))
        kernel, masks = _chunked_kernel(dtype, heads), _masks(v.device)
        launch(kernel, q, k, v, *rest, masks, out_rows, final.flatten(0, 2))
    return out[..., :value_size], final[..., :key_size, :value_size]
