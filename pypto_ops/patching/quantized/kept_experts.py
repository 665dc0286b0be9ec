"""Makes a module of experts hold a checkpoint's quantised tensors instead of dense matrices.

The checkpoint has separate tensors (weight, scale and so on) for each projection of each expert.
The module gets one stack for each kind. Stacks are ordinary parameters in exactly the form that
`moe_experts` takes, so offloading, expert parallelism and snapshots need nothing special.
`gate_up_proj` and `down_proj` can still be read, so the stock forward works too, but it dequantises
them on every call.

The op infers the block size from the number of scales. Where that would be wrong, as for FP8 blocks
that do not line up in the joined gate and up matrix, the stack has scales for each row.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pypto_ops.ops.products._quantized import FP8, WORD_BITS, dequantize
from pypto_ops.patching.quantized import casts
from pypto_ops.patching.quantized.dense_weight import DenseWeight
from pypto_ops.patching.quantized.scheme import Header, Scheme, has_blocks_of

# Where a module keeps its `Layout`.
LAYOUT = "_pypto_experts"
MATRICES = "gate_up_proj", "down_proj"


class StoredMatrix(NamedTuple):
    """How a checkpoint stores one of `MATRICES`."""

    parts: tuple[str, ...]  # An expert's layers, such as `gate_proj` and `up_proj`.
    scheme: Scheme
    headers: Mapping[str, Header]  # The tensors of each part.


class Pieces(NamedTuple):
    """The checkpoint's tensors that one parameter is made of."""

    parts: tuple[str, ...]
    name: str
    header: Header
    shape: tuple[int, ...]  # What the parameter has for each expert.
    repeats: int = 1  # How many times each row of a checkpoint tensor is repeated.

    def empty(self, experts: int, device: str) -> Tensor:
        return Header(self.header.dtype, (experts, *self.shape)).empty(device)

    def _places(self, stack: Tensor) -> Sequence[Tensor]:
        """Return each part's view of the stack. The parts share a static input scale."""
        if not self.shape:
            return [stack.view(-1, 1, 1)] * len(self.parts)
        return stack.view(len(stack), self.shape[0], -1).chunk(len(self.parts), 1)

    def joined(self, experts: range, read: Callable[[int, int], Tensor]) -> Tensor:
        """`read` takes an expert and the index of a part."""
        stack = self.empty(len(experts), "cpu")
        for part, places in enumerate(self._places(stack)):
            for expert, place in zip(experts, places, strict=True):
                piece = read(expert, part).view(-1, place.shape[1])
                if self.repeats > 1:
                    piece = piece.repeat_interleave(self.repeats, 0)[: len(place)]
                if part and not self.shape and not piece.allclose(place, 0, 0, equal_nan=True):
                    raise ValueError(
                        f"expert {expert} has one {self.name} for its {self.parts[0]} and another "
                        f"for its {self.parts[1]}, but they have the same input"
                    )
                place.copy_(piece)
        return stack

    def split(self, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yield the checkpoint's tensors, by their names within the module."""
        for part, places in zip(self.parts, self._places(stack), strict=True):
            for expert, place in enumerate(places):
                piece = place[:: self.repeats].reshape(self.header.shape)
                yield f"{expert}.{part}.{self.name}", piece if self.shape else piece.clone()


class Layout(NamedTuple):
    # For each of `MATRICES`, the names of the parameters that the op takes: weight, scale, zero
    # point, bias and input scale. "" marks one that is absent.
    operands: tuple[tuple[str, ...], ...]
    bits: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]  # Of an expert's dense matrices.
    quantize_input: bool
    pieces: Mapping[str, Pieces]  # By parameter.


def why_not(gate_up: StoredMatrix, down: StoredMatrix, inner: int) -> str | None:
    if gate_up.scheme.quantize_input != down.scheme.quantize_input:
        return "only one of its projections has int8 inputs"
    scheme = gate_up.scheme
    if scheme.zero_point and scheme.dtype == torch.int32 and inner * scheme.bits % WORD_BITS:
        return "its packed zero points do not fill whole int32 words"
    return None


