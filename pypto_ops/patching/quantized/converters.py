"""The weight converters with which transformers loads and saves experts that stay quantised.

Loading joins each expert's tensors into stacks, and saving splits them again.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers import core_model_loading as conversion

from pypto_ops.patching.quantized.checkpoint import Checkpoint
from pypto_ops.patching.quantized.dense_weight import READ_ONLY
from pypto_ops.patching.quantized.kept_experts import LAYOUT, MATRICES, Pieces

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PATTERN = "pypto_stack"


class _ByTable(conversion.WeightConverter):
    """Looks keys up in a table. Layers that match one pattern may differ in their scheme."""

    def __init__(self, targets: Mapping[str, str]) -> None:
        super().__init__(_PATTERN, _PATTERN, [conversion.MergeModulelist()])
        self.targets = targets

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        return (self.targets[key], _PATTERN) if key in self.targets else (key, None)

    def __deepcopy__(self, memo: dict[int, object]) -> _ByTable:
        """transformers makes a copy for each key."""
        twin = copy.copy(self)
        twin.collected_tensors, twin.layer_targets = defaultdict(list), defaultdict(set)
        return twin


def _stack(model: PreTrainedModel, name: str) -> tuple[Tensor, Pieces]:
    path, _, last = name.rpartition(".")
    module = model.get_submodule(path)
    return module._parameters[last], vars(module)[LAYOUT].pieces[last]


def _own_experts(stack: Any) -> range:
    """Return this rank's experts. Under expert parallelism, each rank has an equal range."""
    if type(stack).__name__ != "DTensor":
        return range(len(stack))
    count, rank = len(stack.to_local()), stack.device_mesh.get_local_rank()
    return range(rank * count, (rank + 1) * count)


class Joining(_ByTable):
    """Builds the stacks. `keys[stack][part][expert]` is the name of a tensor in the checkpoint."""

    def __init__(
        self, targets: Mapping[str, str], keys: Mapping[str, Sequence[Sequence[str]]],
        checkpoint: Checkpoint,
    ) -> None:  # fmt: skip
        super().__init__(targets)
        self.keys, self.checkpoint = keys, checkpoint
        # With this, transformers only maps the pieces, and moves just the stack to its device.
        self.force_cpu = True

    def convert(self, name: str, model: PreTrainedModel, **_: object) -> dict[str, Tensor]:
        self.collected_tensors.clear()
        (empty, pieces), keys = _stack(model, name), self.keys[name]

        def read(expert: int, part: int) -> Tensor:
            return self.checkpoint.read(keys[part][expert])

        try:
            return {name: pieces.joined(_own_experts(empty), read)}
        except ValueError as error:
            raise ValueError(f"in {name.rpartition('.')[0]}, {error}") from None


class Splitting(_ByTable):
    """Splits the stacks. A loaded model keeps it, and `save_pretrained` applies its reverse:
    itself."""

    def reverse_transform(self) -> Splitting:
        return self

    def convert(self, name: str, model: PreTrainedModel, **_: object) -> dict[str, Tensor]:
        (stack,), path = self.collected_tensors.pop(_PATTERN), name.rpartition(".")[0]
        if not model.get_submodule(path)._parameters.keys().isdisjoint(MATRICES):
            raise RuntimeError(f"a dense matrix was assigned to {path}, but {READ_ONLY}")
        pieces = _stack(model, name)[1].split(stack.contiguous())
        return {f"{path}.{key}": piece for key, piece in pieces}
