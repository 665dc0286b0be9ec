"""Finds which layers of a model can stay quantised, from its checkpoint's headers or from its
config alone.

transformers' weight conversions tell which parameter each layer of the checkpoint belongs to.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import nn
from transformers import core_model_loading as conversion

from pypto_ops.patching.quantized import kept_experts
from pypto_ops.patching.quantized.kept_experts import MATRICES, StoredMatrix
from pypto_ops.patching.quantized.scheme import Header, Scheme

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from pypto_ops.patching.interfaces import ExpertsModule

USUAL_PARTS = "gate_proj", "up_proj", "down_proj"


class Declined(Exception):
    """Our ops do not take some of the quantised tensors."""


class Layer(NamedTuple):
    """A linear layer of a checkpoint. `keys` and `headers` are indexed by tensor name, such as
    `weight_scale`."""

    name: str
    renamed: str  # After transformers' renamings.
    keys: dict[str, str]
    headers: dict[str, Header]


class Format(Protocol):
    # Whether we must keep the linear layers quantised. Otherwise the format's library does.
    keeps_linear_layers: bool

    def is_quantised(self, headers: Mapping[str, Header]) -> bool: ...

    def scheme(self, layer: Layer) -> Scheme | str:
        """Return the scheme of a quantised layer, or why the ops do not take it."""

    def targets(self, model: PreTrainedModel, layer: Layer) -> bool:
        """Tell whether the config says that the layer is quantised."""

    def scale_dtype(self, model: PreTrainedModel) -> torch.dtype: ...


class Matrices(NamedTuple):
    """`gate_up_proj` or `down_proj`, with its checkpoint layers as `layers[part][expert]`."""

    projection: StoredMatrix
    layers: list[list[Layer]]


class Findings(NamedTuple):
    """The modules that stay quantised, by their paths."""

    experts: dict[str, list[Matrices]]
    linears: dict[str, tuple[Scheme, dict[str, Header]]]


def parts_of(converter: conversion.WeightTransform) -> tuple[str, ...]:
    """Return the names of an expert's layers, if this conversion stacks them and does no more."""
    steps = getattr(converter, "operations", ())
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in steps]
    sources = [pattern.replace("\\", "").split(".") for pattern in converter.source_patterns]
    if steps != [("MergeModulelist", 0), ("Concatenate", 1)][: len(sources)]:
        return ()
    if not converter.target_patterns[0].endswith(MATRICES) or len(sources) > len(steps):
        return ()
    is_usual = all(source[-3:-2] == ["*"] and source[-1] == "weight" for source in sources)
    return tuple(source[-2] for source in sources) if is_usual else ()


def _parts(converters: Sequence[conversion.WeightConverter]) -> dict[str | None, tuple[str, ...]]:
    return {pattern: parts_of(each) for each in converters for pattern in each.source_patterns}


def _usual_converters() -> list[conversion.WeightConverter]:
    """Return converters for experts that are stored as separate layers.

    Quantisers write such layers even for models whose dense checkpoints hold stacks, such as
    Qwen3-VL and Gemma 4. transformers has no converters for those.
    """
    gate, up, down = (f".experts.*.{part}.weight" for part in USUAL_PARTS)
    steps = [conversion.MergeModulelist(dim=0), conversion.Concatenate(dim=1)]
    return [
        conversion.WeightConverter([gate, up], f".experts.{MATRICES[0]}", steps),
        conversion.WeightConverter(down, f".experts.{MATRICES[1]}", steps[:1]),
    ]


def modules_of_experts(model: PreTrainedModel) -> dict[str, ExpertsModule]:
    return {
        path: module
        for path, module in model.named_modules()
        if all(name in module._parameters for name in MATRICES) and "is_transposed" in vars(module)
    }


