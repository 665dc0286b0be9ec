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
    largest_divisor,
    own_task,
    pto_dtype,
    steps_within_workspace,
    trimmed,
)
from pypto_ops.npu.graphs import once_per_device
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.gated_delta_rule import L2NORM_EPS

# Tokens in a chunk; a power of two.
CHUNK = 128
# A vector tile of the chunked kernel.
TILE_ROWS = 128
TILE_COLUMNS = 128
# The most elements of state that the heads which advance through the chunks together may hold.
STATE_ELEMENTS = 16 * 128 * 128
# Elements of the state in a tile of the single-token kernel, and in one of its tasks.
STEP_TILE_ELEMENTS = 8192
STEP_TASK_ELEMENTS = 16384
COMBINE_AXIS = True

# Its exponential is zero, like that of -inf, but it can be multiplied by a mask.
_LEAST_G = -1000.0

# The masks, in the order in which they are stacked. The rest join blocks of 1, 2, 4... tokens.
_UP_TO, _BEFORE, _AFTER, _SAME, _FIRST_JOIN = range(5)


@dataclass(frozen=True)
class Heads:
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


def load_head(
    x: pypto.Tensor, rows: int, size: int, row: pypto.SymInt, head: pypto.SymInt
) -> pypto.Tensor:
    return cast_to(pypto.view(x, [rows, size], [row, head * size]), FP32)


def _length(x: pypto.Tensor) -> pypto.Tensor:
    length = pypto.sqrt(pypto.sum(x * x, 1, keepdim=True) + L2NORM_EPS)
    # Under `combine_axis`, a single row's result may overwrite the broadcast that it reads.
    return pypto.expand_clone(length, x.shape) if x.shape[0] == 1 else length


def directions(q: pypto.Tensor, k: pypto.Tensor, heads: Heads) -> tuple[pypto.Tensor, ...]:
    if heads.l2norm:
        q, k = q / _length(q), k / _length(k)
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


def _chunk_bytes(heads: Heads, together: int) -> int:
    """Workspace for one step in flight: what its tasks pass on, and room for the states."""
    state = heads.key_size * heads.value_size
    passed = CHUNK * (30 * CHUNK + 8 * (heads.key_size + heads.value_size)) + 2 * state
    return 4 * (passed + 2 * together * state)


