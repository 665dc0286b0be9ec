"""One token of Qwen3.5's delta-rule layer in three launches: the norm, the products and the gates;
the convolution's own kernel; and the recurrence with its gated norm."""

import functools

import pypto
import torch

from pypto_ops.core.overlap import check_apart
from pypto_ops.kernels.decoding import _blocks
from pypto_ops.kernels.decoding._blocks import Norm, Stage
from pypto_ops.kernels.linear_attention import _delta_step as rule
from pypto_ops.kernels.linear_attention._delta_heads import DeltaHeads
from pypto_ops.kernels.linear_attention.causal_conv1d import causal_conv1d_update
from pypto_ops.kernels.norms._rows import Normed, rounded
from pypto_ops.kernels.norms.rms_norm import gated_norm
from pypto_ops.kernels.products._products import Layer, Product, Step
from pypto_ops.kernels.shared.common import (
    FP32,
    aligned,
    as_rows,
    cast_to,
    check_size,
    combine_axis,
    dtypes_of,
    fuse_into_one_task,
    jit_options,
    load_rows,
    no_combine_axis,
    ones_like,
    sigmoid_divisor,
)
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.npu.records import Unsupported
from pypto_ops.ops.decoding._blocks import Projection


def _softplus(x: pypto.Tensor) -> pypto.Tensor:
    return pypto.maximum(x, 0.0) + pypto.log(pypto.exp(pypto.abs(x) * -1.0) + 1.0)


def _write_gates(
    b: pypto.Tensor,
    a: pypto.Tensor,
    constants: list[pypto.Tensor],
    corner: list[pypto.SymInt],
    outputs: list[pypto.Tensor],
) -> None:
    count = b.shape[1]
    a_log, dt_bias = (_blocks.load_fp32(each, [0, corner[1]], [1, count], 1) for each in constants)
    beta = ones_like(b) / sigmoid_divisor(cast_to(b, FP32))
    g = _softplus(cast_to(a, FP32) + dt_bias) * (pypto.exp(a_log) * -1.0)
    for gate, out in zip((g, beta), outputs, strict=True):
        pypto.assemble(gate, corner, out)


def stages_of(
    qkv: Product, z: Product, b: Product, a: Product, few_steps: bool = False
) -> list[Stage]:
    among = qkv.features + z.features + 2 * b.features
    return [Stage.of(*each, among=among, few_steps=few_steps) for each in ([qkv], [z], [b, a])]


def write_products(
    stages: list[Stage],
    layers: list[Layer],
    norm: Norm,
    inputs: list[pypto.Tensor],
    outputs: list[pypto.Tensor],
) -> None:
    """``inputs`` are x, the norm's weight, a_log and dt_bias, and ``outputs`` the products with
    qkv and z, g and beta."""
    x, norm_weight, *constants = inputs

    def write_gates(row: pypto.SymInt, step: Step) -> None:
        tokens = norm.tokens(load_rows(x, row, stages[2].rows), norm_weight)
        b, a = _blocks.normed_sums(layers[2:], tokens, step)
        with _blocks.finishing(layers[2].product):
            _write_gates(b.result(), a.result(), constants, [row, step.first], outputs[2:])

    for stage, layer, out in zip(stages[:2], layers, outputs, strict=False):
        _blocks.write_product(stage, layer, norm, x, norm_weight, out)
    stages[2].each_block(x, write_gates)


