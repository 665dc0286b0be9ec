"""Records the ATen ops that code would run on an NPU, with the memory traffic and FLOPs of each."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from pypto_ops.charges import AtenOp
from pypto_ops.core.op import OPS, Args, tensors_in
from pypto_ops.npu.records import _is_launch

aten = torch.ops.aten

# These access only part of their first operand: as much as the result or the other operands hold.
_GATHERS = aten.embedding, aten.gather, aten.index, aten.index_select
_SCATTERS = (
    *(aten.index_add_, aten.index_copy_, aten.index_put_, aten._index_put_impl_),
    *(aten.scatter_, aten.scatter_add_),
)
# These do not read their first operand.
_FILLS = (
    *(aten.copy_, aten.fill_, aten.zero_, aten.full_like, aten.ones_like, aten.zeros_like),
    *(aten.new_full, aten.new_ones, aten.new_zeros),
)
# Inside one of our ops these arrive undecomposed, and torch counts FLOPs only for their parts.
_PRODUCTS = aten.linear, aten.matmul, aten.einsum
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward


def bytes_of(*values: object) -> int:
    """The total size of the tensors in `values`, counting a broadcast (stride 0) axis once."""
    total = 0
    for tensor in filter(torch.is_tensor, tree_leaves(values)):
        sizes = [size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step]
        total += torch.Size(sizes).numel() * tensor.itemsize
    return total


def _traffic(
    op: OpOverloadPacket, args: Sequence[object], kwargs: Mapping[str, object], results: object
) -> int:
    if op in _GATHERS:
        return bytes_of(args[1:]) + 2 * bytes_of(results)
    if op in _SCATTERS:
        return 2 * bytes_of(args[1:])
    operands = args[1:] if op in _FILLS else args
    return bytes_of(operands, [value for name, value in kwargs.items() if name != "out"], results)


def _attention_flops(query: Tensor, key: Tensor, is_causal: bool) -> int:
    """The FLOPs of one of attention's matrix products."""
    return 2 * query.numel() * key.shape[-2] // (1 + is_causal)


def _flops(op: OpOverloadPacket, args: Args, kwargs: Mapping[str, object], results: object) -> int:
    if op is _ATTENTION:
        return 2 * _attention_flops(args[0], args[1], len(args) > 4 and args[4])
    if op is _ATTENTION_BACKWARD:
        return 5 * _attention_flops(args[1], args[2], args[7])
    if op is aten.convolution_backward:  # torch's formula ignores the groups.
        return int(2 * args[0].numel() * args[2].shape[1:].numel() * sum(args[-1][:2]))
    return int(flop_registry[op](*args, **kwargs, out_val=results)) if op in flop_registry else 0


def _grouped_product(left: Tensor, right: Tensor, result: Tensor) -> AtenOp:
    """An MoE's grouped GEMM. It reads only the experts that get a token, under random routing."""
    if right.dim() == 2:  # The weight gradient.
        return AtenOp(bytes_of(left, right, result), 2 * left.numel() * right.shape[-1])
    share = 1 - (1 - 1 / len(right)) ** len(left)
    traffic = bytes_of(left, result) + round(share * bytes_of(right))
    return AtenOp(traffic, 2 * left.numel() * right.shape[-1])


class _Listing(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: Counter[AtenOp] = Counter()
        self._ours = {op.inner for op in OPS.values()}

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Args = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs, op = kwargs or {}, func.overloadpacket
        operands = tensors_in(tree_leaves(args))
        if func in self._ours and operands[0].device.type == "npu":
            with self:  # Re-enter the mode, to see the ATen ops inside ours.
                return func._op_dk(torch._C.DispatchKey.PrivateUse1, *args, **kwargs)
        if op in _PRODUCTS and func._overloadname == "default":
            with self:
                return func.decompose(*args, **kwargs)
        results = func(*args, **kwargs)
        made = tensors_in(tree_leaves(results))
        if "grouped_mm" in func.__name__:
            self.ops[_grouped_product(args[0], args[1], results)] += 1
        elif _is_launch(func, operands, made) or _reads_back(func, operands, made):
            work = op, args, kwargs, results
            self.ops[AtenOp(_traffic(*work), _flops(*work))] += 1
        return results


def _reads_back(func: OpOverload, operands: tuple[Tensor, ...], made: tuple[Tensor, ...]) -> bool:
    is_for_host = torch.Tag.data_dependent_output in func.tags or any(t.is_cpu for t in made)
    return is_for_host and any(tensor.device.type == "npu" for tensor in operands)


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, *, scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    """SDPA as one op, as on a real NPU. The simulated device would decompose it into a dozen."""
    if query.dim() != 4 or value.shape[-1] != query.shape[-1]:
        rest = attn_mask, dropout_p, is_causal
        return aten._scaled_dot_product_attention_math(
            query, key, value, *rest, scale=scale, enable_gqa=enable_gqa
        )[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = attn_mask.log()
    return _ATTENTION(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _fused_silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return aten.silu_backward.grad_input(grad, x, grad_input=torch.empty_like(x))


@contextlib.contextmanager
def aten_ops() -> Iterator[Counter[AtenOp]]:
    """Counts the ATen ops that this thread and its backward passes run on the simulated NPU.

    This includes those inside our host wrappers and fallbacks. Attention dropout is ignored.
    """
    with torch.library._scoped_library("aten", "IMPL") as library, _Listing() as listing:
        library.impl("scaled_dot_product_attention", _fused_attention, "AutogradPrivateUse1")
        library.impl("silu_backward", _fused_silu_backward, "AutogradPrivateUse1")
        yield listing.ops
