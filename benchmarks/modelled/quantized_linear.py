"""The quantised linear. PyPTO's cost model lacks the instructions for packed and FP8 weights."""

import torch

from benchmarks.modelled.harness import Case, Copy, Published, tensor
from pypto_ops.kernels.products import quantized_linear

# The two products of the vendor's W8A8 MLP (models/glm_v4_5/glm_ffn_shared_expert_quant.py at
# r0.2.0), each alone, with its own rounding, tiles and loop: cycles by tokens, size and features.
VENDOR = {
    (1, 5120, 384): 38_890,
    (16, 5120, 384): 59_929,
    (128, 5120, 384): 79_709,
    (512, 5120, 384): 311_824,
    (1, 192, 5120): 31_910,
    (16, 192, 5120): 55_937,
    (128, 192, 5120): 76_758,
    (512, 192, 5120): 292_320,
}


def _weight(size: int, features: int, groups: int) -> tuple[torch.Tensor, torch.Tensor, None]:
    scale = tensor(features, groups, dtype=torch.bfloat16)
    return tensor(features, size, dtype=torch.int8), scale, None


def case(rows: int, size: int, features: int, *, int8_input: bool, tested: bool = False) -> Case:
    vendor = VENDOR.get((rows, size, features))
    return Case(
        f"quantized_linear {'W8A8' if int8_input else 'W8A16'} bf16 [{rows}, {size}] to {features}",
        quantized_linear.quantized_linear,
        lambda: (
            tensor(rows, size, dtype=torch.bfloat16),
            *_weight(size, features, 1 if int8_input else size // 128),
            *(None, 8, int8_input),
        ),
        against=[Published("the vendor's", vendor, at_most=1)] if vendor else [Copy()],
        tested=tested,
    )


CASES = [
    *(case(*shape, int8_input=True, tested=shape == (1, 192, 5120)) for shape in VENDOR),
    *(case(rows, 1024, 3072, int8_input=int8) for int8 in (True, False) for rows in (1, 16)),
    case(512, 1024, 3072, int8_input=False),
    Case(
        "quantized_linear W8A8 bf16 [16, 1024] to 3072, static input scale",
        quantized_linear.quantized_linear,
        lambda: (
            tensor(16, 1024, dtype=torch.bfloat16),
            *_weight(1024, 3072, 1),
            *(None, 8, True, tensor(1)),
        ),
        against=[Copy()],
    ),
    Case(
        "quantized_linear backward, int8, bf16 [512, 3072] to 1024",
        quantized_linear.quantized_linear_backward,
        lambda: (tensor(512, 3072, dtype=torch.bfloat16), *_weight(1024, 3072, 8), 8),
        against=[Copy()],
    ),
]