@functools.cache
def _chunked_kernel(dtype: pypto.DataType, heads: Heads) -> Kernel:
    key_size, value_size = heads.key_size, heads.value_size
    count, group = heads.values, heads.values // heads.keys
    mask_rows = (_FIRST_JOIN + CHUNK.bit_length() - 1) * CHUNK
    together = largest_divisor(count, min(STATE_ELEMENTS // (key_size * value_size), count))

    @pypto.frontend.jit(**jit_options(steps_within_workspace(_chunk_bytes(heads, together))))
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
        padded_tokens = g.shape[1]
        tokens = out.shape[0] // (g.shape[0] // count)
        for first in pypto.loop(0, g.shape[0], together):
            states = pypto.tensor([together * key_size, value_size], FP32)
            states[:] = pypto.view(initial, states.shape, [first * key_size, 0])
            # Heads are innermost, so that the steps in flight do not wait on each other's state.
            for token in pypto.loop(0, tokens, CHUNK):
                next_states = pypto.tensor([together * key_size, value_size], FP32)
                for member in pypto.loop(together):
                    gate_row = first + member
                    b, head = gate_row // count, gate_row % count
                    row = b * padded_tokens + token
                    q_chunk, k_chunk = directions(
                        load_head(q, CHUNK, key_size, row, head // group),
                        load_head(k, CHUNK, key_size, row, head // group),
                        heads,
                    )
                    result, state = _chunk(
                        q_chunk,
                        k_chunk,
                        load_head(v, CHUNK, value_size, row, head),
                        pypto.view(g, [1, CHUNK], [gate_row, token]),
                        pypto.view(beta, [CHUNK, 1], [gate_row * padded_tokens + token, 0]),
                        pypto.view(states, [key_size, value_size], [member * key_size, 0]),
                        masks,
                    )
                    kept = trimmed(result, [(tokens - token).min(CHUNK), value_size])
                    corner = [b * tokens + token, head * value_size]
                    pypto.assemble(cast_to(kept, dtype), corner, out)
                    pypto.assemble(state, [member * key_size, 0], next_states)
                states[:] = pypto.clone(next_states)
            pypto.assemble(states, [first * key_size, 0], final)

    return gated_delta_rule_kernel


def _as_column(row: pypto.Tensor) -> pypto.Tensor:
    """Under `combine_axis` a column that is loaded, and then cast, can come out wrong."""
    block = aligned(1, itemsize=4)
    pypto.set_vec_tile_shapes(block, TILE_ROWS)
    spread = pypto.transpose(pypto.expand_clone(row, [block, row.shape[1]]), 0, 1)
    pypto.set_vec_tile_shapes(TILE_ROWS, block)
    return pypto.amax(spread, -1, keepdim=True)


def _recall(state: pypto.Tensor, column: pypto.Tensor) -> pypto.Tensor:
    """``column.T @ state``.

    A sum along the last axis but one would switch `combine_axis` off for all that leads to it, and
    each row's broadcast would wait on the scalar unit.
    """
    (rows, columns), tile = state.shape, pypto.get_vec_tile_shapes()
    terms = pypto.reshape(state * column, [rows, 1, columns])
    pypto.set_vec_tile_shapes(tile[0], 1, tile[1])
    total = pypto.sum(terms, 0, keepdim=True)
    pypto.set_vec_tile_shapes(*tile)
    return pypto.reshape(total, [1, columns])


def advance(
    q: pypto.Tensor,
    k: pypto.Tensor,
    v: pypto.Tensor,
    g: pypto.Tensor,
    beta: pypto.Tensor,
    state: pypto.Tensor,
) -> tuple[pypto.Tensor, pypto.Tensor]:
    """The result and the next state, from a row of each of the others."""
    key_size, columns = state.shape
    q, k = _as_column(q), _as_column(k)
    pypto.set_vec_tile_shapes(TILE_ROWS, aligned(STEP_TILE_ELEMENTS // key_size))
    # Hardware broadcasts along one axis at a time.
    state = state * pypto.exp(pypto.expand_clone(g, [1, columns]))
    update = (v - _recall(state, k)) * pypto.expand_clone(beta, [1, columns])
    state = state + pypto.expand_clone(update, [key_size, columns]) * k
    return _recall(state, q), state


@functools.cache
def _step_kernel(dtype: pypto.DataType, heads: Heads) -> Kernel:
    key_size, value_size = heads.key_size, heads.value_size
    group, unit = heads.values // heads.keys, aligned(1)
    # The columns of a state do not depend on one another.
    columns = unit * largest_divisor(value_size // unit, STEP_TASK_ELEMENTS // (key_size * unit))

    @pypto.frontend.jit(**jit_options())
    def gated_delta_rule_step_kernel(
        q: pypto.Tensor([pypto.DYNAMIC, key_size], dtype),
        k: pypto.Tensor([pypto.DYNAMIC, key_size], dtype),
        v: pypto.Tensor([pypto.DYNAMIC, value_size], dtype),
        g: pypto.Tensor([pypto.DYNAMIC, 1], FP32),
        beta: pypto.Tensor([pypto.DYNAMIC, 1], FP32),
        initial: pypto.Tensor([pypto.DYNAMIC, value_size], FP32),
        out: pypto.Tensor([pypto.DYNAMIC, value_size], dtype),
        final: pypto.Tensor([pypto.DYNAMIC, value_size], FP32),
    ):
        pypto.experimental.set_operation_options(combine_axis=COMBINE_AXIS)
        for head in pypto.loop(v.shape[0]):
            for column in pypto.loop(0, value_size, columns):
                fuse_into_one_task()
                pypto.set_vec_tile_shapes(1, key_size)
                q_row, k_row = directions(
                    load_head(q, 1, key_size, head // group, 0),
                    load_head(k, 1, key_size, head // group, 0),
                    heads,
                )
                pypto.set_vec_tile_shapes(1, columns)
                result, state = advance(
                    q_row,
                    k_row,
                    cast_to(pypto.view(v, [1, columns], [head, column]), FP32),
                    pypto.view(g, [1, 1], [head, 0]),
                    pypto.view(beta, [1, 1], [head, 0]),
                    pypto.view(initial, [key_size, columns], [head * key_size, column]),
                )
                pypto.assemble(cast_to(result, dtype), [head, column], out)
                pypto.assemble(state, [head * key_size, column], final)

    return gated_delta_rule_step_kernel


def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor | None,
    l2norm: bool,
    offsets: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    if offsets is not None:
        raise Unsupported("the kernel takes no offsets")
    dtype = pto_dtype(q.dtype)
    batch, tokens, key_heads, key_size = k.shape
    count, value_size = v.shape[2:]
    heads = Heads(key_heads, count, aligned(key_size), aligned(value_size), key_size**-0.5, l2norm)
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
        sequences = (x.flatten(0, 2) for x in (q, k, v))
        launch(
            _step_kernel(dtype, heads), *sequences, *rest, out.flatten(0, 2), final.flatten(0, 2)
        )
    else:
        q, k, v, out_rows = (x.flatten(2).flatten(0, 1) for x in (q, k, v, out))
        kernel, masks = _chunked_kernel(dtype, heads), _masks(v.device)
        launch(kernel, q, k, v, *rest, masks, out_rows, final.flatten(0, 2))
    return out[..., :value_size], final[..., :key_size, :value_size]
