"""The attention sublayer of `decoder_layers`, on a dense cache or a paged one.

Each token attends by itself, as in decoding, once the keys of all of them are in the cache.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import pypto
import torch

from pypto_ops.kernels.attention import attention_decode, paged_attention, write_paged_cache
from pypto_ops.kernels.attention._attention import (
    cache_rows,
    capacity_of,
    check_head_limits,
    first_key,
    unexpanded,
)
from pypto_ops.kernels.attention._decoding import MOST_ROWS, HeadSpec, Split, scratch, sink_column
from pypto_ops.kernels.decoding import _blocks
from pypto_ops.kernels.decoding._blocks import Stage
from pypto_ops.kernels.decoding._sublayers import (
    Bound,
    Host,
    Sublayer,
    Tensors,
    layers_in,
    vectors,
    write_result,
)
from pypto_ops.kernels.decoding.qkv_block import Heads, cache_layout, write_heads
from pypto_ops.kernels.products._products import Product
from pypto_ops.kernels.shared.common import as_rows, barrier, check_size, excess, largest_divisor
from pypto_ops.kernels.shared.entries import Argument
from pypto_ops.ops.attention._attention_reference import scale_or_default
from pypto_ops.ops.decoding._layers import CACHES, HEAD_NORMS, Layer, Settings

# The most key heads in a loop step, if there are several tokens. Each is compiled by itself.
HEADS_PER_STEP = 4

# Where the tokens' keys and values are written.
_NEW = "new_keys", "new_values"
_DECODER = "query_cut", "by_query", "by_span", "attended_cut"


@dataclass
class _Slices(attention_decode.Slices):
    """Each sequence has ``tokens`` queries for a head. ``batch`` counts those of all of them."""

    tokens: pypto.SymbolicScalar

    def _token(self, row: pypto.SymInt) -> pypto.SymbolicScalar:
        return row // (self.query.shape[0] // self.batch)

    def length(self, row: pypto.SymInt) -> pypto.SymbolicScalar:
        if self.mask is not None and self.window is None:
            return self.keys
        return self.keys - self.tokens + 1 + self._token(row) % self.tokens

    def _first_key(self, rows: pypto.Tensor, row: pypto.SymInt) -> pypto.SymInt:
        heads = self.query.shape[0] // self.batch // self.heads.group
        head = self._token(row) // self.tokens * heads + row // self.heads.group % heads
        return first_key(rows, head, self.batch // self.tokens * heads, self.keys)


@dataclass
class _ListedPages(paged_attention.Pages):
    """``starts`` tells which tokens each sequence has."""

    starts: pypto.Tensor
    # The sequence of the open loops, and the length for their token.
    _open: pypto.SymInt = field(default=0, init=False)
    _length: pypto.SymInt = field(default=0, init=False)

    def _sequence(self, row: pypto.SymInt) -> pypto.SymInt:
        return self._open

    def _tokens(self, sequence: pypto.SymInt) -> tuple[pypto.SymInt, pypto.SymInt]:
        return paged_attention.tokens_of(self.starts, sequence, self.query.shape[0] // self.count)

    def length(self, row: pypto.SymInt) -> pypto.SymbolicScalar:
        return self._length

    def queries(self, step: int) -> Iterator[pypto.SymInt]:
        for self._open in pypto.loop(self.cache.lengths.shape[0]):  # noqa: B020
            (first, tokens), whole = self._tokens(self._open), self.cache.length(self._open)
            for row in pypto.loop(0, tokens * self.count, step):
                self._length = length = excess(whole + row // self.count + 1, tokens)
                if self.window is None:
                    yield first * self.count + row
                    continue
                # PyPTO inlines an expression at each use, and a window's spans use this one so
                # often that the code would take megabytes. A loop variable is not inlined.
                for self._length in pypto.loop(length, length + 1):
                    yield first * self.count + row


@dataclass(frozen=True)
class _Attention(Sublayer):
    heads: Heads
    prefixes: tuple[str, ...]  # Those of `Layer.qkv`, and then the output's.
    products: tuple[Product, ...]

    def stages(self) -> list[Stage]:
        *qkv, out = self.products
        return [*self.heads.stages(*qkv, few_steps=True), Stage.of(out, few_steps=True)]

    @abstractmethod
    def attend(self, tensors: Tensors, rows: pypto.SymbolicScalar) -> None: ...

    def write(self, tensors: Tensors, x: pypto.Tensor, out: pypto.Tensor) -> None:
        stages, gate = self.stages(), tensors.get("gate")
        *layers, last = layers_in(tensors, self.prefixes, *stages)
        inputs = [x, *map(tensors.get, ("norm_weight", *HEAD_NORMS, "cos", "sin"))]
        outputs = [*map(tensors.get, ("query", "gate", *_NEW))]
        position = tensors["reached"].shape[0] - 1 if "reached" in tensors else 0
        write_heads(self.heads, stages[:-1], layers, inputs, outputs, tensors["runs"], position)
        for _ in barrier():
            self.attend(tensors, x.shape[0])
        write_result(stages[-1], last, tensors, "attended", x, out, gate=gate)


def _scoring(tensors: Tensors) -> dict[str, Any]:
    """The keywords of a `Decoder`."""
    window = tensors["window"].shape[0] if "window" in tensors else None
    return {"window": window, "sinks": tensors.get("sinks")}


@dataclass(frozen=True)
class _Dense(_Attention):
    spec: HeadSpec

    def steps_in_flight(self) -> int:
        products = _blocks.steps_in_flight(*self.stages())
        return min(products, attention_decode.steps_in_flight(self.spec))

    def attend(self, tensors: Tensors, rows: pypto.SymbolicScalar) -> None:
        key, value = map(tensors.__getitem__, CACHES)
        keys, spare = tensors["keys"].shape[0], tensors["room"].shape[0] - 1
        fields: list[Any] = [*map(tensors.get, _DECODER), key, value, keys, tensors.get("mask")]
        fields += False, rows, spare, tensors["runs"].shape[0]
        splits = attention_decode.splits_for(self.spec)
        _Slices(self.spec, splits, *fields, **_scoring(tensors)).run()


@dataclass(frozen=True)
class _Paged(_Attention):
    layout: paged_attention.Layout

    def steps_in_flight(self) -> int:
        return min(_blocks.steps_in_flight(*self.stages()), self.layout.decoding_steps_in_flight)

    def attend(self, tensors: Tensors, rows: pypto.SymbolicScalar) -> None:
        layout, out = self.layout, tensors["attended_cut"]
        new, (key, value) = ([tensors[name] for name in names] for names in (_NEW, CACHES))
        write_paged_cache.write_tokens(new, tensors["slots"], [key, value])
        cache = paged_attention.Cache(layout, key, value, tensors["table"], tensors["lengths"])
        fields: list[Any] = [layout.heads, layout.splits, *map(tensors.get, _DECODER), cache]
        pages = paged_attention.Pages(*fields, **_scoring(tensors))
        if "starts" in tensors:
            pages = _ListedPages(*[*fields, tensors["starts"]], **_scoring(tensors))
            # No later step writes the tokens that belong to no sequence.
            for row in pypto.loop(0, out.shape[0], MOST_ROWS):
                paged_attention.fill(out, row, (out.shape[0] - row).min(MOST_ROWS), 0.0)
        for _ in barrier():
            pages.run()


def _buffers(caches: list[torch.Tensor]) -> tuple[list[torch.Tensor], int] | None:
    """The contiguous buffers that both caches are slices of, and the row where both begin."""
    (batch, heads, _, size), capacity = caches[0].shape, capacity_of(caches[0])
    if capacity is None or capacity != capacity_of(caches[1]):
        return None
    rows, starts = batch * heads * capacity, [int(cache.storage_offset()) for cache in caches]
    ends = (cache.untyped_storage().nbytes() // cache.itemsize for cache in caches)
    stored = min((end - start) // size for start, end in zip(starts, ends, strict=True))
    first = max(rows - stored, 0)
    if first * size > min(starts):
        return None
    return [
        cache.as_strided((rows, size), (size, 1), start - first * size)
        for cache, start in zip(caches, starts, strict=True)
    ], first


def _named(
    names: tuple[str, ...], tensors: list[torch.Tensor], dynamic: int
) -> dict[str, Argument]:
    check_size(*tensors)
    return {name: Argument(each, dynamic) for name, each in zip(names, tensors, strict=True)}


def _partials(
    host: Host, query: Argument, spec: HeadSpec, splits: list[Split], keys: int
) -> dict[str, Argument]:
    def make() -> dict[str, Argument]:
        by_query, by_span = scratch(query.tensor, spec, splits, keys)
        return {"by_query": Argument(by_query, 2), "by_span": Argument(by_span, 1)}

    return host.once((id(query), spec, keys), make)


def _mask(host: Host, mask: torch.Tensor) -> Argument:
    """One row of a mask can stand for all, but not for one sequence's several tokens."""
    seen = unexpanded(mask, mask.shape[3]).expand(-1, -1, host.tokens, -1)
    return Argument(as_rows(seen), 2)