@functools.cache
def _products_kernel(
    norm: Norm, qkv: Product, z: Product, b: Product, a: Product, *dtypes: pypto.DataType
) -> Kernel:
    (a_log_dtype, dt_bias_dtype), dtype, stages = dtypes, qkv.dtype, stages_of(qkv, z, b, a)

    @pypto.frontend.jit(**jit_options(_blocks.steps_in_flight(*stages)))
    def delta_products_kernel(
        x: pypto.Tensor([pypto.DYNAMIC, qkv.size], dtype),
        norm_weight: pypto.Tensor([1, qkv.size], dtype),
        qkv_words: qkv.operand(0),
        qkv_scale: qkv.operand(1),
        qkv_zeros: qkv.operand(2),
        qkv_bias: qkv.operand(3),
        z_words: z.operand(0),
        z_scale: z.operand(1),
        z_zeros: z.operand(2),
        z_bias: z.operand(3),
        b_words: b.operand(0),
        b_scale: b.operand(1),
        b_zeros: b.operand(2),
        b_bias: b.operand(3),
        a_words: a.operand(0),
        a_scale: a.operand(1),
        a_zeros: a.operand(2),
        a_bias: a.operand(3),
        a_log: pypto.Tensor([1, a.features], a_log_dtype),
        dt_bias: pypto.Tensor([1, a.features], dt_bias_dtype),
        mixed: pypto.Tensor([pypto.DYNAMIC, qkv.features], dtype),
        gate: pypto.Tensor([pypto.DYNAMIC, z.features], dtype),
        g: pypto.Tensor([pypto.DYNAMIC, a.features], FP32),
        beta: pypto.Tensor([pypto.DYNAMIC, b.features], FP32),
    ):
        no_combine_axis()
        layers = [
            Layer(stages[0].products[0], qkv_words, qkv_scale, qkv_zeros, qkv_bias),
            Layer(stages[1].products[0], z_words, z_scale, z_zeros, z_bias),
            Layer(stages[2].products[0], b_words, b_scale, b_zeros, b_bias),
            Layer(stages[2].products[1], a_words, a_scale, a_zeros, a_bias),
        ]
        inputs = [x, norm_weight, a_log, dt_bias]
        write_products(stages, layers, norm, inputs, [mixed, gate, g, beta])

    return delta_products_kernel


