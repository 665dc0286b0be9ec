"""Makes an op's sample arguments, and lays them out in memory in different ways."""

import random

import torch
from torch import Tensor

from pypto_ops.core.maker import Against, Maker
from pypto_ops.core.op import Args, Function, Op, has_real_values, map_tensors, tensors_in
from pypto_ops.npu.launch import is_simulated


def samples(
    op: Op, dtype: torch.dtype, rng: random.Random | None = None, *, long: bool = False
) -> list[Args]:
    """The op's samples, with their default arguments filled in."""
    if op.samples is None:
        raise ValueError(f"op {op.name} was declared without samples")
    return [type(args)(op.with_defaults(args)) for args in op.samples(Maker(dtype, rng, long=long))]


def samples_for(op: Op, dtype: torch.dtype, device: torch.device | str) -> list[Args]:
    """An NPU also gets the long samples. The simulated one is slow, and gets them in one dtype."""
    on_npu = torch.device(device).type == "npu"
    return samples(op, dtype, long=on_npu and (dtype == op.dtypes[0] or not is_simulated()))


def workload(op: Op) -> tuple[Args, Function]:
    """A call of a model's size, or else the largest sample, and the function to time it against."""
    if op.workload is None:
        every = samples(op, op.dtypes[0])
        largest = max(every, key=lambda args: sum(tensor.numel() for tensor in tensors_in(args)))
        return largest, op.reference
    args = op.workload(Maker(torch.bfloat16 if torch.bfloat16 in op.dtypes else op.dtypes[0]))
    return op.with_defaults(args), args.stock if isinstance(args, Against) else op.reference


def whole_storage(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided(
        [tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0
    )


def copy_to(args: Args, device: torch.device | str) -> Args:
    """Copies that keep their strides, their offsets and the memory around them."""

    def copy(tensor: Tensor) -> Tensor:
        storage = whole_storage(tensor).to(device, copy=True)
        return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()

    return map_tensors(copy, args)


def to_fp64(args: Args) -> Args:
    return map_tensors(
        lambda t: t.to(torch.float64 if has_real_values(t) else t.dtype, copy=True), args
    )


def reversed_axes(tensor: Tensor) -> Tensor:
    """The same values, with the first axis innermost in memory."""
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def spread_out(tensor: Tensor) -> Tensor:
    """The same values in every other element of a larger tensor, at an odd offset."""
    return torch.stack([torch.ones_like(tensor), tensor], -1)[..., 1]


def padded_rows(tensor: Tensor) -> Tensor:
    """The same values in contiguous rows with gaps between them."""
    if tensor.dim() == 0:
        return tensor
    return torch.cat([tensor.new_ones(*tensor.shape[:-1], 3), tensor], -1)[..., 3:]


LAYOUTS = (reversed_axes, spread_out, padded_rows)
