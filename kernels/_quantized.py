"""Sub-kernels for quantised weights: expanding their rows, and making tokens ready to meet them.

A packed weight is read as int16, the one dtype that PyPTO can shift. Field `p` of every word makes
up plane `p`, and the planes of a row are left side by side: interleaving them would cost more than
all the rest. Tokens, which are few, are put in the same order instead.
"""

from dataclasses import dataclass

import pypto
import torch

from pypto_ops.kernels._common import FP32, aligned, cast_to, check_size, own_task, pto_dtype
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops._quantized import HALF_SPAN, fields_per_element

# One tile of a stored weight.
TILE_BYTES = 16 << 10
# One tile of tokens, in fp32, and how many of them one task rounds.
TOKEN_TILE = 12_288
TOKEN_TILES_PER_TASK = 2
# The elements of a weight that one task expands. It also takes whole words of zero points.
TASK_ELEMENTS = 128 << 10
LEAST_TASK_ROWS = 8
# A longer row would give a task too many operations.
MAX_SIZE = 32_768


@dataclass(frozen=True)
class Format:
    """All that a kernel is compiled for, of one weight."""

    features: int
    size: int
    groups: int
    bits: int
    packed: bool
    scale_dtype: pypto.DataType
    has_zero_point: bool

    @classmethod
    def of(
        cls, weight: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor | None, bits: int
    ) -> "Format":
        size = weight.shape[1] * fields_per_element(weight, bits)
        if not 0 < size <= MAX_SIZE:
            raise Unsupported(f"the kernel takes 1 to {MAX_SIZE} input features, not {size}")
        check_size(weight.new_empty(len(weight), size, device="meta"))
        packed, scale_dtype = weight.dtype == torch.int32, pto_dtype(scale.dtype)
        features, groups = scale.shape
        return cls(features, size, groups, bits, packed, scale_dtype, zero_point is not None)

    @property
    def planes(self) -> int:
        return 16 // self.bits if self.packed else 1

    @property
    def width(self) -> int:
        """The columns of one plane."""
        return self.size // self.planes

    @property
    def dtype(self) -> pypto.DataType:
        return pypto.DT_INT16 if self.packed else pypto.DT_INT8

    @property
    def task_rows(self) -> int:
        return max(power_of_two_within(TASK_ELEMENTS // self.size), LEAST_TASK_ROWS)

    @property
    def zero_point_shape(self) -> list[int]:
        if self.packed and self.has_zero_point:
            return [-(-self.features // (2 * self.planes)), 2 * self.groups]
        return [1, self.features * self.groups] if self.has_zero_point else [1, 1]

    def operands(
        self, weight: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The three tensors as `Weight` takes them; views, where they are contiguous."""
        dtype = torch.int16 if self.packed else torch.int8
        words = weight.contiguous().view(-1).view(dtype)
        zeros = words[:1] if zero_point is None else zero_point.contiguous().view(-1).view(dtype)
        return (
            words.view(self.features, self.width),
            scale.contiguous().view(1, -1),
            zeros.view(self.zero_point_shape),
        )


def power_of_two_within(most: int) -> int:
    """At least 1."""
    return 1 << max(most.bit_length() - 1, 0)


def _field(words: pypto.Tensor, index: int, bits: int) -> pypto.Tensor:
    """Unsigned, in fp32."""
    shifted = pypto.bitwise_right_shift(words, index * bits) if index else words
    return pypto.cast(pypto.bitwise_and(shifted, 2**bits - 1), FP32)


def _from_int8(values: pypto.Tensor) -> pypto.Tensor:
    return pypto.cast(pypto.cast(values, pypto.DT_FP16), FP32)


@dataclass(frozen=True)
class Weight:
    """A quantised weight inside a kernel. A ``first`` row is a multiple of `LEAST_TASK_ROWS`."""

    format: Format
    words: pypto.Tensor
    scale: pypto.Tensor
    zero_point: pypto.Tensor

    def rows(self, first: pypto.SymInt, count: int) -> pypto.Tensor:
        """As they are stored."""
        return pypto.view(self.words, [count, self.format.width], [first, 0])

    def scales(self, first: pypto.SymInt, count: int) -> pypto.Tensor:
        """Those of ``count`` rows, side by side in one row of fp32."""
        groups = self.format.groups
        return cast_to(pypto.view(self.scale, [1, count * groups], [0, first * groups]), FP32)

    def expand(
        self, first: pypto.SymInt, count: int, out: pypto.Tensor, out_row: pypto.SymInt = 0
    ) -> None:
        """Writes the values of ``count`` rows to ``out``, in the order of planes."""
        rows = self.format.task_rows
        for start in range(0, count, rows):
            with own_task():
                planes = self._planes(first + start, min(rows, count - start), out.dtype)
                for index, plane in enumerate(planes):
                    pypto.assemble(plane, [out_row + start, index * self.format.width], out)

    def _zero_points(self, first: pypto.SymInt, count: int) -> pypto.Tensor:
        """As a column, with the offset that the weight's own fields have."""
        groups, planes = self.format.groups, self.format.planes
        if not self.format.packed:
            pypto.set_vec_tile_shapes(1, aligned(count * groups, 1))
            stored = pypto.view(self.zero_point, [1, count * groups], [0, first * groups])
            return pypto.reshape(_from_int8(stored), [count * groups, 1])
        fields = 2 * planes
        rows = -(-count // fields)
        pypto.set_vec_tile_shapes(rows, aligned(fields * groups))
        words = pypto.view(self.zero_point, [rows, 2 * groups], [first // fields, 0])
        halves = [pypto.gathermask(words, pattern) for pattern in (1, 2)]
        pieces = [_field(half, p, self.format.bits) for half in halves for p in range(planes)]
        column = pypto.reshape(pypto.concat(pieces, 1), [rows * fields * groups, 1])
        return pypto.view(column, [count * groups, 1], [0, 0])

    def _planes(self, first: pypto.SymInt, count: int, dtype: pypto.DataType) -> list[pypto.Tensor]:
        groups, width, bits = self.format.groups, self.format.width, self.format.bits
        pypto.experimental.set_operation_options(combine_axis=True)
        pypto.set_vec_tile_shapes(1, aligned(count * groups))
        # Loaded as a column, a 16-bit scale would be cast wrongly under `combine_axis`.
        scales = pypto.reshape(self.scales(first, count), [count * groups, 1])
        zeros = self._zero_points(first, count) if self.format.has_zero_point else None

        # A group's share of a plane becomes a row, over which its scale is broadcast.
        group = width // groups
        itemsize = 2 if self.format.packed else 1
        elements = TILE_BYTES // itemsize
        rows = power_of_two_within(elements // width)
        columns = min(width, elements // group * group or elements)
        tile = rows, aligned(columns, itemsize)
        grouped_tile = max(rows * columns // group, 1), aligned(min(group, columns), 4)
        words = self.rows(first, count)
        planes = []
        for index in range(self.format.planes):
            pypto.set_vec_tile_shapes(*tile)
            levels = _field(words, index, bits) if self.format.packed else _from_int8(words)
            if zeros is None and self.format.packed:
                levels = levels - 2.0 ** (bits - 1)
            if groups > 1:
                levels = pypto.reshape(levels, [count * groups, group])
                pypto.set_vec_tile_shapes(*grouped_tile)
            values = (levels if zeros is None else levels - zeros) * scales
            if groups > 1:
                values = pypto.reshape(values, [count, width])
                pypto.set_vec_tile_shapes(*tile)
            planes.append(cast_to(values, dtype))
        return planes


def _token_tile(tokens: pypto.Tensor) -> tuple[int, int]:
    count, size = tokens.shape
    parts = -(-size // TOKEN_TILE)
    columns = aligned(-(-size // parts), 1)
    return min(power_of_two_within(TOKEN_TILE // columns), count), columns


def in_plane_order(tokens: pypto.Tensor, planes: int) -> pypto.Tensor:
    """Every row's columns in the order that `Weight.expand` gives them."""
    if planes == 1:
        return tokens
    count, size = tokens.shape
    ordered = pypto.tensor([count, size], tokens.dtype)
    # `gathermask`'s patterns 1 and 2 take every second column, and 3 to 6 every fourth.
    first_pattern = {2: 1, 4: 3}[planes]
    pypto.set_vec_tile_shapes(*_token_tile(tokens))
    with own_task():
        for index in range(planes):
            plane = pypto.gathermask(tokens, first_pattern + index)
            pypto.assemble(plane, [0, index * (size // planes)], ordered)
    return pypto.view(ordered, [count, size], [0, 0], valid_shape=tokens.valid_shape)


def quantize_tokens(tokens: pypto.Tensor) -> tuple[pypto.Tensor, pypto.Tensor]:
    """Each row's int8 levels, and a column of what one level is worth: NaN if it is not finite."""
    rows, columns = _token_tile(tokens)
    pypto.experimental.set_operation_options(combine_axis=True)
    with own_task():
        # Division by a scalar may go through its reciprocal, which would move ties. This divisor
        # also connects the tiles of a task.
        pypto.set_vec_tile_shapes(rows * TOKEN_TILES_PER_TASK, columns)
        valid = [tokens.valid_shape[0], 1]
        half_span = pypto.full([tokens.shape[0], 1], HALF_SPAN, FP32, valid_shape=valid)
        pypto.set_vec_tile_shapes(rows, columns)
        wide = cast_to(tokens, FP32)
        peak = pypto.amax(pypto.abs(wide), -1, keepdim=True)
        steps = pypto.maximum(peak / half_span, torch.finfo(torch.float32).tiny) + peak * 0.0
        quotients = pypto.minimum(wide / steps, 127.0)
        nearest = pypto.cast(quotients, pypto.DT_INT32, pypto.CastMode.CAST_RINT)
        return pypto.cast(pypto.cast(nearest, pypto.DT_FP16), pypto.DT_INT8), steps