class Survey:
    def __init__(
        self,
        model: PreTrainedModel,
        conversions: Sequence[conversion.WeightTransform],
        format: Format,
    ) -> None:
        self.model, self.format, self.state = model, format, model.state_dict()
        conversions = copy.deepcopy(conversions)  # They remember what they have matched.
        self.renamings = [c for c in conversions if isinstance(c, conversion.WeightRenaming)]
        self.converters = [c for c in conversions if isinstance(c, conversion.WeightConverter)]
        self.experts, self.own_parts = modules_of_experts(model), _parts(self.converters)
        self.converters += _usual_converters() if self.experts else []
        self.parts = _parts(self.converters)
        # The patterns that the checkpoint's quantised layers match, once it has been read.
        self.quantised: set[str | None] | None = None

    def needs_usual_converters(self) -> bool:
        """Tell whether transformers alone would miss the experts, and initialise them randomly."""
        return bool((self.quantised or set()) - {None, *self.own_parts})

    def is_dense(self, converter: conversion.WeightTransform) -> bool:
        """Tell whether `converter` stacks layers that are all dense in the checkpoint."""
        is_unused = self.quantised is not None and self.quantised.isdisjoint(_parts([converter]))
        return is_unused and bool(parts_of(converter))

    def renamed_layers(self, headers: Mapping[str, Header]) -> Iterator[tuple[Layer, str]]:
        """Yield the checkpoint's layers that have another path in the model, and that path."""
        for layer in self._layers(headers):
            target, pattern = self._target(f"{layer.renamed}.weight")
            if pattern is None and target in self.state and target != f"{layer.name}.weight":
                yield layer, target.removesuffix(".weight")

    def _target(self, key: str) -> tuple[str, str | None]:
        """Return the model's name for a renamed key, and the pattern of its converter."""
        prefix = self.model.base_model_prefix
        name, pattern = conversion.rename_source_key(key, [], self.converters, prefix, self.state)
        return name, pattern

    def _layers(self, headers: Mapping[str, Header]) -> list[Layer]:
        layers: dict[str, Layer] = {}
        for key in sorted(headers, key=conversion.dot_natural_key):
            renamed, _, last = conversion.apply_renamings(key, self.renamings).rpartition(".")
            layer = layers.setdefault(renamed, Layer(key.rpartition(".")[0], renamed, {}, {}))
            layer.keys[last], layer.headers[last] = key, headers[key]
        return list(layers.values())

    def _stored(self, layer: Layer, rows: int, columns: int) -> tuple[Scheme, dict[str, Header]]:
        """Return a layer's scheme and tensors. If it has no headers, the scheme supplies them."""
        if isinstance(scheme := self.format.scheme(layer), str):
            raise Declined(f"{layer.name}: {scheme}")
        wanted = scheme.headers(rows, columns, self.format.scale_dtype(self.model))
        headers = layer.headers or wanted
        # transformers would go on without it, or pair one expert's weight with another's scale.
        for name in filter(None, (scheme.weight, scheme.scale, scheme.zero_point)):
            if name not in headers:
                raise ValueError(f"in the checkpoint, {layer.name} lacks its {name}")
        if why := scheme.why_not(headers, rows, columns):
            raise Declined(f"{layer.name}: {why}")
        return scheme, {name: headers[name] for name in wanted if name in headers}

    def _matrices(self, target: str, parts: tuple[str, ...], layers: list[list[Layer]]) -> Matrices:
        _, rows, columns = self.state[target].shape
        first, *others = (
            self._stored(layer, rows // len(parts), columns) for each in layers for layer in each
        )
        if any(other != first for other in others):
            raise Declined(f"the layers of {target} are not all quantised alike")
        return Matrices(StoredMatrix(parts, *first), layers)

    def _paired(self, found: Mapping[str, Matrices]) -> dict[str, list[Matrices]]:
        experts = {}
        for path in dict.fromkeys(target.rpartition(".")[0] for target in found):
            both = [found[name] for each in MATRICES if (name := f"{path}.{each}") in found]
            if len(both) < len(MATRICES):
                raise Declined(f"only one projection of {path} is quantised")
            inner = self.state[f"{path}.{MATRICES[1]}"].shape[2]
            if why := kept_experts.why_not(both[0].projection, both[1].projection, inner):
                raise Declined(f"{path}: {why}")
            experts[path] = both
        return experts

    def _is_of_experts(self, target: str, pattern: str | None) -> bool:
        module = self.experts.get(target.rpartition(".")[0])
        return bool(module and not module.is_transposed and self.parts.get(pattern))

    def _is_linear(self, target: str, pattern: str | None) -> bool:
        path, _, name = target.rpartition(".")
        is_plain = pattern is None and name == "weight" and target in self.state
        return is_plain and type(self.model.get_submodule(path)) is nn.Linear

    def of_checkpoint(self, headers: Mapping[str, Header]) -> Findings:
        by_target: dict[str, dict[str, list[Layer]]] = defaultdict(dict)
        linears, layers = {}, self._layers(headers)
        stacked = tuple(f"{name}_weight" for name in MATRICES)
        if any(last.startswith(stacked) for layer in layers for last in layer.keys):
            return self.of_config()  # It was saved with `save_original_format=False`.
        layers = [layer for layer in layers if self.format.is_quantised(layer.headers)]
        targets = [self._target(f"{layer.renamed}.weight") for layer in layers]
        self.quantised = {pattern for target, pattern in targets if target in self.state}
        for layer, (target, pattern) in zip(layers, targets, strict=True):
            if self._is_of_experts(target, pattern):
                parts = by_target[target] or {part: [] for part in self.parts[pattern]}
                parts[layer.renamed.rpartition(".")[2]].append(layer)
                by_target[target] = parts
            elif target in self.state and pattern not in (None, *self.own_parts):
                raise Declined(f"{layer.name} is of experts that are not in the usual layout")
            elif self.format.keeps_linear_layers and self._is_linear(target, pattern):
                linears[target.removesuffix(".weight")] = self._stored(
                    layer, *self.state[target].shape
                )
            elif self.format.keeps_linear_layers and self._is_loaded(layer):
                raise Declined(f"{layer.name} is neither a plain linear layer nor an expert's")
        found = {}
        for target, parts in by_target.items():
            wanted = list(map(str, range(len(self.state[target]))))
            for part, each in parts.items():
                if [layer.renamed.split(".")[-2] for layer in each] != wanted:
                    raise Declined(f"{target} lacks a quantised {part} for some of its experts")
            found[target] = self._matrices(target, tuple(parts), list(parts.values()))
        return Findings(self._paired(found), linears)

    def _is_loaded(self, layer: Layer) -> bool:
        """A checkpoint may have layers that the model lacks, such as those of a draft model."""
        renamed = (self._target(f"{layer.renamed}.{last}")[0] for last in layer.keys)
        return any(name in self.state for name in (*renamed, *layer.keys.values()))

    def _named(self, renamed: str, backwards: Sequence[conversion.WeightTransform]) -> Layer:
        key = conversion.apply_renamings(f"{renamed}.weight", backwards)
        return Layer(key.rpartition(".")[0], renamed, {}, {})

    def of_config(self) -> Findings:
        """Survey without a checkpoint, on the assumption that all experts are like the first."""
        renamings = (r for r in self.renamings if not isinstance(r, conversion.PrefixChange))
        backwards = [renaming.reverse_transform() for renaming in renamings][::-1]
        found, linears = {}, {}
        known = self.own_parts if any(self.own_parts.values()) else self.parts
        for path in self.experts:
            for parts in filter(None, dict.fromkeys(known.values())):
                layers = [self._named(f"{path}.0.{part}", backwards) for part in parts]
                target, pattern = self._target(f"{layers[0].renamed}.weight")
                if self._is_of_experts(target, pattern) and self.format.targets(
                    self.model, layers[0]
                ):
                    found[target] = self._matrices(target, parts, [[layer] for layer in layers])
        for path, module in self.model.named_modules() if self.format.keeps_linear_layers else ():
            layer = self._named(path, backwards)
            if type(module) is nn.Linear and self.format.targets(self.model, layer):
                linears[path] = self._stored(layer, *module.weight.shape)
        return Findings(self._paired(found), linears)
