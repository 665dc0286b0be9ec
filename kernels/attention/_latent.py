"""What the kernels of latent attention share: three stages for each chunk of tokens.

1. Each head's queries are multiplied by its key map, and are then *absorbed*.
2. Each token's heads attend to the latents, and leave their *mixed* latents.
3. Those are multiplied by each head's value map.

The first and last stage take many tokens of a head at once, and the second many heads of a token.
So the scratch memory between them is given to the kernel twice, in both shapes.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pypto
import torch

from pypto_ops.kernels.attention._attention import (
    check_head_limits,
    check_scale,
    is_ragged,
    product,
    window,
)
from pypto_ops.kernels.attention._prefill import Heads
from pypto_ops.kernels.attention._token_heads import (
    TokenHeads,
    heads_at_once,
    merge_tiles,
    tile_rows,
)
from pypto_ops.kernels.products._products import CUBE_TASKS
from pypto_ops.kernels.shared.common import (
    FP32,
    MAX_MATMUL_ROW,
    aligned,
    as_rows,
    barrier,
    cast_to,
    check_size,
    jit_options,
    largest_divisor,
    part_of,
    staged,
    steps_within_workspace,
)
from pypto_ops.kernels.shared.entries import Argument, Parameter, entry
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.attention._attention_reference import scale_or_default

# The tokens of a chunk: FEW_TOKENS if that holds them all, and otherwise MANY_TOKENS.
FEW_TOKENS, MANY_TOKENS = 16, 128
# The most heads in a step of the first and last stage, and the most heads times tokens.
MAPPED_HEADS, MAPPED_ROWS = 128, 4096


@dataclass(frozen=True)
class Latent:
    """What is compiled in."""

    dtype: torch.dtype
    heads: int
    plain: int
    rope: int
    value_size: int
    rank: int
    scale: float
    chunk: int
    keys: int = 0  # The keys of a loop step.
    is_short: bool = False  # Whether one step holds all the keys, which saves three loop bodies.
    copies: bool = True  # Whether a step may copy its keys to the workspace.

    @classmethod
    def of(
        cls, query: torch.Tensor, rope: int, weight: torch.Tensor, scale: float | None
    ) -> "Latent":
        """``query`` is [tokens, heads, size]."""
        (tokens, heads, size), rank = query.shape, weight.shape[1]
        plain = size - rope
        value_size = len(weight) // heads - plain
        check_head_limits(query.dtype, plain, rank, max(size, value_size))
        if is_ragged(*(sizes := (plain, rope, value_size, rank))):
            raise Unsupported(f"the kernel takes sizes that 16 divides, not {list(sizes)}")
        check_size(query, weight, query[..., :1].expand(-1, -1, value_size))
        scale = scale_or_default(query, scale)
        check_scale(scale)
        chunk = FEW_TOKENS if tokens <= FEW_TOKENS else MANY_TOKENS
        return cls(query.dtype, heads, *sizes, scale, chunk)

    @property
    def rows(self) -> int:
        """The heads that attend together."""
        return heads_at_once(self.heads)

    @property
    def mapped_heads(self) -> int:
        """The heads in a step of the first and last stage."""
        most = MAPPED_HEADS, MAPPED_ROWS // self.chunk, MAX_MATMUL_ROW // (self.plain + self.rope)
        return largest_divisor(self.heads, min(most))

    @property
    def step_bytes(self) -> int:
        """What a step passes between its tasks, fitted to what PyPTO asks for."""
        itemsize, rows = self.dtype.itemsize, aligned(self.rows)
        copied = 3 * self.copies * self.keys * (self.rank + self.rope) * itemsize
        width = max(3 * self.plain, 2 * (self.plain + self.rope))
        queries = self.chunk * self.mapped_heads * width * itemsize
        return max(rows * (12 * self.keys + 32 * self.rank) + copied, queries)


class Stages(NamedTuple):
    """The kernel's first tensors. Those ``by_head`` have a row for each head of each token."""

    query: pypto.Tensor
    query_by_head: pypto.Tensor
    weight: pypto.Tensor
    absorbed: pypto.Tensor
    absorbed_by_head: pypto.Tensor
    # These two have the heads first: a token's row would be too long for a cube core to load.
    mixed: pypto.Tensor
    mixed_by_token: pypto.Tensor
    out: pypto.Tensor


@dataclass(frozen=True)
class Chunk:
    spec: Latent
    tensors: Stages
    first: pypto.SymbolicScalar

    @property
    def count(self) -> pypto.SymbolicScalar:
        return (self.tensors.query.shape[0] - self.first).min(self.spec.chunk)

    def _columns(
        self, matrix: pypto.Tensor, corner: list[pypto.SymInt], width: int
    ) -> pypto.Tensor:
        return window(matrix, corner, [self.spec.chunk, width], [self.count, width])

    def _map(self, head: pypto.SymInt, first: int, rows: int) -> pypto.Tensor:
        spec = self.spec
        corner, shape = [head * (spec.plain + spec.value_size) + first, 0], [rows, spec.rank]
        return window(self.tensors.weight, corner, shape, [rows, spec.rank])

    def absorb(self, head: pypto.SymInt, heads: int) -> None:
        spec, size = self.spec, self.spec.plain + self.spec.rope
        queries = staged(self._columns(self.tensors.query, [self.first, head * size], heads * size))
        for each in range(heads):
            plain = part_of(queries, 1, each * size, spec.plain)
            absorbed = product(plain, self._map(head + each, 0, spec.plain), plain.dtype)
            pypto.assemble(absorbed, [0, (head + each) * spec.rank], self.tensors.absorbed)

    def project(self, head: pypto.SymInt, heads: int) -> None:
        spec = self.spec
        for each in (head + offset for offset in range(heads)):
            mixed = self._columns(self.tensors.mixed_by_token, [each * spec.chunk, 0], spec.rank)
            value_map = self._map(each, spec.plain, spec.value_size)
            result = product(mixed, value_map, mixed.dtype, transposed=True)
            pypto.assemble(result, [self.first, each * spec.value_size], self.tensors.out)


