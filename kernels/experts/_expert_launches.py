"""Lays out the tensors of `moe_experts` or its backward, and packs its stages into launches.

A *stage* is a function that opens some loops, and a barrier separates it from the next. As a rule
all stages share one launch. There are more for two reasons: a stack that is too large for PyPTO is
taken a *shelf* of experts at a time, and many tokens on large quantised experts would compile too
slowly.
"""

import functools
from collections.abc import Callable

import pypto
import torch

from pypto_ops.kernels.experts._expert_layer import MoeLayer
from pypto_ops.kernels.experts._expert_pairs import SUM_ROWS, Sorted, Tensors, sort_pairs
from pypto_ops.kernels.shared.common import (
    barrier,
    empty_with_slack,
    jit_options,
    keep_cube_tasks_apart,
    no_combine_axis,
    steps_within_workspace,
)
from pypto_ops.kernels.shared.entries import Argument, Parameter, entry
from pypto_ops.npu.launch import Kernel, launch
from pypto_ops.ops.experts._experts import Mixture

Stage = Callable[[MoeLayer, Tensors], None]

# The buffers for dequantised experts (*seats*) take at most this much memory, and hold at most 1 /
# SEAT_SHARE of the experts. There is always one.
SEAT_BYTES = 128 << 20
SEAT_SHARE = 4


@functools.cache
def _kernel(
    name: str,
    layer: MoeLayer,
    stages: tuple[Stage, ...],
    parameters: tuple[tuple[str, Parameter], ...],
    step_bytes: int,
) -> Kernel:
    def body(given: list[pypto.Tensor]) -> None:
        no_combine_axis()
        keep_cube_tasks_apart()
        tensors = dict(zip(dict(parameters), given, strict=True))
        stages[0](layer, tensors)
        for stage in stages[1:]:
            for _ in barrier():
                stage(layer, tensors)

    return entry(name, dict(parameters), body, jit_options(steps_within_workspace(step_bytes)))


def _step_bytes(layer: MoeLayer) -> int:
    """About the most that one loop step passes between its tasks."""
    if not layer.is_sorted:
        stacks = (stack for stack in (layer.gate_up, layer.down) if stack.is_weight_only)
        expanded = (stack.expanded_bytes(stack.expanding_step) for stack in stacks)
        return layer.token_bytes + max(expanded, default=0)
    block = layer.rows * (layer.hidden + 3 * layer.inner) * (2 if layer.down.product else 1)
    return 4 * max(block, SUM_ROWS * layer.top_k * layer.hidden)


class Launches:
    """One call of an op. Its stages find the tensors by these names."""

    def __init__(self, name: str, layer: MoeLayer, mixture: Mixture, x: torch.Tensor) -> None:
        self._name, self._layer, self._x = name, layer, x
        self._pairs = x.numel() // layer.hidden * layer.top_k
        self._starts: torch.Tensor | None = None
        # Adding a bias, or splitting gate from up, can pass a product's result between tasks again.
        passes_twice = layer.interleaved or any(each.bias is not None for each in mixture.stacks)
        self.step_bytes = _step_bytes(layer) * (2 if passes_twice else 1)
        self.tensors: dict[str, Argument] = {}
        # The tensors with a leading axis of experts. A stage sees their first two axes flattened.
        self.stacks: dict[str, torch.Tensor] = {}
        for stack, given in zip((layer.gate_up, layer.down), mixture.stacks, strict=True):
            self.stacks |= stack.operands(given)

    def add(self, **tensors: torch.Tensor) -> None:
        """The length of each is not compiled in."""
        self.tensors |= {name: Argument(tensor, 1) for name, tensor in tensors.items()}

    def scratch(
        self, name: str, width: int, dtype: torch.dtype | None = None, slack_rows: int = 0
    ) -> torch.Tensor:
        """A row for each pair. No stage writes those of other ranks' experts, so they are zeros."""
        tensor = empty_with_slack(self._x, (self._pairs, width), slack_rows * width, dtype)
        self.add(**{name: tensor})
        return tensor.zero_() if self._layer.expert_parallel else tensor

    def sort(self, experts: torch.Tensor, weights: torch.Tensor) -> Sorted:
        pairs = sort_pairs(self._layer, experts, weights)
        self.add(tokens=pairs.tokens, places=pairs.places)
        self._starts = pairs.starts
        return pairs

    def add_seats(self) -> None:
        layer = self._layer
        expert_bytes = 3 * layer.hidden * layer.inner * self._x.itemsize
        count = max(min(SEAT_BYTES // expert_bytes, layer.shelf // SEAT_SHARE), 1)
        for stack in layer.gate_up, layer.down:
            seats = self._x.new_empty(count * stack.features, stack.size)
            self.tensors[stack.prefix + "seats"] = Argument(seats)

    def _launch(self, stages: tuple[Stage, ...], first: int) -> None:
        layer, named = self._layer, dict(self.tensors)
        for name, stack in self.stacks.items():
            named[name] = Argument(stack[first : first + layer.shelf].flatten(0, 1))
        if self._starts is not None:
            named["starts"] = Argument(self._starts[first : first + layer.shelf + 1])
        elif layer.shelf < layer.count:  # Passed as a size, so that no launch fills a tensor.
            named["shelf"] = Argument(self._x.new_empty(first + 1, dtype=torch.int8), 1)
        parameters = tuple((name, each.parameter) for name, each in named.items())
        kernel = _kernel(self._name, layer, stages, parameters, self.step_bytes)
        launch(kernel, *(each.tensor for each in named.values()))

    def run(self, *stages: Stage, last: Stage | None = None) -> None:
        """Runs ``stages`` for each shelf, and then ``last``, which reads no expert, once."""
        layer, ending = self._layer, (last,) if last else ()
        groups = [stages]
        if layer.is_sorted and layer.down.product and not layer.is_small:
            groups = [(stage,) for stage in stages]
        if layer.shelf == layer.count:
            groups[-1], ending = groups[-1] + ending, ()
        for group in groups:
            for first in range(0, layer.count, layer.shelf):
                self._launch(group, first)
        if ending:
            self._launch(ending, 0)
