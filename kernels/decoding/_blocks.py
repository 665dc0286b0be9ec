"""What the block kernels share: how features are divided among the cores, the norm, the residual.

A loop step is a chain of its own: it prepares the tokens, multiplies them by some features of a
weight, and finishes those. The scheduler pays for every dependency between tasks, one after
another, so normalising the tokens again in each step is faster than all steps waiting for one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import pypto
import torch

from pypto_ops.kernels.norms._rows import Normed
from pypto_ops.kernels.products._products import (
    LEAST_BLOCK,
    Layer,
    Product,
    Source,
    Step,
    Sums,
    Tokens,
    even_step,
    steps,
)
from pypto_ops.kernels.products._quantized import ROW_UNIT, token_tile
from pypto_ops.kernels.products.linear import MAX_ROWS
from pypto_ops.kernels.shared.common import (
    FP32,
    cast_to,
    keep_cube_tasks_apart,
    load_rows,
    own_task,
    sigmoid_divisor,
    steps_within_workspace,
)
from pypto_ops.npu.call import MAX_ELEMENTS
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.decoding._blocks import Projection

# Tokens are taken singly if there is one, and otherwise in blocks of this many.
ROWS = 16
# A stage aims to give each core one loop step, of at least LEAST_STEP features.
CUBE_CORES = 24
VECTOR_CORES = 48
LEAST_STEP = 16
# The number of steps that a stage aims at with `few_steps`.
FEW_STEPS = 1
# Up to this many tiles a step, a vector core multiplies one token faster than it can be handed to a
# cube core and back.
MOST_DOT_TILES = 16
# The most of a weight, and the most features, in one cube task.
TASK_BYTES = 1 << 20
TASK_FEATURES = 256
STEPS_IN_FLIGHT = 64
# Preparing more tiles of tokens than this is too much for one task.
MOST_FUSED_TILES = 4
# PyPTO gets a norm of rows up to this wide wrong under `combine_axis`.
NARROW = 64


def block_rows(x: torch.Tensor) -> int:
    tokens = x.numel() // x.shape[-1]
    if not 0 < tokens <= MAX_ROWS:
        raise Unsupported(f"the kernel is for decoding, with 1 to {MAX_ROWS} tokens")
    return 1 if tokens == 1 else ROWS


def products_of(
    layers: Sequence[Projection], sizes: Sequence[int], x: torch.Tensor, quantize_input: bool
) -> tuple[list[Product], list[torch.Tensor]]:
    """The products of layers with ``sizes`` input features, and all of their operands."""
    rows = block_rows(x)
    products: list[Product] = []
    operands: list[torch.Tensor] = []
    for layer, size in zip(layers, sizes, strict=True):
        products.append(Product.of(layer, layer.bits(size), quantize_input, x.dtype, rows))
        operands += products[-1].operands(layer)
    return products, operands


@dataclass(frozen=True)
class Stage:
    """Products whose loop steps take the same ``step`` features of each."""

    products: tuple[Product, ...]
    step: int
    tail: int = 0

    @classmethod
    def of(
        cls,
        *products: Product,
        unit: int = 0,
        among: int = 0,
        most: int = MAX_ELEMENTS,
        few_steps: bool = False,
    ) -> "Stage":
        """A step has a multiple of ``unit`` features, if given, and about ``most`` at the most.
        ``among`` counts the features of all the stages that run side by side.

        With ``few_steps``, a step gives tasks to many cube cores, unless it expands a weight.
        """
        features = products[0].features
        if expands := any(product.expanded for product in products):
            unit = math.lcm(unit, ROW_UNIT)

        def step_for(cores: int, longest: int, unit: int) -> int:
            share = max(-(-(among or features) // cores), LEAST_STEP)
            return even_step(features, -(-min(share, longest) // unit) * unit, unit)

        few_steps &= not expands
        step = step_for(VECTOR_CORES, most, unit or 8)
        few_tiles = step * len(products) <= MOST_DOT_TILES * products[0].dot_rows
        if products[0].rows == 1 and few_tiles and not (expands or few_steps):
            return cls(tuple(replace(product, on_vector_core=True) for product in products), step)
        # Steps of whole cube blocks read nothing past a weight that has whole blocks.
        unit = unit or max(ROW_UNIT if each.expanded else each.unit for each in products)
        longest = min(most, *(each.longest_step for each in products))
        step = step_for(FEW_STEPS if few_steps else CUBE_CORES, longest, unit)
        one_core = max(-(-(among or features * len(products)) // CUBE_CORES), LEAST_BLOCK)

        def fitted(product: Product) -> Product:
            widest = min(product.features_within(TASK_BYTES), TASK_FEATURES)
            widest = min(widest, one_core) if few_steps else widest
            return replace(product, block=even_step(step, widest, product.unit))

        products = tuple(map(fitted, products))
        return cls(products, step, max(product.tail(step, unit) for product in products))

    @property
    def rows(self) -> int:
        return self.products[0].rows

    def each_step(self, write: Callable[[Step], None]) -> None:
        """Opens the loops over the features. A step is a function, so that its values go out of
        scope: PyPTO stores whatever a variable still holds when a loop closes."""
        for step in steps(self.products[0].features, self.step, self.tail):
            keep_cube_tasks_apart()
            write(step)

    def each_block(self, x: pypto.Tensor, write: Callable[[pypto.SymInt, Step], None]) -> None:
        """As `each_step`, for each block of x's tokens. ``write`` also gets its first row."""
        for row in pypto.loop(0, x.shape[0], self.rows):
            self.each_step(functools.partial(write, row))


