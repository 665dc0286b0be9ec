"""torch_npu's fused ops, which `selftest` times on an NPU as the alternative to ours.

Each adapter takes the arguments of an op's workload and converts them to the fused op's layout,
which is not timed. It returns a function that calls the fused op and returns the equivalent of our
op's first result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pypto_ops._extras import require
from pypto_ops.core.op import Args

Rival = Callable[[], Tensor]

# The relative error that separates bf16 rounding from a different formula. It is not a test of
# torch_npu's accuracy.
_SAME_FORMULA = 0.03


@dataclass(frozen=True)
class FusedOp:
    name: str
    adapter: Callable[..., Rival]
    chip: str = ""  # What the device's name must contain.

    def checked_call(self, args: Args, ours: Tensor) -> Rival:
        rival = self.adapter(require("torch_npu"), *args)
        theirs, ours = rival().cpu().float().flatten(), ours.cpu().float().flatten()
        if not (theirs - ours).norm() <= _SAME_FORMULA * ours.norm():
            raise ValueError("its result differs from ours")
        return rival


def _rms_norm(npu: ModuleType, x: Tensor, weight: Tensor, eps: float, *rest: object) -> Rival:
    return lambda: npu.npu_rms_norm(x, weight, eps)[0]


def _add_rms_norm(
    npu: ModuleType, x: Tensor, residual: Tensor, weight: Tensor, eps: float, style: str
) -> Rival:
    return lambda: npu.npu_add_rms_norm(x, residual, weight, eps)[0]


def _swiglu(npu: ModuleType, gate: Tensor, up: Tensor, *options: object) -> Rival:
    joined = torch.cat([gate, up], -1)
    return lambda: npu.npu_swiglu(joined)


def _rope(npu: ModuleType, x: Tensor, cos: Tensor, sin: Tensor, *options: object) -> Rival:
    """The workload's memory is token-major, so the transpose gives the fused op's BSND layout."""
    by_token, tables = x.transpose(1, 2), (cos[None, :, None], sin[None, :, None])
    return lambda: npu.npu_rotary_mul(by_token, *tables).transpose(1, 2)


def _qk_norm_rope(
    npu: ModuleType, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor,
    cos: Tensor, sin: Tensor, eps: float, style: str,
) -> Rival:  # fmt: skip
    heads = (k.transpose(1, 2), k_weight), (q.transpose(1, 2), q_weight)
    tables = cos[None, :, None], sin[None, :, None]

    def call() -> Tensor:
        _, out = (npu.npu_rotary_mul(npu.npu_rms_norm(*each, eps)[0], *tables) for each in heads)
        return out.transpose(1, 2)

    return call


def _attention(
    npu: ModuleType, query: Tensor, key: Tensor, value: Tensor, *options: object
) -> Rival:
    settings = {
        "num_heads": query.shape[1],
        "num_key_value_heads": key.shape[1],
        "input_layout": "BNSD",
        "scale": query.shape[3] ** -0.5,
    }
    return lambda: npu.npu_fused_infer_attention_score(query, key, value, **settings)[0]


def _delta_step(
    npu: ModuleType, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor,
    *options: object,
) -> Rival:  # fmt: skip
    """The fused op takes normalised q and k and a transposed bf16 state, so it does less work."""
    q, k = (normalize(x[0].float(), dim=-1).to(v.dtype) for x in (q, k))
    operands = q, k, v[0], state.mT.contiguous().to(v.dtype)
    settings = {
        "beta": beta[0],
        "g": g[0],
        "scale": q.shape[-1] ** -0.5,
        "actual_seq_lengths": q.new_ones(1, dtype=torch.int32),
        "ssm_state_indices": q.new_zeros(1, dtype=torch.int32),
    }
    return lambda: npu.npu_recurrent_gated_delta_rule(*operands, **settings)


def _w8a8(npu: ModuleType, x: Tensor, weight: Tensor, scale: Tensor, *options: object) -> Rival:
    columns, scales = weight.t(), scale.flatten()

    def call() -> Tensor:
        levels, steps = npu.npu_dynamic_quant(x)
        return npu.npu_quant_matmul(
            levels, columns, scales, pertoken_scale=steps, output_dtype=x.dtype
        )

    return call


def _sinkhorn(npu: ModuleType, x: Tensor, num_iters: int, eps: float) -> Rival:
    return lambda: npu.npu_mhc_sinkhorn(x, eps=eps, num_iters=num_iters)[0]


def _mhc_post(npu: ModuleType, x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Rival:
    return lambda: npu.npu_mhc_post(streams, comb, x, post)


FUSED_OPS = {
    "rms_norm": FusedOp("npu_rms_norm", _rms_norm),
    "add_rms_norm": FusedOp("npu_add_rms_norm", _add_rms_norm),
    "swiglu": FusedOp("npu_swiglu", _swiglu),
    "rope": FusedOp("npu_rotary_mul", _rope),
    "qk_norm_rope": FusedOp("npu_rms_norm + npu_rotary_mul", _qk_norm_rope),
    "attention": FusedOp("npu_fused_infer_attention_score", _attention),
    "gated_delta_rule": FusedOp("npu_recurrent_gated_delta_rule", _delta_step),
    "quantized_linear": FusedOp("npu_dynamic_quant + npu_quant_matmul", _w8a8),
    "sinkhorn": FusedOp("npu_mhc_sinkhorn", _sinkhorn, chip="950"),
    "mhc_post": FusedOp("npu_mhc_post", _mhc_post, chip="950"),
}