def _dense_arguments(host: Host, layer: Layer, mask: torch.Tensor | None) -> dict[str, Argument]:
    caches, (_, _, keys, size) = [*layer.keys_and_values], layer.keys_and_values[0].shape
    check_size(*caches)
    runs, shape = cache_layout(host.batch, host.tokens, size)
    arguments = {"runs": host.integers(*runs)}
    if mask is not None:
        arguments["mask"] = host.once(id(mask), lambda: _mask(host, mask))
    if not layer.borrows:
        if (found := _buffers(caches)) is None:
            caches = [*map(host.writable, caches)]
        buffers, first = found or (caches, 0)
        reached = buffers[0].as_strided((first + keys - host.tokens + 1,), (1,), 0)
        arguments |= _named(_NEW, [buffer.view(shape) for buffer in buffers], 2)
        arguments |= _named(("reached",), [reached], 1)
    # Each layer has its own lengths, so that caches of different lengths share one variant.
    rows = [*map(cache_rows, caches)]
    lengths = [rows[0].as_strided((keys,), (1,)), attention_decode.room_after(rows)]
    return arguments | _named(CACHES, rows, 1) | _named(("keys", "room"), lengths, 1)


def _paged_arguments(host: Host, layer: Layer, at: Settings) -> dict[str, Argument]:
    def make() -> dict[str, Argument]:
        slots, table, lengths, starts = at.paging
        check_size(table)
        return {
            "slots": Argument(write_paged_cache.slot_words(slots), 1),
            "table": Argument(table.contiguous(), 2),
            "lengths": Argument(lengths.contiguous(), 1),
            **({} if starts is None else {"starts": Argument(starts.contiguous(), 1)}),
            # The tokens' keys go to a cache in which each token is a sequence.
            "runs": host.integers(1, host.rows),
        }

    width, _ = write_paged_cache.token_widths(*layer.keys_and_values)
    check_size(*layer.keys_and_values)
    caches = [host.writable(cache).view(-1, width) for cache in layer.keys_and_values]
    new = host.scratch(_NEW[0], width) | host.scratch(_NEW[1], width)
    return host.once((*map(id, at.paging),), make) | new | _named(CACHES, caches, 1)