class LatentHeads(TokenHeads):
    """Some heads of one of a chunk's tokens, from ``head`` on."""

    def __init__(self, chunk: Chunk, token: pypto.SymInt, head: pypto.SymInt) -> None:
        self.spec, tensors = chunk.spec, chunk.tensors
        offset, rank = token - chunk.first, self.spec.rank
        query = Heads(tensors.absorbed_by_head, [offset * self.spec.heads + head, 0], rank)
        out = Heads(tensors.mixed, [head, offset * rank], rank)
        super().__init__(self.spec.rows, self.spec.keys, query, out)
        corner = [token * self.spec.heads + head, self.spec.plain]
        self.rotary = Heads(tensors.query_by_head, corner, self.spec.rope)

    @abstractmethod
    def rotary_keys(self, start: pypto.SymInt, keys: pypto.SymInt, is_last: bool) -> pypto.Tensor:
        """As `read`."""

    def adjust(
        self, scores: pypto.Tensor, start: pypto.SymInt, keys: pypto.SymInt, is_last: bool
    ) -> pypto.Tensor:
        if self.spec.rope:
            operands = self.queries_in(self.rotary), self.rotary_keys(start, keys, is_last)
            rotary = product(*operands, FP32, transposed=True)
            self.tile_for(scores)
            scores = scores + rotary
        return scores * self.spec.scale

    def attend_to(self, reach: pypto.SymbolicScalar) -> None:
        """The first ``reach`` keys. Without any, the result is zeros."""
        if self.spec.is_short:
            self.attend_at_once(reach, 0)
        else:
            self.attend(reach)
        for _ in pypto.loop(1 - reach.min(1)):
            shape = [self.count, self.spec.rank]
            tile_rows(self.spec.rank)
            self._write(cast_to(pypto.full(shape, 0.0, FP32), self.out.matrix.dtype))


def head_sets(spec: Latent) -> Iterator[pypto.SymInt]:
    """Opens a loop over the sets of heads that attend together, if there are several."""
    yield from [0] if spec.rows == spec.heads else pypto.loop(0, spec.heads, spec.rows)


def run_stages(spec: Latent, tensors: Stages, attend: Callable[[Chunk], None]) -> None:
    """PyPTO does not know that two tensors alias, so each stage needs a barrier."""
    heads = spec.mapped_heads
    merged = {-1: -(-heads // CUBE_TASKS)}
    mapping = {"cube_nbuffer_setting": merged, "vec_nbuffer_setting": {-1: 1}}
    pypto.experimental.set_operation_options(combine_axis=True)
    for first in pypto.loop(0, tensors.query.shape[0], spec.chunk):
        chunk = Chunk(spec, tensors, first)
        for head in pypto.loop(0, spec.heads, heads):
            pypto.set_pass_options(**mapping)
            chunk.absorb(head, heads)
        for _ in barrier():
            merge_tiles()
            attend(chunk)
        for head in pypto.loop(0, spec.heads, heads, submit_before_loop=True):
            pypto.set_pass_options(**mapping)
            chunk.project(head, heads)


# Takes the spec, the `Stages`, a kernel's own tensors and its own constants.
Body = Callable[..., None]


@functools.cache
def _kernel(
    body: Body, spec: Latent, parameters: tuple[tuple[str, Parameter], ...], *constants: Any
) -> Kernel:
    def run(tensors: list[pypto.Tensor]) -> None:
        count = len(Stages._fields)
        body(spec, Stages(*tensors[:count]), tensors[count:], *constants)

    options = jit_options(steps_within_workspace(spec.step_bytes))
    return entry(f"{body.__name__.strip('_')}_kernel", dict(parameters), run, options)


def launch_stages(
    body: Body,
    spec: Latent,
    query: torch.Tensor,
    weight: torch.Tensor,
    own: dict[str, Argument],
    *constants: Any,
) -> torch.Tensor:
    """``query`` and the result are [tokens, heads, size]."""
    query = query.contiguous()
    absorbed = query.new_empty(spec.chunk, spec.heads, spec.rank)
    mixed = query.new_empty(spec.heads, spec.chunk, spec.rank)
    out = query.new_empty(*query.shape[:2], spec.value_size)
    given = [query.flatten(1), as_rows(query), as_rows(weight)]
    given += absorbed.flatten(1), as_rows(absorbed), mixed.flatten(1), as_rows(mixed)
    stages = (Argument(each, 1) for each in (*given, out.flatten(1)))
    arguments = dict(zip(Stages._fields, stages, strict=True)) | own
    parameters = tuple((name, each.parameter) for name, each in arguments.items())
    launch(_kernel(body, spec, parameters, *constants), *(t for t, _ in arguments.values()))
    return out
