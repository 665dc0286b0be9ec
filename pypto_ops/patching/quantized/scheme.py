"""Describes a quantisation scheme: which tensors a checkpoint holds for a matrix, and whether our
ops take them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pypto_ops.formulas.operands import FLOAT_DTYPES
from pypto_ops.ops.products._quantized import FP8, MAX_INT8_SUM, WORD_BITS, block_length


class Header(NamedTuple):
    """A tensor without its values. A dtype that torch lacks is a string."""

    dtype: torch.dtype | str
    shape: tuple[int, ...]

    def empty(self, device: str) -> Tensor:
        assert isinstance(self.dtype, torch.dtype), "no scheme has a dtype that torch lacks"
        return torch.empty(self.shape, dtype=self.dtype, device=device)


def has_blocks_of(length: int, size: int) -> bool:
    """Tell whether the ops, which see only the number of scales, find blocks of this length."""
    count = math.ceil(size / length)
    return count == 1 or block_length(size, count) == length


def _fits(found: Header | Tensor, wanted: Header) -> bool:
    """A scale may have any floating dtype, and a single number any shape."""
    is_scale = wanted.dtype in FLOAT_DTYPES and found.dtype in FLOAT_DTYPES
    is_single = wanted.shape == (1,) and math.prod(found.shape) == 1 and len(found.shape) <= 2
    return (is_scale or found.dtype == wanted.dtype) and (is_single or found.shape == wanted.shape)


class Scheme(NamedTuple):
    """How a matrix is quantised. The strings name its tensors, and are empty for absent ones."""

    dtype: torch.dtype  # With int32, the integers are packed.
    bits: int
    # The size of the block of rows and columns that shares a scale. 0 means all of them.
    block: tuple[int, int]
    weight: str
    scale: str
    zero_point: str = ""
    input_scale: str = ""
    # Whether inputs are rounded to int8. If not, any input scale is ignored.
    quantize_input: bool = False

    def headers(self, rows: int, columns: int, scale_dtype: torch.dtype) -> dict[str, Header]:
        fields = WORD_BITS // self.bits if self.dtype == torch.int32 else 1
        down = math.ceil(rows / (self.block[0] or rows))
        across = math.ceil(columns / (self.block[1] or columns))
        found = {
            self.weight: Header(self.dtype, (rows, columns // fields)),
            self.scale: Header(scale_dtype, (down, across) if any(self.block) else (1,)),
            self.zero_point: Header(self.dtype, (math.ceil(down / fields), across)),
            self.input_scale: Header(scale_dtype, (1,)),
            "weight_shape" if fields > 1 else "": Header(torch.int64, (2,)),
        }
        return {name: header for name, header in found.items() if name}

    def why_not_sizes(self, rows: int, columns: int) -> str | None:
        height, width = self.block[0] or rows, self.block[1] or columns
        if self.dtype == FP8:
            if has_blocks_of(height, rows) and has_blocks_of(width, columns):
                return None
            return f"its {rows} by {columns} weight is quantised in blocks of {height} by {width}"
        if columns % width or (self.dtype == torch.int32 and width * self.bits % WORD_BITS):
            return "its weight is quantised in groups that do not divide its rows evenly"
        is_plain = self.dtype == torch.int8 and not self.zero_point and not self.block[1]
        if self.quantize_input and not (is_plain and columns <= MAX_INT8_SUM):
            return f"int8 inputs need symmetric int8 rows of at most {MAX_INT8_SUM} features"
        return None

    def why_not(
        self, tensors: Mapping[str, Header | Tensor | None], rows: int, columns: int
    ) -> str | None:
        """Return why the ops do not take a matrix with these tensors, or their headers."""
        if "weight_g_idx" in tensors:
            return "its weight is quantised in groups of reordered columns"
        if why := self.why_not_sizes(rows, columns):
            return why
        for name, wanted in self.headers(rows, columns, torch.float32).items():
            is_idle = name == "weight_shape" or (name == self.input_scale and self.dtype == FP8)
            if (found := tensors.get(name)) is None and not is_idle:
                return f"it lacks its {name}"
            if found is not None and not is_idle and not _fits(found, wanted):
                kind = "floating-point" if wanted.dtype in FLOAT_DTYPES else wanted.dtype
                return (
                    f"its {name} is {found.dtype} of shape {list(found.shape)}, "
                    f"not {kind} of shape {list(wanted.shape)}"
                )
        return None
