"""The causal convolution with 4 taps, against a copy and the same maths op by op."""

from dataclasses import replace
from functools import partial

import torch

from benchmarks.modelled.harness import Case, Copy, OpByOp, Sweep, tensor
from pypto_ops.kernels.linear_attention import causal_conv1d, causal_conv1d_backward
from pypto_ops.ops.linear_attention.causal_conv1d import (
    backward_reference,
    reference,
    update_reference,
)

TAPS = 4
bf16 = partial(tensor, dtype=torch.bfloat16)


def sequence(tokens: int, channels: int) -> Case:
    return Case(
        f"causal_conv1d bf16 [1, {channels}, {tokens}]",
        causal_conv1d.causal_conv1d,
        lambda: (bf16(1, tokens, channels).mT, bf16(channels, TAPS), None, True),
        against=[Copy(), OpByOp(reference)],
    )


def packed(documents: int, tokens: int, channels: int) -> Case:
    offsets = torch.arange(documents + 1) * tokens
    return Case(
        f"causal_conv1d bf16 [1, {channels}, {documents * tokens}], {documents} documents",
        causal_conv1d.causal_conv1d,
        lambda: (
            bf16(1, documents * tokens, channels).mT,
            bf16(channels, TAPS),
            None,
            True,
            offsets,
        ),
        against=[Copy(), OpByOp(reference)],
    )


def backward(tokens: int, channels: int, documents: int | None = None) -> Case:
    def arguments() -> tuple[object, ...]:
        grad, x = (bf16(1, tokens, channels).mT for _ in range(2))
        offsets = torch.arange(documents + 1) * (tokens // documents) if documents else None
        return grad, x, bf16(channels, TAPS), None, True, offsets

    return Case(
        f"causal_conv1d backward bf16 [1, {channels}, {tokens}]"
        + (f", {documents} documents" if documents else ""),
        causal_conv1d_backward.causal_conv1d_backward,
        arguments,
        against=[OpByOp(backward_reference)],
    )


def step(batch: int, channels: int = 6144, tested: bool = False) -> Case:
    return Case(
        f"causal_conv1d_update bf16 [{batch}, {channels}, 1]",
        causal_conv1d.causal_conv1d_update,
        lambda: (
            bf16(batch, channels, 1),
            bf16(batch, channels, TAPS),
            bf16(channels, TAPS),
            None,
            True,
        ),
        against=[Copy(), OpByOp(update_reference)],
        tested=tested,
    )


SEQUENCES = [sequence(1, 6144), sequence(512, 6144), sequence(8192, 1024)]
STEPS = [step(1, tested=True), step(16)]
BACKWARD = [backward(512, 6144), backward(512, 6144, documents=4)]
CASES = [
    *SEQUENCES,
    replace(sequence(1024, 128), against=(), tested=True),
    packed(4, 128, 6144),
    replace(packed(2, 64, 128), against=(), tested=True),
    *BACKWARD,
    replace(backward(96, 128), against=(), tested=True),
    *STEPS,
]

SWEEPS = [
    Sweep(
        causal_conv1d,
        {"TILE_TOKENS": [32, 64], "TILE_CHANNELS": [128, 256], "TILES_PER_STEP": [4, 8]},
        SEQUENCES,
    ),
    Sweep(causal_conv1d_backward, {"TILE_TOKENS": [32, 48]}, BACKWARD),
]