def _pieces(projection: StoredMatrix, name: str, rows: int) -> Pieces:
    """Describe the stack for one kind of tensor. `rows` is the total over all parts."""
    parts, scheme, headers = projection
    shape = (header := headers[name]).shape
    if name == scheme.input_scale and scheme.quantize_input:
        return Pieces(parts, name, header, ())
    if name != scheme.scale:
        return Pieces(parts, name, header, (len(parts) * math.prod(shape[:1]), *shape[1:]))
    each = rows // len(parts)
    height, across = scheme.block[0] or each, math.prod(shape[1:])
    # A short block at the end of the gate would shift those of the up projection.
    lines_up = len(parts) == 1 or each % height == 0
    if scheme.dtype == FP8 and lines_up and has_blocks_of(height, rows):
        return Pieces(parts, name, header, (math.ceil(rows / height), across))
    return Pieces(parts, name, header, (rows, across), height)


def _dense(index: int, module: nn.Module, values: bool) -> Tensor:
    layout, dtype = vars(module)[LAYOUT], vars(module)[casts.DTYPE]
    weight, scale, zero_point = (
        module._parameters.get(name) for name in layout.operands[index][:3]
    )
    assert weight is not None
    assert scale is not None
    shape = len(weight), *layout.shapes[index]
    if not values:
        return torch.empty((), dtype=dtype, device=weight.device).expand(shape)
    dense = torch.empty(shape, dtype=dtype, device=weight.device)
    for expert, matrix in enumerate(dense.unbind()):
        zeros = None if zero_point is None else zero_point[expert]
        stored = weight[expert], scale[expert].detach(), zeros
        matrix.copy_(dequantize(*stored, layout.bits[index], dtype))
    return dense


def _refuse_others(module: nn.Module, state: Mapping[str, object], prefix: str, *_: object) -> None:
    """Raise for unknown keys. PEFT loads with `strict=False`, and would miss a lost adapter."""
    own = *module._parameters, *module._buffers, *module._modules
    for key in (key for key in state if key.startswith(prefix)):
        if key.removeprefix(prefix).partition(".")[0] not in own:
            raise RuntimeError(
                f"{key} cannot be loaded into experts that pypto_ops keeps quantised. Load the "
                "model with dequantize=True in its quantization_config"
            )


def prepare(module: nn.Module, projections: Sequence[StoredMatrix]) -> Layout:
    """Replace the matrices of a module on the meta device with empty stacks."""
    matrices = [module.get_parameter(name) for name in MATRICES]
    for name in MATRICES:
        del module._parameters[name]
    operands, pieces = [], {}
    for name, matrix, projection in zip(MATRICES, matrices, projections, strict=True):
        scheme = projection.scheme
        static = scheme.input_scale * scheme.quantize_input
        fields = scheme.weight, scheme.scale, scheme.zero_point, "bias", static
        operands.append(tuple(field and f"{name}_{field}" for field in fields))
        for stored in projection.headers:
            pieces[f"{name}_{stored}"] = _pieces(projection, stored, matrix.shape[1])
    for name, each in pieces.items():
        empty = each.empty(len(matrices[0]), "meta")
        module.register_parameter(name, nn.Parameter(empty, requires_grad=False))
    bits = tuple(projection.scheme.bits for projection in projections)
    shapes = tuple(tuple(matrix.shape[1:]) for matrix in matrices)
    layout = Layout(tuple(operands), bits, shapes, projections[0].scheme.quantize_input, pieces)
    vars(module).update({LAYOUT: layout, casts.DTYPE: matrices[0].dtype})
    for index, name in enumerate(MATRICES):
        vars(module)[name] = DenseWeight.of(module, functools.partial(_dense, index))
    casts.pin(module, *pieces)
    module.register_load_state_dict_pre_hook(_refuse_others)
    return layout