def advance_head(
    heads: DeltaHeads,
    eps: float,
    inputs: list[pypto.Tensor],
    outputs: list[pypto.Tensor],
    index: pypto.SymInt,
    state_index: pypto.SymInt,
    activation: str = "silu",
) -> None:
    """A loop step that takes one state through one token. ``index`` counts all tokens' heads.

    The tensors are those of `_recurrence_kernel`.
    """
    (mixed, gate, g, beta, weight, initial), (out, final) = inputs, outputs
    key_size, value_size, dtype = heads.key_size, heads.value_size, out.dtype
    row, head = index // heads.values, index % heads.values
    fuse_into_one_task()
    pypto.set_vec_tile_shapes(1, key_size)
    q, k = rule.directions(
        rule.load_head(mixed, 1, key_size, row, head // heads.group),
        rule.load_head(mixed, 1, key_size, row, heads.keys + head // heads.group),
        heads,
    )
    pypto.set_vec_tile_shapes(1, value_size)
    v = pypto.view(mixed, [1, value_size], [row, 2 * heads.keys * key_size + head * value_size])
    result, state = rule.advance(
        q,
        k,
        cast_to(v, FP32),
        pypto.view(g, [1, 1], [index, 0]),
        pypto.view(beta, [1, 1], [index, 0]),
        pypto.view(initial, [key_size, value_size], [state_index * key_size, 0]),
    )
    pypto.assemble(state, [state_index * key_size, 0], final)
    pypto.set_vec_tile_shapes(1, value_size)
    normed = Normed(rounded(result, dtype), dtype, weight, eps, "cast_first")
    gated = gated_norm(normed, rule.load_head(gate, 1, value_size, row, head), activation)
    pypto.assemble(cast_to(gated, dtype), [row, head * value_size], out)


def recurrence_combine_axis(heads: DeltaHeads) -> None:
    combine_axis(rule.COMBINE_AXIS, (1, heads.value_size), (1, heads.value_size))


@functools.cache
def _recurrence_kernel(dtype: pypto.DataType, heads: DeltaHeads, eps: float) -> Kernel:
    value_size, count, keys = heads.value_size, heads.values, heads.keys * heads.key_size

    @pypto.frontend.jit(**jit_options(_blocks.STEPS_IN_FLIGHT))
    def delta_recurrence_kernel(
        mixed: pypto.Tensor([pypto.DYNAMIC, 2 * keys + count * value_size], dtype),
        gate: pypto.Tensor([pypto.DYNAMIC, count * value_size], dtype),
        g: pypto.Tensor([pypto.DYNAMIC, 1], FP32),
        beta: pypto.Tensor([pypto.DYNAMIC, 1], FP32),
        weight: pypto.Tensor([1, value_size], dtype),
        initial: pypto.Tensor([pypto.DYNAMIC, value_size], FP32),
        out: pypto.Tensor([pypto.DYNAMIC, count * value_size], dtype),
        final: pypto.Tensor([pypto.DYNAMIC, value_size], FP32),
    ):
        recurrence_combine_axis(heads)
        for index in pypto.loop(g.shape[0]):
            inputs = [mixed, gate, g, beta, weight, initial]
            advance_head(heads, eps, inputs, [out, final], index, index)

    return delta_recurrence_kernel


def heads_of(conv_state: torch.Tensor, state: torch.Tensor) -> DeltaHeads:
    """Checks the later launches' limits too: once a state is written, it is too late to fall
    back."""
    count, sizes = state.shape[-3], state.shape[-2:]
    key_size, value_size = sizes
    if sizes != tuple(map(aligned, sizes)) or sizes.numel() > rule.STEP_TASK_ELEMENTS:
        raise Unsupported(
            f"the kernel takes head sizes that 16 divides, with a product of up to "
            f"{rule.STEP_TASK_ELEMENTS}, not {key_size} and {value_size}"
        )
    check_size(conv_state, state)
    key_heads = (conv_state.shape[1] - count * value_size) // (2 * key_size)
    return DeltaHeads(key_heads, count, key_size, value_size, key_size**-0.5, l2norm=True)


def delta_block(
    x: torch.Tensor, norm_weight: torch.Tensor, qkv_weight: torch.Tensor,
    qkv_scale: torch.Tensor | None, qkv_zero_point: torch.Tensor | None,
    qkv_bias: torch.Tensor | None, z_weight: torch.Tensor, z_scale: torch.Tensor | None,
    z_zero_point: torch.Tensor | None, z_bias: torch.Tensor | None, b_weight: torch.Tensor,
    b_scale: torch.Tensor | None, b_zero_point: torch.Tensor | None, b_bias: torch.Tensor | None,
    a_weight: torch.Tensor, a_scale: torch.Tensor | None, a_zero_point: torch.Tensor | None,
    a_bias: torch.Tensor | None, conv_weight: torch.Tensor, a_log: torch.Tensor,
    dt_bias: torch.Tensor, head_norm_weight: torch.Tensor, conv_state: torch.Tensor,
    state: torch.Tensor, eps: float, style: str, quantize_input: bool,
) -> torch.Tensor:  # fmt: skip
    check_apart([("conv_state", conv_state), ("state", state)])
    layers = [
        Projection(qkv_weight, qkv_scale, qkv_zero_point, qkv_bias),
        Projection(z_weight, z_scale, z_zero_point, z_bias),
        Projection(b_weight, b_scale, b_zero_point, b_bias),
        Projection(a_weight, a_scale, a_zero_point, a_bias),
    ]
    if x.shape[1] != 1:
        raise Unsupported(f"the kernels take one token of each sequence, not {x.shape[1]}")
    heads = heads_of(conv_state, state)
    products, operands = _blocks.products_of(layers, [x.shape[2]] * 4, x, quantize_input)
    batch, count = state.shape[:2]
    mixed, gate = (x.new_empty(batch, product.features) for product in products[:2])
    g, beta = (x.new_empty(batch, count, dtype=torch.float32) for _ in range(2))
    kernel = _products_kernel(Norm(eps, style), *products, *dtypes_of(a_log, dt_bias))
    inputs = as_rows(x), as_rows(norm_weight), *operands, as_rows(a_log), as_rows(dt_bias)
    launch(kernel, *inputs, mixed, gate, g, beta)

    mixed = causal_conv1d_update(mixed[..., None], conv_state, conv_weight, None, True)[..., 0]

    out, states = torch.empty_like(gate), as_rows(state)
    inputs = mixed, gate, g.view(-1, 1), beta.view(-1, 1), as_rows(head_norm_weight)
    kernel = _recurrence_kernel(products[0].dtype, heads, eps)
    launch(kernel, *inputs, states, out, states)  # pypto: ignore[one-launch]
    if not state.is_contiguous():
        state.copy_(states.view(state.shape))
    return out[:, None]
