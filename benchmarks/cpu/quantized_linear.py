"""quantized_linear on bf16 inputs, beside what torch ships for the same products."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.cpu.harness import OURS, Case, Run
from benchmarks.cpu.linear import READ, SHAPE, TOTAL_BYTES
from benchmarks.cpu.models import without_mkldnn
from pypto_ops.core.native import native

GROUP = 128
# For each format: the weight's dtype, its bits, the groups in a row, and whether x is rounded.
FORMATS = {
    "W8A8": (torch.int8, 8, 1, True),
    "W8A16": (torch.int8, 8, 1, False),
    "W4A16": (torch.int32, 4, SHAPE[1] // GROUP, False),
}
BRGEMM, TILES = "`brgemm`", "our own tiles"


def on_brgemm(run: Run) -> None:
    """Takes the route of a processor with AMX, on whatever instructions this one has."""
    native.assume_matrix_units(True)
    run()
    native.assume_matrix_units(None)


def setup(name: str, rows: int) -> dict[str, Run]:
    dtype, bits, groups, quantize_input = FORMATS[name]
    one = torch.randint(-128, 128, (SHAPE[0], SHAPE[1] * bits // 8), dtype=torch.int8)
    weights = one.repeat(TOTAL_BYTES // one.nbytes if rows == 1 else 2048 // rows, 1, 1)
    layers = weights.view(dtype).unbind()
    scale = torch.rand(SHAPE[0], groups, dtype=torch.bfloat16)
    x = torch.randn(rows, SHAPE[1], dtype=torch.bfloat16)
    levels = x.to(torch.int8)

    def ours() -> None:
        for weight in layers:
            torch.ops.pypto.quantized_linear(x, weight, scale, None, None, bits, quantize_input)

    def int_mm() -> None:
        for weight in layers:
            torch._int_mm(levels, weight.t())

    runs: dict[str, Run] = {OURS: ours}
    if rows == 1:
        runs[READ] = torch.ones(weights.nbytes // 4).sum
    elif rows < 256:
        runs[BRGEMM] = partial(on_brgemm, ours)
    else:
        runs[TILES] = partial(without_mkldnn, ours)
    if quantize_input:
        runs["`_int_mm` alone"] = int_mm
    return runs


def cases() -> Iterator[Case]:
    for name in FORMATS:
        title = f"`quantized_linear` {name} {list(SHAPE)}"
        yield Case(f"{title}, 1 row", partial(setup, name, 1), {READ: None})
        for rows, peer in (64, BRGEMM), (512, TILES):
            yield Case(f"{title}, {rows} rows", partial(setup, name, rows), {peer: None})