def steps_in_flight(*stages: Stage) -> int:
    most = max(
        sum(p.step_bytes(stage.step, stage.tail) for p in stage.products) for stage in stages
    )
    return min(steps_within_workspace(most), STEPS_IN_FLIGHT)


def load_fp32(
    tensor: pypto.Tensor, corner: Sequence[pypto.SymInt], shape: Sequence[int], rows: pypto.SymInt
) -> pypto.Tensor:
    """A part of a matrix with ``rows`` valid rows, in fp32."""
    part = pypto.view(tensor, list(shape), list(corner), valid_shape=[rows, shape[1]])
    return cast_to(part, FP32)


def preparing(tokens: pypto.Tensor) -> AbstractContextManager[None]:
    """Makes the operations before a block's products one task, if they are few enough for one."""
    tile = token_tile(tokens)
    pypto.set_vec_tile_shapes(*tile)
    tiles = math.prod(-(-size // part) for size, part in zip(tokens.shape, tile, strict=True))
    return own_task() if tiles <= MOST_FUSED_TILES else nullcontext()


def finishing(product: Product) -> AbstractContextManager[None]:
    """Makes the operations after a product part of its task, if that runs on a vector core.

    After a product on the cube cores they are left to PyPTO: it would merge into one task all the
    cube tasks that a fused tile spans.
    """
    return own_task() if product.on_vector_core else nullcontext()


@dataclass(frozen=True)
class Norm:
    eps: float
    style: str

    def of(self, x: pypto.Tensor, weight: pypto.Tensor) -> pypto.Tensor:
        """The norm of x, in the weight's dtype."""
        normed = Normed(cast_to(x, FP32), weight.dtype, weight, self.eps, self.style)
        return cast_to(normed.result(), weight.dtype)

    def unit(self, x: pypto.Tensor) -> pypto.Tensor:
        """The norm of an fp32 x, without a weight."""
        return Normed(x, FP32, x, self.eps, None).result()

    def tokens(self, x: pypto.Tensor, weight: pypto.Tensor) -> Tokens:
        with preparing(x):
            return Tokens(self.of(x, weight))


@dataclass(frozen=True)
class NoNorm(Norm):
    """Replaces the input norm of a block that reads a mix of streams, from `empty_with_slack`."""

    def tokens(self, x: pypto.Tensor, weight: pypto.Tensor) -> Tokens:
        pypto.set_vec_tile_shapes(*token_tile(x))
        return Tokens(x, Source.WITH_SLACK)


def normed_sums(
    layers: Sequence[Layer], tokens: Tokens, step: Step, head: int = NARROW + 1
) -> list[Sums]:
    """Each layer's `Layer.sums`, in a step that also normalises the tokens, and perhaps each head.

    `combine_axis` holds for a whole step, so it is used only if the layers have one format, and
    both the tokens and a ``head`` are wider than `NARROW`.
    """
    forms = {layer.product.form for layer in layers}
    combine = len(forms) == 1 and min(layers[0].product.size, head) > NARROW
    return [layer.sums(tokens, step, combine) for layer in layers]


def write_product(
    stage: Stage,
    layer: Layer,
    norm: Norm,
    x: pypto.Tensor,
    norm_weight: pypto.Tensor,
    out: pypto.Tensor,
) -> None:
    """Writes the product of the normalised tokens."""

    def write(row: pypto.SymInt, step: Step) -> None:
        tokens = norm.tokens(load_rows(x, row, stage.rows), norm_weight)
        (sums,) = normed_sums([layer], tokens, step)
        with finishing(layer.product):
            pypto.assemble(sums.result(), [row, step.first], out)

    stage.each_block(x, write)


def _gated(x: pypto.Tensor, gate: pypto.Tensor) -> pypto.Tensor:
    """``x * sigmoid(gate)`` in fp32."""
    return cast_to(x, FP32) / sigmoid_divisor(cast_to(gate, FP32))


def add_product(
    stage: Stage,
    layer: Layer,
    x: pypto.Tensor,
    residual: pypto.Tensor | None,
    out: pypto.Tensor,
    *,
    source: Source = Source.WITH_SLACK,
    gate: pypto.Tensor | None = None,
    share: pypto.Tensor | None = None,
) -> None:
    """Writes the product of x plus the residual, if there is one.

    The sigmoid of ``gate`` multiplies x, and that of the column ``share`` the product.
    """

    def write(row: pypto.SymInt, step: Step) -> None:
        block, corner = load_rows(x, row, stage.rows), [row, step.first]
        tokens = Tokens(block, source)
        if gate is not None:
            with preparing(block):
                tokens = Tokens(cast_to(_gated(block, load_rows(gate, row, stage.rows)), x.dtype))
        sums = layer.sums(tokens, step, combine=share is None)
        with finishing(layer.product):
            value = cast_to(sums.result(), FP32)
            if share is not None:
                value = _gated(value, load_rows(share, row, stage.rows))
            if residual is not None:
                rows = tokens.values.valid_shape[0]
                value = load_fp32(residual, corner, value.shape, rows) + value
            pypto.assemble(cast_to(value, out.dtype), corner, out)

    stage.each_block(x, write)