def _tables(host: Host, at: Settings) -> dict[str, Argument]:
    def make() -> dict[str, Argument]:
        tables = [at.cos, at.sin]
        if at.is_paged and host.tokens > 1:  # A block of tokens may span sequences.
            tables = [table.expand(host.batch, -1, -1) for table in tables]
        return _named(("cos", "sin"), [*map(as_rows, tables)], 1)

    return host.once((id(at.cos), id(at.sin), at.is_paged), make)


def attention(host: Host, layer: Layer, at: Settings) -> Bound[Sublayer]:
    cache, prefixes = layer.keys_and_values[0], (*layer.qkv, "out_")
    size, key_heads = cache.shape[3], cache.shape[2 if at.is_paged else 1]
    width = len(layer.weights["q_weight"]) // (1 + at.gated)
    keys = at.paging.block_table.shape[1] * cache.shape[1] if at.is_paged else cache.shape[2]
    check_head_limits(cache.dtype, min(keys, len(cache)), size, size)

    arguments = vectors(layer, "norm_weight", *HEAD_NORMS) | _tables(host, at)
    sizes = {**dict.fromkeys(layer.qkv, host.hidden), "out_": width}
    named = dict(zip(sizes, host.products(layer, sizes, arguments), strict=True))
    products = tuple(named[prefix] for prefix in prefixes)
    weights = [*map(layer.weights.get, HEAD_NORMS)]
    heads = Heads.of(host.norm, size, arguments["cos"].tensor, at.gated, weights, host.block_rows)
    heads = replace(heads, value_norm=at.value_norm, input_norm=host.input_norm)
    arguments |= host.scratch("query", width) | host.scratch("attended", width, products[-1].slack)
    arguments |= host.recut("query", arguments, size) | host.recut("attended", arguments, size)
    if at.gated:
        arguments |= host.scratch("gate", width)
    if at.window:
        arguments["window"] = host.integers(min(at.window, keys))
    if "sinks" in layer.weights:
        arguments["sinks"] = Argument(sink_column(layer.weights["sinks"], host.x), 1)

    query = arguments["query"].tensor.view(host.rows, -1, 1, size)
    spec = HeadSpec.of(query, key_heads, size, scale_or_default(query, at.scale), at.softcap)
    if host.rows > 1:
        spec = replace(spec, together=largest_divisor(key_heads, HEADS_PER_STEP))
    sublayer: _Attention
    if at.is_paged:
        layout = paged_attention.Layout(spec, key_heads, cache.shape[1])
        sublayer, splits = _Paged(heads, prefixes, products, layout), layout.splits
        arguments |= _paged_arguments(host, layer, at)
    else:
        sublayer = _Dense(heads, prefixes, products, spec)
        splits = attention_decode.splits_for(spec)
        arguments |= _dense_arguments(host, layer, at.mask)
    return sublayer, arguments | _partials(host, arguments["query_cut"], spec, splits, keys)
